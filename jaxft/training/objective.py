"""What training minimises: the mean cross-entropy of a step's target tokens."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxft.data.batch import Batch
from jaxft.models.base import Model, Weights
from jaxft.models.layers import DropoutKeys, fold_in
from jaxft.models.losses import Chunks, cross_entropy


def mean_loss_and_gradients(
    model: Model, trainable: Weights, frozen: Weights, parts: Batch, key: jax.Array, scale: Any = 1.0
) -> tuple[jax.Array, Weights]:
    """The mean over all target tokens, however they are spread over the microbatches in `parts`."""
    parts = parts._replace(
        target_weight=parts.target_weight * (scale / jnp.maximum(parts.target_weight.sum(), 1))
    )

    def one(batch: Batch) -> tuple[jax.Array, Weights]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.row_index)
        return loss_and_gradients(model, trainable, frozen, batch, keys)

    def accumulate(total: Any, batch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one(batch)), None

    if len(parts.tokens) == 1:  # Spares a second copy of the gradients.
        total = one(Batch._make(array[0] for array in parts))
    else:
        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, (jnp.float32(0), trainable)), parts)
    return jax.tree.map(lambda array: array / scale, total)


def loss_and_gradients(
    model: Model, trainable: Weights, frozen: Weights, batch: Batch, keys: DropoutKeys
) -> tuple[jax.Array, Weights]:
    """The weighted sum of the losses, and its gradient in `trainable`.

    Each chunk is differentiated while its logits exist, so they are neither kept nor computed twice.
    """
    chunks = Chunks(model, batch)
    hidden, pull_back = jax.vjp(lambda own: chunks.target_states(model.bind(frozen | own), keys), trainable)
    head = {path: trainable[path] for path in model.head_paths() & trainable.keys()}

    def chunk_loss(head: Weights, states: jax.Array, index: int) -> jax.Array:
        bound = model.bind(frozen | trainable | head)
        logits = bound.logits(states, fold_in(keys, model.spec.layers), first_token=index * chunks.size)
        losses = cross_entropy(logits, chunks.take(chunks.token, index))
        return (losses * chunks.take(chunks.weight, index)).sum()

    def add_chunk(index: int, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        total, d_head, d_hidden = carry
        loss, (more, d_states) = jax.value_and_grad(chunk_loss, (0, 1))(
            head, chunks.take(hidden, index), index
        )
        return total + loss, jax.tree.map(jnp.add, d_head, more), chunks.put(d_hidden, d_states, index)

    total, d_head, d_hidden = chunks.loop(
        add_chunk, jax.tree.map(jnp.zeros_like, (jnp.float32(0), head, hidden))
    )
    (gradients,) = pull_back(d_hidden)
    return total, gradients | {path: gradients[path] + d_head[path] for path in head}
