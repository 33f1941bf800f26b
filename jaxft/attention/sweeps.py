"""FlashAttention's arithmetic on one pair of blocks, the same on a GPU and a TPU.

A sweep holds one block, its *own*, and adds up what each block of the *other* side contributes to it.
Scores are [own, other], so per-token values arrive as a column [B, 1] for the own block and as a row [1, B]
for the other. Scores and log-sum-exps are in base 2, which is what both kinds of hardware exponentiate in.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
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


@dataclasses.dataclass(frozen=True)
class Sweep(abc.ABC):
    scale: float
    window: int | None
    soft_cap: float | None
    """In base 2, like the scores."""
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2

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
        """Turns the sums into the own block's results: [B, D] for vectors, and [B, 1] for the rest."""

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
        return _zeros(tokens, size), jnp.full((tokens, 1), MASKED / 2, jnp.float32), _zeros(tokens, 1)

    def add(self, sums: Arrays, own: Queries, other: Keys, masked: bool) -> Arrays:
        output, peak, total = sums
        products = _pairwise(own.query, other.key)
        scores = self.scores(products, own, other, masked)
        # Where the scores have no other use, scaling them and subtracting the peak is one instruction.
        is_plain = not masked and self.soft_cap is None
        highest = products.max(1, keepdims=True) * self.factor if is_plain else scores.max(1, keepdims=True)
        new_peak = jnp.maximum(peak, highest)
        weights, decay = self.exp2(scores - new_peak), self.exp2(peak - new_peak)
        total = total * decay + weights.sum(1, keepdims=True)
        return output * decay + _weighted(weights, other.value), new_peak, total

    def finish(self, sums: Arrays) -> Arrays:
        output, peak, total = sums
        total = jnp.where(total == 0, 1.0, total)
        return output * (1 / total), peak + jnp.log(total) * math.log2(math.e)


class QueryGradient(Sweep):
    def start(self, tokens: int, size: int) -> Arrays:
        return (_zeros(tokens, size),)

    def add(self, sums: Arrays, own: Queries, other: Keys, masked: bool) -> Arrays:
        scores = self.scores(_pairwise(own.query, other.key), own, other, masked)
        d_scores = self.exp2(scores - own.log_sum) * (_pairwise(own.d_output, other.value) - own.delta)
        d_scores = through_soft_cap(d_scores, scores, self.soft_cap)
        return (sums[0] + _weighted(d_scores, other.key),)

    def finish(self, sums: Arrays) -> Arrays:
        return (sums[0] * self.scale,)


class KeyGradients(Sweep):
    """The sweep for key and value gradients.

    It is apart from the queries' sweep, so that no two blocks add to one result and a run is repeatable.
    """

    def start(self, tokens: int, size: int) -> Arrays:
        return _zeros(tokens, size), _zeros(tokens, size)

    def add(self, sums: Arrays, own: Keys, other: Queries, masked: bool) -> Arrays:
        scores = self.scores(_pairwise(own.key, other.query), other, own, masked)
        weights = self.exp2(scores - other.log_sum)
        d_scores = weights * (_pairwise(own.value, other.d_output) - other.delta)
        d_scores = through_soft_cap(d_scores, scores, self.soft_cap)
        return sums[0] + _weighted(d_scores, other.query), sums[1] + _weighted(weights, other.d_output)

    def finish(self, sums: Arrays) -> Arrays:
        return sums[0] * self.scale, sums[1]


def precision(dtype: Any) -> str:
    # Accelerators round float32 operands unless told not to, and a TPU refuses `highest` for other types.
    return "highest" if dtype == jnp.float32 else "default"


def _zeros(*shape: int) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _pairwise(left: jax.Array, right: jax.Array) -> jax.Array:
    return _dot(left, right, contracted=1)


def _weighted(weights: jax.Array, vectors: jax.Array) -> jax.Array:
    return _dot(weights.astype(vectors.dtype), vectors, contracted=0)


def _dot(left: jax.Array, right: jax.Array, contracted: int) -> jax.Array:
    axes = (((1,), (contracted,)), ((), ()))
    return jax.lax.dot_general(left, right, axes, precision(left.dtype), jnp.float32)
