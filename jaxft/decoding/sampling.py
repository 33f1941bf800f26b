"""From logits to the next token."""

import dataclasses
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The default is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    samples: int = 1
    seed: int = 0

    def choose(
        self, logits: jax.Array, prompts: jax.Array, samples: jax.Array, step: jax.Array | int
    ) -> jax.Array:
        """Picks tokens [R, S] from logits [R, S, V], given each slot's `prompt_number` and sample number.

        Those, the step and the seed fix the draw, so it does not depend on the batch or the mesh.
        """
        if not self.temperature:
            return logits.argmax(-1).astype(jnp.int32)

        def draw(logits: jax.Array, *numbers: jax.Array) -> jax.Array:
            key = jax.random.key(self.seed)
            for number in numbers:
                key = jax.random.fold_in(key, number)
            return jax.random.categorical(key, logits).astype(jnp.int32)

        logits = logits / self.temperature
        if self.top_p < 1:
            logits = jnp.where(nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        return jax.vmap(jax.vmap(draw))(logits, prompts, samples, jnp.broadcast_to(step, samples.shape))


def prompt_number(ids: Sequence[int], *repeats: int) -> int:
    """A hash of the prompt that fits an int32, to key its random draws. `repeats` other than 0 change it."""
    return zlib.crc32(np.asarray([*ids, *(repeats if any(repeats) else ())], "<i4").tobytes()) >> 1


def nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """Marks the fewest likeliest tokens of [..., V] that hold `mass`. A bitwise search spares a sort."""
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)  # They order as the numbers do.

    def try_bit(turn: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - turn))
        held = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(held >= mass, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((*bits.shape[:-1], 1), jnp.int32))
