import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_attention import dense_attention, random_forest, within_window

from jaxft.attention.check import values_and_gradients
from jaxft.attention.mask import Mask, full_blocks, live_blocks
from jaxft.attention.xla import XlaKernel


@pytest.mark.parametrize(
    ("keys", "queries", "offset", "heads", "groups", "window"),
    [
        (1, 1, 0, 2, 1, None),
        (127, 127, 0, 6, 2, None),
        (192, 192, 0, 2, 2, 9),
        (150, 50, 100, 4, 1, None),
        (150, 45, 30, 4, 2, 40),
    ],
)
def test_values_and_gradients_match_dense_float64(keys, queries, offset, heads, groups, window):
    generator = np.random.default_rng(keys + offset)
    forests = [random_forest(generator, keys, padding) for padding in (0, keys // 3, keys)]
    until, positions, visible = (np.stack(part) for part in zip(*forests, strict=True))
    visible = within_window(visible, positions, window)
    query, d_output = generator.normal(size=(2, 3, queries, heads, 16)).astype(np.float32)
    key, value = generator.normal(size=(2, 3, keys, groups, 16)).astype(np.float32)
    mask = Mask(until, positions, offset, window)
    found = values_and_gradients(XlaKernel(32), query, key, value, mask, d_output)
    expected = dense_attention(query, key, value, visible[:, offset : offset + queries], d_output)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("window", [None, 1, 20, 70])
@pytest.mark.parametrize(("query_block", "key_block", "offset"), [(16, 32, 0), (32, 16, 0), (16, 16, 57)])
def test_blocks_are_live_with_any_visible_pair_and_full_with_all(query_block, key_block, offset, window):
    forests = [random_forest(np.random.default_rng(seed), 256, padding=seed * 3) for seed in range(40)]
    until, positions, visible = (np.stack(part) for part in zip(*forests, strict=True))
    queries = 160 if offset else 256
    visible = within_window(visible, positions, window)[:, offset : offset + queries]
    blocks = visible.reshape(40, -1, query_block, 256 // key_block, key_block)
    arguments = Mask(until, positions, offset, window), queries, 256, query_block, key_block
    for function, expected in ((live_blocks, blocks.any((2, 4))), (full_blocks, blocks.all((2, 4)))):
        np.testing.assert_array_equal(jax.jit(function, static_argnums=(1, 2, 3, 4))(*arguments), expected)


def test_masked_blocks_are_not_computed_forward_or_backward():
    # Computing a masked block would multiply the first example's NaNs by zero, and spread them.
    until, positions = np.repeat([32, 64], 32)[None], np.tile(np.arange(32), 2)[None]
    array = jnp.ones((1, 64, 1, 8))
    for poisoned, clean in ((slice(0, 32), slice(32, 64)), (slice(32, 64), slice(0, 32))):
        inputs = array.at[:, poisoned].set(jnp.nan)
        for result in values_and_gradients(
            XlaKernel(32), inputs, inputs, inputs, Mask(until, positions), inputs
        ):
            assert np.isfinite(result[:, clean]).all()


def test_memory_is_linear_in_length():
    def temporary_bytes(length):
        array = jax.ShapeDtypeStruct((1, length, 2, 32), jnp.float32)
        indices = jax.ShapeDtypeStruct((1, length), jnp.int32)
        lowered = values_and_gradients.lower(
            XlaKernel(128), array, array, array, Mask(indices, indices), array
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.2 * temporary_bytes(4096)
