"""`attend`: one differentiable, sharded attention over any kernel."""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from jaxft.attention.mask import Mask
from jaxft.attention.xla import XlaKernel
from jaxft.devices import sharding

SAVED = "attention"
"""Names the output and log-sum-exp, so that rematerialisation can keep them."""


class Kernel(Protocol):
    """Attention on one device's share of the arrays, with the shapes of `attend`.

    The mask says how pairs are scored. A query that sees nothing gives 0.
    """

    @property
    def log_base(self) -> float:
        """The base of the log-sum-exp [R, H, Q] that `forward` returns beside the output."""

    def forward(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
    ) -> tuple[jax.Array, jax.Array]: ...

    def backward(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: Mask,
        output: jax.Array,
        log_sum: jax.Array,
        d_output: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]: ...


def xla_kernel(platform: str) -> Kernel:
    # Small blocks skip more and stay in a CPU's cache; an accelerator pays for each turn of a loop.
    return XlaKernel(256, block_after_constants=128) if platform == "cpu" else XlaKernel(512)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    kernel: Kernel,
    mesh: Mesh,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attention over the mesh: query [R, Q, H, D], and key and value [R, K, G, D], give [R, Q, H, D].

    `sinks` [H] are scores that take part in each head's softmax, and stand for no value.
    """
    devices = sharding.shard_count(mesh, "heads")
    if query.shape[2] % devices == 0 and key.shape[2] % devices:
        # Devices that split a group's query heads each get a copy of its keys and values.
        copies = devices // math.gcd(key.shape[2], devices)
        key, value = (jnp.repeat(array, copies, axis=2) for array in (key, value))
    rows, _, groups, _ = sharding.sharding_for(mesh, key.shape, ("row", None, "heads", None)).spec
    (tokens,) = sharding.sharding_for(mesh, query.shape[1:2], ("token",)).spec
    query_spec, key_spec = PartitionSpec(rows, tokens, groups), PartitionSpec(rows, None, groups)
    mask = dataclasses.replace(mask, query_offset=jnp.asarray(mask.query_offset, jnp.int32))
    mask_spec = jax.tree.map(lambda array: PartitionSpec(rows) if array.ndim else PartitionSpec(), mask)

    def on_device(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, sinks: Any) -> jax.Array:
        def attend_from(first: Any, query: jax.Array) -> jax.Array:
            shifted = dataclasses.replace(mask, query_offset=mask.query_offset + first)
            return attend_locally(kernel, query, key, value, shifted, sinks)

        count, length = sharding.shard_count(mesh, "token") if tokens else 1, query.shape[1]
        if count == 1 or length == 1:
            return attend_from(jax.lax.axis_index(tokens) * length if tokens else 0, query)
        # Later queries see more keys. So each device swaps half of its own with its mirror image.
        place, half = jax.lax.axis_index(tokens), length // 2
        swap = functools.partial(
            jax.lax.ppermute, axis_name=tokens, perm=[(n, count - 1 - n) for n in range(count)]
        )
        theirs = attend_from((count - 1 - place) * length + half, swap(query[:, half:]))
        return jnp.concatenate([attend_from(place * length, query[:, :half]), swap(theirs)], axis=1)

    in_specs = (query_spec, key_spec, key_spec, mask_spec, PartitionSpec(groups))
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=query_spec, check_vma=False)
    return sharded(query, key, value, mask, sinks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_locally(
    kernel: Kernel, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, sinks: Any = None
) -> jax.Array:
    return _forward(kernel, query, key, value, mask, sinks)[0]


def _forward(
    kernel: Kernel, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, sinks: Any
) -> tuple[Any, Any]:
    output, log_sum = kernel.forward(query, key, value, mask)
    if sinks is not None:
        # A sink only adds to the softmax's denominator. With that saved, the kernel's gradients stay right.
        unit = math.log(kernel.log_base)
        margin = log_sum * unit - sinks[:, None]
        output = (output * jax.nn.sigmoid(margin).swapaxes(1, 2)[..., None]).astype(output.dtype)
        log_sum = jnp.logaddexp(log_sum * unit, sinks[:, None]) / unit
    output, log_sum = checkpoint_name(output, SAVED), checkpoint_name(log_sum, SAVED)
    return output, (query, key, value, mask, output, log_sum, sinks)


def _backward(kernel: Kernel, saved: tuple[Any, ...], d_output: jax.Array) -> tuple[Any, ...]:
    query, key, value, mask, output, log_sum, sinks = saved
    d_sinks = None
    if sinks is not None:
        shares = jnp.exp(sinks[:, None] - log_sum * math.log(kernel.log_base)).swapaxes(1, 2)
        d_sinks = -(shares * (output.astype(jnp.float32) * d_output).sum(-1)).sum((0, 1))
    return *kernel.backward(query, key, value, mask, output, log_sum, d_output), None, d_sinks


attend_locally.defvjp(_forward, _backward)
