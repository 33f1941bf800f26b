"""Runs the layers of several stacks in their order. What repeats is compiled once, as a loop."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.models.base import ByLayer
from jaxft.models.spec import Spec

RunLayers = Callable[[str, jax.Array, Any, Mapping[str, Any]], tuple[jax.Array, Any]]
"""Runs neighbouring layers of one stack. It takes the stack's name, the hidden states, those layers' part
of its inputs, and the outputs of earlier periods. It returns hidden states, and outputs [layers, ...]."""


def periods(spec: Spec, *, repeats: bool) -> Iterator[tuple[dict[str, int], int]]:
    """Each period, as how many layers it takes of which stacks, and how often it comes in a row."""
    names = [spec.locate(layer)[0] for layer in range(spec.layers)]
    runs = [(name, len(list(group))) for name, group in itertools.groupby(names)]
    while runs:
        best = 1, 1
        for length in range(2, len(spec.stacks) + 1) if repeats else ():
            times = next(
                n for n in itertools.count(1) if runs[n * length : (n + 1) * length] != runs[:length]
            )
            if times > 1 and len(dict(runs[:length])) == length and length * times > best[0] * best[1]:
                best = length, times
        yield dict(runs[: best[0]]), best[1]
        runs = runs[best[0] * best[1] :]


def run_in_order(
    spec: Spec, run: RunLayers, hidden: jax.Array, inputs: Mapping[str, Any]
) -> tuple[jax.Array, dict[str, Any]]:
    """`inputs` and the outputs hold, for each stack, arrays with a first axis of its layers."""
    is_unrolled = any(map(ByLayer.stands_at, jax.tree.leaves(inputs, ByLayer.stands_at)))
    outputs: dict[str, Any] = {}
    done = dict.fromkeys(inputs, 0)

    def run_period(order: list[str], hidden: jax.Array, own: Mapping[str, Any]) -> tuple[jax.Array, Any]:
        new = {}
        for name in order:
            hidden, new[name] = run(name, hidden, own[name], outputs)
        return hidden, new

    for counts, times in periods(spec, repeats=not is_unrolled):
        own = {name: _layers(inputs[name], done[name], count * times) for name, count in counts.items()}
        if times == 1:
            hidden, new = run_period([*counts], hidden, own)
        else:
            hidden, new = _repeated(functools.partial(run_period, [*counts]), hidden, own, times)
        for name, more in new.items():
            parts = (outputs[name], more) if done[name] else (more,)
            outputs[name] = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
            done[name] += counts[name] * times
    return hidden, outputs


def _layers(arrays: Any, first: int, count: int) -> Any:
    def cut(array: Any) -> Any:
        return array if len(array) == count else array[first : first + count]

    return jax.tree.map(cut, arrays, is_leaf=ByLayer.stands_at)


def _repeated(
    period: Callable[..., Any], hidden: jax.Array, inputs: Any, times: int
) -> tuple[jax.Array, Any]:
    by_period = jax.tree.map(lambda array: array.reshape(times, -1, *array.shape[1:]), inputs)
    hidden, outputs = jax.lax.scan(period, hidden, by_period)
    return hidden, jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), outputs)
