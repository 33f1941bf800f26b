"""JAX's splash kernel on one row whose examples share nothing.

Splash computes a mask from one integer per query and the key's index, and compares segment ids for equality.
That covers chains. It cannot test `i < visible_until[j]`, which a tree needs.

Its public constructors want the mask while tracing, or else as a T-by-T array, and its public backward pass
takes no saved log-sum-exp. So the block tables are built here, and its two passes are called directly.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from jaxft.attention import flash
from jaxft.attention.mask import Mask, live_blocks, pad_axis
from jaxft.attention.sweeps import precision

stock: Any = splash_attention_kernel


def can_express(mask: Mask) -> jax.Array:
    """Whether the row is made of chains: runs of tokens with one `visible_until` and rising positions."""
    until, positions = mask.visible_until, mask.positions
    seen_by_next = until[:, :-1] > jnp.arange(1, until.shape[1])
    continues = (until[:, 1:] == until[:, :-1]) & (positions[:, 1:] == positions[:, :-1] + 1)
    return (continues | ~seen_by_next).all()


def forward(
    block: int, interpret: Any, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
) -> tuple[jax.Array, jax.Array]:
    """Splash's forward pass. Returns the output [1, Q, H, D] and the base-2 log-sum-exp [1, H, Q]."""
    row, count = _Row(block, interpret, query, key, value, mask), query.shape[1]
    with jax.default_matmul_precision(precision(query.dtype)):
        output, (log_sum,) = stock._splash_attention_forward(
            row.tables(along=1), *row.inputs, save_residuals=True, **row.options
        )
    # Splash leaves an average or NaN where a query sees nothing.
    output, log_sum = jnp.where(row.is_query[:, None], output, 0), jnp.where(row.is_query, log_sum, 0)
    return _tokens_first(output, count), log_sum[None, :, :count] / math.log(2)


def backward(
    block: int,
    interpret: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    output: jax.Array,
    log_sum: jax.Array,
    d_output: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    row, padding = _Row(block, interpret, query, key, value, mask), -query.shape[1] % block
    output, d_output = (_heads_first(pad_axis(array, 1, padding)) for array in (output, d_output))
    log_sum = pad_axis(log_sum[0] * math.log(2), 1, padding)
    saved = *row.inputs, output, log_sum, row.tables(along=1), row.tables(along=0)
    with jax.default_matmul_precision(precision(query.dtype)):
        gradients = stock._splash_attention_bwd(save_residuals=False, res=saved, do=d_output, **row.options)
    d_query, d_key, d_value = gradients[3:6]
    d_key, d_value = _tokens_first(d_key, key.shape[1]), _tokens_first(d_value, key.shape[1])
    return _scaled(_tokens_first(d_query, query.shape[1]), mask), d_key, d_value


class _Row:
    """One row's arrays and mask, as the inputs, options and block tables that splash takes."""

    def __init__(
        self, block: int, interpret: Any, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
    ) -> None:
        queries, keys, mask = flash.in_whole_blocks(block, _scaled(query, mask), key, value, mask)
        count, until, window = queries.query.shape[1], keys.visible_until[0], mask.window
        self.indices = queries.indices[0]
        own_until = jax.lax.dynamic_slice_in_dim(mask.visible_until[0], mask.query_offset, count)
        self.is_query = own_until > self.indices
        self.live = live_blocks(mask, count, len(until), block, block)[0]
        # A chain is named by its end. Padding gets two names that match nothing.
        segments = stock.SegmentIds(
            jnp.where(self.is_query, own_until, -1), jnp.where(until > keys.indices[0], until, -2)
        )
        sinks = None
        self.inputs: Any = *map(_heads_first, (queries.query, keys.key, keys.value)), segments, sinks

        def within_chain(query_index: jax.Array, key_index: jax.Array) -> jax.Array:
            causal = key_index <= query_index
            return causal if window is None else causal & (query_index - key_index < window)

        self.options: dict[str, Any] = {
            "mask_function": within_chain,
            "mask_value": stock.DEFAULT_MASK_VALUE,
            "block_sizes": stock.BlockSizes(
                block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
            ),
            "is_mqa": False,
            "residual_checkpoint_name": None,
            "attn_logits_soft_cap": mask.soft_cap,
            "interpret": interpret,
        }

    def tables(self, along: int) -> MaskInfo:
        """The block tables of a pass whose inner loop runs along this axis of [query blocks, key blocks]."""
        length = self.live.shape[along]
        place = jax.lax.broadcasted_iota(jnp.int32, self.live.shape, along)
        # A skipped step names the next live block, so that it is fetched early and nothing else is.
        coming = jax.lax.cummin(jnp.where(self.live, place, length), axis=along, reverse=True)
        fetched = jnp.where(coming < length, coming, self.live.argmax(along, keepdims=True))
        data_next, block_mask = fetched[None].astype(jnp.int16), self.live[None].astype(jnp.int8)
        tables: Any = data_next, None, block_mask, None, self.indices
        return MaskInfo(*tables)


def _scaled(array: jax.Array, mask: Mask) -> jax.Array:
    """Multiplies [..., D] by the scores' scale, since splash takes none."""
    return (array.astype(jnp.float32) * mask.scale_for(array.shape[-1])).astype(array.dtype)


def _heads_first(array: jax.Array) -> jax.Array:
    return array[0].swapaxes(0, 1)


def _tokens_first(array: jax.Array, count: int) -> jax.Array:
    return array.swapaxes(0, 1)[None, :count]
