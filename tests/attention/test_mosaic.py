"""The Mosaic GPU kernel in JAX's interpreter, which simulates its warpgroups, barriers and shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_attention import random_forest, within_window

from jaxft.attention.backends import MOSAIC_FROM
from jaxft.attention.check import TOLERANCES, relative_error, values_and_gradients
from jaxft.attention.mask import Mask

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < MOSAIC_FROM, reason="needs a newer jax: scripts/check_installation.sh runs it"
)


def in_float64(query, key, value, visible, d_output, scale, soft_cap):
    def attention(query, key, value):
        key, value = (array.repeat(query.shape[2] // key.shape[2], axis=2) for array in (key, value))
        scores = jnp.einsum("rqhd,rkhd->rhqk", query, key) * (scale or query.shape[-1] ** -0.5)
        scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
        return jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(scores, where=visible[:, None]), value)

    with jax.enable_x64():
        output, pull_back = jax.vjp(attention, *(np.float64(array) for array in (query, key, value)))
        return jax.device_get([output, *pull_back(np.float64(d_output))])


def row(kind, generator, length):
    if kind == "causal":
        return (
            np.full(length, length, np.int32),
            np.arange(length, dtype=np.int32),
            np.tri(length, dtype=bool),
        )
    return random_forest(generator, length, *{"packed": (length // 3, 0), "tree": (9, 0.8)}[kind])


@pytest.mark.parametrize(
    ("kinds", "keys", "queries", "heads", "size", "dtype", "window", "scale", "soft_cap"),
    [
        (["causal"], 531, 531, (1, 1), 128, "float16", None, None, None),  # The ring goes round.
        (["packed", "tree"], 300, 300, (2, 1), 64, "bfloat16", None, None, None),
        (["tree"], 330, 150, (4, 2), 80, "float16", 40, 0.2, 1.5),
        (["tree"], 203, 203, (1, 1), 256, "float16", None, None, None),
    ],
)
def test_values_and_gradients_match_float64(
    kinds, keys, queries, heads, size, dtype, window, scale, soft_cap
):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    from jaxft.attention.mosaic_gpu import mosaic_kernel

    generator, offset = np.random.default_rng(0), keys - queries
    until, positions, visible = map(
        np.stack, zip(*(row(kind, generator, keys) for kind in kinds), strict=True)
    )
    visible = within_window(visible, positions, window)[:, offset:]
    query, d_output = generator.normal(size=(2, len(kinds), queries, heads[0], size)).astype(jnp.dtype(dtype))
    key, value = generator.normal(size=(2, len(kinds), keys, heads[1], size)).astype(jnp.dtype(dtype))
    kernel = mosaic_kernel(size, params.InterpretGPUParams(detect_races=True))
    mask = Mask(until, positions, offset, window, scale, soft_cap)
    found = jax.device_get(values_and_gradients(kernel, query, key, value, mask, d_output))
    assert not gpu_callbacks.get_races().races_found
    expected = in_float64(query, key, value, visible, d_output, scale, soft_cap)
    print("errors:", *(f"{error:.1e}" for error in map(relative_error, found, expected)))
    for ours, theirs, sides in zip(found, expected, (2, 2, 1, 1), strict=True):
        assert not np.float32(ours)[~visible.any(sides)].any(), "unseen tokens must give zeros"
        assert relative_error(ours, theirs) < TOLERANCES[dtype]
