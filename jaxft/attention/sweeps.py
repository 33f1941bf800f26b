"""FlashAttention's arithmetic on one pair of blocks, the same on a GPU and a TPU.

A sweep holds one block, its *own*, and adds up what each block of the *other* side contributes to it.
Scores are [own, other], and per-token values arrive in a shape that broadcasts to that.
Scores and log-sum-exps are in base 2, which is what both kinds of hardware exponentiate in.
"""

import abc
import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxft.attention.mask import Mask, sees, soft_capped, through_soft_cap
from jaxft.attention.xla import MASKED

Arrays = tuple[jax.Array, ...]


class Queries(NamedTuple):
    query: jax.Array  # [R, Q, H, D]
    indices: jax.Array  # [R, Q]
    positions: jax.Array
    d_output: Any = None  # [R, Q, H, D]. This and the rest are for the backward pass.
    log_sum: Any = None  # [R, H, Q]
    delta: Any = None  # [R, H, Q]: the output's dot product with its gradient


class Keys(NamedTuple):
    key: jax.Array  # [R, K, G, D]
    value: jax.Array
    indices: jax.Array  # [R, K]: of the first query that may see each
    positions: jax.Array
    visible_until: jax.Array


class Operations:
    """What kernel languages spell differently. Here blocks are arrays, and values by token are [B, 1]."""

    def exp2(self, array: jax.Array) -> jax.Array:
        return jnp.exp2(array)

    def filled(self, value: float, tokens: int, size: int | None = None) -> jax.Array:
        """Float32 vectors of this `size`, or else a value for each token."""
        return jnp.full((tokens, size or 1), value, jnp.float32)

    def pairwise(self, own: Any, other: Any) -> jax.Array:
        return _dot(own, other, contracted=1)

    def add_weighted(self, sums: jax.Array, weights: jax.Array, vectors: Any) -> jax.Array:
        return sums + _dot(weights.astype(vectors.dtype), vectors, contracted=0)

    def highest(self, scores: jax.Array) -> jax.Array:
        return scores.max(1, keepdims=True)

    def total(self, weights: jax.Array) -> jax.Array:
        return weights.sum(1, keepdims=True)

    def spread(self, by_token: jax.Array, like: jax.Array) -> jax.Array:
        """Makes a value for each own token broadcast against the rows of `like`."""
        return by_token


@dataclasses.dataclass(frozen=True)
class Sweep(abc.ABC):
    scale: float
    window: int | None
    soft_cap: float | None
    """In base 2, like the scores."""
    do: Operations = dataclasses.field(default_factory=Operations)

    @classmethod
    def under(cls, mask: Mask, head_size: int) -> Self:
        return cls(
            mask.scale_for(head_size), mask.window, mask.soft_cap and mask.soft_cap * math.log2(math.e)
        )

    @abc.abstractmethod
    def start(self, tokens: int, size: int) -> Arrays:
        """The float32 running sums of an own block, before any other block is added."""

    @abc.abstractmethod
    def add(self, sums: Arrays, own: Any, other: Any, masked: bool) -> Arrays:
        """Adds one block of the other side to the sums. `masked` is False if every query sees every key."""

    @abc.abstractmethod
    def finish(self, sums: Arrays) -> Arrays:
        """Turns the sums into the own block's results: [B, D] for vectors, or a value for each token."""

    @property
    def factor(self) -> float:
        return self.scale * math.log2(math.e)

    def scores(self, products: jax.Array, queries: Queries, keys: Keys, masked: bool) -> jax.Array:
        scores = soft_capped(products * self.factor, self.soft_cap)
        if not masked:
            return scores
        visible = sees(
            queries.indices, queries.positions, keys.indices, keys.positions, keys.visible_until, self.window
        )
        return jnp.where(visible, scores, MASKED)


class Output(Sweep):
    """The forward sweep: an online softmax that gives the output and the log-sum-exp."""

    def start(self, tokens: int, size: int) -> Arrays:
        # The peak starts above MASKED, so that masked scores weigh 0 even when nothing else is seen.
        return self.do.filled(0, tokens, size), self.do.filled(MASKED / 2, tokens), self.do.filled(0, tokens)

    def add(self, sums: Arrays, own: Queries, other: Keys, masked: bool) -> Arrays:
        (output, peak, total), do = sums, self.do
        products = do.pairwise(own.query, other.key)
        scores = self.scores(products, own, other, masked)
        # Where the scores have no other use, scaling them and subtracting the peak is one instruction.
        is_plain = not masked and self.soft_cap is None
        highest = do.highest(products) * self.factor if is_plain else do.highest(scores)
        new_peak = jnp.maximum(peak, highest)
        weights, decay = do.exp2(scores - do.spread(new_peak, scores)), do.exp2(peak - new_peak)
        total = total * decay + do.total(weights)
        return do.add_weighted(output * do.spread(decay, output), weights, other.value), new_peak, total

    def finish(self, sums: Arrays) -> Arrays:
        output, peak, total = sums
        total = jnp.where(total == 0, 1.0, total)
        return output * self.do.spread(1 / total, output), peak + jnp.log(total) * math.log2(math.e)


class QueryGradient(Sweep):
    def start(self, tokens: int, size: int) -> Arrays:
        return (self.do.filled(0, tokens, size),)

    def add(self, sums: Arrays, own: Queries, other: Keys, masked: bool) -> Arrays:
        do = self.do
        scores = self.scores(do.pairwise(own.query, other.key), own, other, masked)
        d_scores = do.exp2(scores - own.log_sum) * (do.pairwise(own.d_output, other.value) - own.delta)
        d_scores = through_soft_cap(d_scores, scores, self.soft_cap)
        return (do.add_weighted(sums[0], d_scores, other.key),)

    def finish(self, sums: Arrays) -> Arrays:
        return (sums[0] * self.scale,)


class KeyGradients(Sweep):
    """The sweep for key and value gradients.

    It is apart from the queries' sweep, so that no two blocks add to one result and a run is repeatable.
    """

    def start(self, tokens: int, size: int) -> Arrays:
        return self.do.filled(0, tokens, size), self.do.filled(0, tokens, size)

    def add(self, sums: Arrays, own: Keys, other: Queries, masked: bool) -> Arrays:
        do = self.do
        scores = self.scores(do.pairwise(own.key, other.query), other, own, masked)
        weights = do.exp2(scores - other.log_sum)
        d_scores = weights * (do.pairwise(own.value, other.d_output) - other.delta)
        d_scores = through_soft_cap(d_scores, scores, self.soft_cap)
        d_value = do.add_weighted(sums[1], weights, other.d_output)
        return do.add_weighted(sums[0], d_scores, other.query), d_value

    def finish(self, sums: Arrays) -> Arrays:
        return sums[0] * self.scale, sums[1]


def precision(dtype: Any) -> str:
    # Accelerators round float32 operands unless told not to, and a TPU refuses `highest` for other types.
    return "highest" if dtype == jnp.float32 else "default"


def _dot(left: jax.Array, right: jax.Array, contracted: int) -> jax.Array:
    axes = (((1,), (contracted,)), ((), ()))
    return jax.lax.dot_general(left, right, axes, precision(left.dtype), jnp.float32)
