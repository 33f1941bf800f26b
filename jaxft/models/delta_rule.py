"""The gated delta rule over rows of prefix trees, a chunk of tokens at a time.

Each token takes its parent's matrix M, and gives

    M = exp(log_decay) M;   update = strength (value - key M);   M += outer(key, update);   output = query M

Within a chunk that is a triangular system, in which the tree only decides who is whose ancestor. What is
left for a loop is the matrix that a chunk's tokens start from. In a tree they may start from several: those
of their last ancestors before the chunk, their *entries*. The loop has a turn for each chunk and entry.

An entry lies on the path to the last token of its own chunk, since it has descendants beyond that. So one
matrix for each chunk, which that path started from, is enough to rebuild any entry's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxft.attention.mask import pad_axis
from jaxft.devices import sharding
from jaxft.models.spec import Runtime

# An accelerator pays more for a turn of the loop than for the larger system.
_CHUNK = {"cpu": 64, "gpu": 128, "tpu": 128}
_NONE = -1


class Tokens(NamedTuple):
    """All in float32. H / G value heads share a head of queries and keys."""

    query: jax.Array  # [R, T, G, D]
    key: jax.Array
    value: jax.Array  # [R, T, H, D]
    strength: jax.Array  # [R, T, H]
    log_decay: jax.Array


def parents_in_row(visible_until: jax.Array) -> jax.Array:
    """The index of the token before each on its path, or -1, for one row [T] of trees in pre-order."""
    length, index = len(visible_until), jnp.arange(len(visible_until))
    # A token starts where its elder sibling ends, and the eldest follows the parent directly.
    ends = jnp.where(visible_until > index, visible_until, length)
    eldest = index.at[ends].min(index, mode="drop")
    eldest = jax.lax.fori_loop(0, length.bit_length(), lambda _, elder: elder[elder], eldest)
    return jnp.where((eldest > 0) & (visible_until[eldest - 1] > index), eldest - 1, _NONE)


def over_trees(
    tokens: Tokens, parents: jax.Array, visible_until: jax.Array, sources: Any, ends: Any, runtime: Runtime
) -> tuple[jax.Array, Any]:
    """The outputs [R, T, H, D] and, if asked for, the matrices after the tokens `ends` [R, any].

    A parent of -1 is none, and one of -2 - n is matrix n of `sources` [R, any, H, D, D], a constant.
    """
    mesh, precision = runtime.mesh, "highest" if runtime.dtype == jnp.float32 else "default"
    rows, _, heads, _ = sharding.sharding_for(mesh, tokens.key.shape, ("row", None, "state_heads", None)).spec
    by_head, by_row = PartitionSpec(rows, None, heads), PartitionSpec(rows)
    size = min(_CHUNK[sharding.platform(mesh)], 1 << (parents.shape[1] - 1).bit_length())

    def on_device(*arrays: Any) -> tuple[jax.Array, Any]:
        return jax.lax.map(lambda row: _one_row(size, precision, *row), arrays)

    in_specs = by_head, by_row, by_row, by_head, by_row
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)
    return sharded(tokens, parents, visible_until, sources, ends)


class _Chunks(NamedTuple):
    """What the loop reads of N chunks of C tokens, and sends gradients to."""

    query: jax.Array  # [N, G, C, D]
    key: jax.Array
    log_decay: jax.Array  # [N, H, C]: summed from each token's entry on
    solver: jax.Array  # [N, H, C, C]: from values, less what the entries predict of them, to updates


class _Sums(NamedTuple):
    """What the loop adds to."""

    update: jax.Array  # [N, H, C, D]
    output: jax.Array  # The part that comes from the entries
    start: jax.Array  # [N, H, D, D]: the matrix of the entry of a chunk's last token


class _Tree(NamedTuple):
    ancestors: jax.Array  # [N, C, C], each token included
    entries: jax.Array  # [N, C], written like parents
    turns: jax.Array  # [N, C]: the turn of the loop that serves each token, or -1
    firsts: jax.Array  # [N x C]: the first token of each turn
    sources: Any


def _read_tree(size: int, parents: jax.Array, visible_until: jax.Array, sources: Any) -> _Tree:
    index = jnp.arange(len(parents)).reshape(-1, size)
    token, other = index[:, :, None], index[:, None]
    ancestors = (other == token) | (other < token) & (token < visible_until.reshape(other.shape))
    entries = jnp.where(visible_until > 0, parents, _NONE)[index[:, :1] + ancestors.argmax(-1)]
    is_first = (entries != _NONE) & ((index % size == 0) | (entries != jnp.roll(entries, 1, axis=1)))
    turns = jnp.where(entries == _NONE, -1, jnp.cumsum(is_first).reshape(index.shape) - 1)
    return _Tree(ancestors, entries, turns, jnp.flatnonzero(is_first, size=index.size), sources)


def _one_row(
    size: int, precision: str, tokens: Tokens, parents: jax.Array, until: jax.Array, sources: Any, ends: Any
) -> tuple[jax.Array, Any]:
    length, dot = len(parents), functools.partial(jnp.einsum, precision=precision)
    tokens, parents, until = jax.tree.map(lambda a: pad_axis(a, 0, -length % size), (tokens, parents, until))
    query, key, value, strength, log_decay = (
        a.reshape(-1, size, *a.shape[1:]).swapaxes(1, 2) for a in tokens
    )
    tree = _read_tree(size, parents, until, sources)
    log_decay = jnp.einsum("nij,nhj->nhi", tree.ancestors.astype(jnp.float32), log_decay, precision="highest")
    decays = jnp.exp(
        jnp.where(tree.ancestors[:, None], log_decay[..., None] - log_decay[:, :, None], -jnp.inf)
    )

    def with_keys(vectors: jax.Array) -> jax.Array:
        return dot("ngid,ngjd->ngij", vectors, key).repeat(value.shape[1] // key.shape[1], axis=1) * decays

    solver = _inverse(precision, jnp.tril(with_keys(key) * strength[..., None], -1)) * strength[:, :, None]
    chunks = _Chunks(query, key, log_decay, solver)
    sums = _add_entries(precision, chunks, dot("nhij,nhjd->nhid", solver, value), tree)
    outputs = sums.output + dot("nhij,nhjd->nhid", with_keys(query), sums.update)
    outputs = outputs.swapaxes(1, 2).reshape(-1, *tokens.value.shape[1:])[:length]
    return outputs, None if ends is None else _matrices_after(precision, chunks, sums, tree, ends)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(precision: str, lower: jax.Array) -> jax.Array:
    """The inverse of 1 + `lower`, which is zero from its diagonal up, and whose size is a power of two.

    It goes by halves, which needs only products, and so no solver of a device's own.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)

    def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
        if half < 16:
            return sum(left[..., n, None] * right[..., None, n, :] for n in range(half))  # type: ignore[return-value]
        return jnp.matmul(left, right, precision=precision)

    first, second = _inverse(precision, jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -multiply(second, multiply(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


@_inverse.defjvp
def _inverse_slope(precision: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse, multiply = _inverse(precision, *primals), functools.partial(jnp.matmul, precision=precision)
    return inverse, -multiply(multiply(inverse, tangents[0]), inverse)


class _Path(NamedTuple):
    """One chunk's part of `_Chunks` and `_Sums`, from which the matrix after any of its tokens follows."""

    start: jax.Array
    key: jax.Array
    update: jax.Array
    log_decay: jax.Array

    @classmethod
    def to(cls, token: jax.Array, chunks: _Chunks, sums: _Sums) -> "_Path":
        chunk = jnp.maximum(token, 0) // chunks.key.shape[2]
        return cls(sums.start[chunk], chunks.key[chunk], sums.update[chunk], chunks.log_decay[chunk])

    def matrix_after(self, precision: str, token: jax.Array, tree: _Tree) -> jax.Array:
        """[H, D, D]. `token` may also be none or a source, written as a parent is."""
        chunk, place = jnp.divmod(jnp.maximum(token, 0), self.key.shape[1])
        total = self.log_decay[:, place, None]
        decays = jnp.exp(jnp.where(tree.ancestors[chunk, place], total - self.log_decay, -jnp.inf))
        key = self.key.repeat(len(self.update) // len(self.key), axis=0) * decays[..., None]
        added = jnp.einsum("hck,hcv->hkv", key, self.update, precision=precision)
        source = 0 if tree.sources is None else jnp.where(token < _NONE, tree.sources[-2 - token], 0)
        return jnp.where(token >= 0, self.start * jnp.exp(total)[..., None] + added, source)


def _turn(precision: str, number: jax.Array, tree: _Tree, own: _Chunks, path: _Path) -> _Sums:
    """What one entry adds to the sums of the chunk that it enters."""
    chunk, place = jnp.divmod(tree.firsts[number], tree.turns.shape[1])
    matrix = path.matrix_after(precision, tree.entries[chunk, place], tree)
    is_served = tree.turns[chunk] == number
    both = jnp.concatenate([own.query, own.key], axis=1).repeat(len(matrix) // len(own.key), axis=0)
    scale = jnp.tile(jnp.where(is_served, jnp.exp(own.log_decay), 0), 2)[..., None]
    output, predicted = jnp.split(jnp.matmul(both, matrix, precision=precision) * scale, 2, axis=1)
    return _Sums(-jnp.matmul(own.solver, predicted, precision=precision), output, matrix * is_served[-1])


def _visited(number: jax.Array, tree: _Tree) -> tuple[jax.Array, jax.Array]:
    """A turn's chunk and entry."""
    first = tree.firsts[number]
    return first // tree.turns.shape[1], tree.entries.ravel()[first]


def _at(arrays: Any, chunk: jax.Array) -> Any:
    return jax.tree.map(lambda array: array[chunk], arrays)


def _add_at(arrays: Any, chunk: jax.Array, more: Any) -> Any:
    return jax.tree.map(lambda array, more: array.at[chunk].add(more, mode="promise_in_bounds"), arrays, more)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_entries(precision: str, chunks: _Chunks, update: jax.Array, tree: _Tree) -> _Sums:
    """The loop. Its length depends on the data, so it has its own backward pass."""

    def add_turn(number: jax.Array, sums: _Sums) -> _Sums:
        chunk, entry = _visited(number, tree)
        more = _turn(precision, number, tree, _at(chunks, chunk), _Path.to(entry, chunks, sums))
        return _add_at(sums, chunk, more)

    start = jnp.zeros((*update.shape[:2], chunks.key.shape[-1], update.shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, tree.turns.max() + 1, add_turn, _Sums(update, jnp.zeros_like(update), start))


def _entries_forward(precision: str, chunks: _Chunks, update: jax.Array, tree: _Tree) -> tuple[_Sums, Any]:
    sums = _add_entries(precision, chunks, update, tree)
    return sums, (chunks, sums, tree)


def _entries_backward(precision: str, saved: tuple[_Chunks, _Sums, _Tree], d_sums: _Sums) -> tuple[Any, ...]:
    """A turn reads only chunks that are finished, so the final sums serve to compute it again."""
    chunks, sums, tree = saved
    last = tree.turns.max()

    def undo_turn(done: jax.Array, gradients: tuple[_Chunks, _Sums]) -> tuple[_Chunks, _Sums]:
        (d_chunks, d_sums), (chunk, entry) = gradients, _visited(last - done, tree)
        turn = functools.partial(_turn, precision, last - done, tree)
        _, pull_back = jax.vjp(turn, _at(chunks, chunk), _Path.to(entry, chunks, sums))
        d_own, d_path = pull_back(_at(d_sums, chunk))
        d_chunks, earlier = _add_at(d_chunks, chunk, d_own), jnp.maximum(entry, 0) // tree.turns.shape[1]
        totals = _Path(d_sums.start, d_chunks.key, d_sums.update, d_chunks.log_decay)
        start, key, update, log_decay = _add_at(totals, earlier, d_path)
        return d_chunks._replace(key=key, log_decay=log_decay), d_sums._replace(start=start, update=update)

    zeros = jax.tree.map(jnp.zeros_like, chunks)
    d_chunks, d_sums = jax.lax.fori_loop(0, last + 1, undo_turn, (zeros, d_sums))
    return d_chunks, d_sums.update, None


_add_entries.defvjp(_entries_forward, _entries_backward)


def _matrices_after(precision: str, chunks: _Chunks, sums: _Sums, tree: _Tree, ends: jax.Array) -> jax.Array:
    def add(number: jax.Array, matrices: jax.Array) -> jax.Array:
        token = ends[number]
        entry = tree.entries.ravel()[token]
        start = _Path.to(entry, chunks, sums).matrix_after(precision, entry, tree)
        path = _Path.to(token, chunks, sums)._replace(start=start)
        return matrices.at[number].set(path.matrix_after(precision, token, tree))

    return jax.lax.fori_loop(0, (ends >= 0).sum(), add, jnp.zeros((len(ends), *sums.start.shape[1:])))
