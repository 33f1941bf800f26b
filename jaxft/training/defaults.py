"""The rule for a job's unset learning rate, batch size and warm-up. docs/configuration.md has its sources.

It reads the model, the adapter, the objective and the data, and never the hardware.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from jaxft.config.keys import AdapterConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import used_tokens
from jaxft.data.rows import Packing, Planner, Row, common_prefix

_BASE_RATE = 5e-5
_USUAL_WIDTH = 2000
_WIDTH_EXPONENT = 0.781
_LORA_FACTOR = 10
_FULL_FACTOR = 1 / 3
_USUAL_ALPHA = 32
_PREFIX_RATE = 1e-2
# Below these, the formula would raise the rate far beyond any that was tried.
_LEAST_WIDTH = 512
_LEAST_ALPHA = 8
_USUAL_WEIGHT_SIZE = 0.02
# Beyond these, the rate would move further than any that was tried.
_LARGEST_WEIGHT_SIZE = 0.2
_FEWEST_EXAMPLES = 16

_ENOUGH_STEPS = 100
_EXAMPLES_IN_A_STEP = 128
_MOST_TOKENS_IN_A_STEP = 2**19
_WANTED_ROWS = 8
_SHORTEST_ROW = 128
_STEPS_PER_WARMUP_STEP = 10
_ROOM_AFTER_A_PREFIX = 4096
_ROW_UNIT = 256  # Every kernel and mesh can divide it.


def learning_rate(width: int, weight_size: float, adapter: AdapterConfig, share: float) -> float:
    """`share` is the objective's part of the rate for a full batch. The result has two significant digits."""
    rate = _BASE_RATE * (_USUAL_WIDTH / max(width, _LEAST_WIDTH)) ** _WIDTH_EXPONENT
    if follows_weights(adapter) and weight_size > _USUAL_WEIGHT_SIZE:
        rate *= min(weight_size, _LARGEST_WEIGHT_SIZE) / _USUAL_WEIGHT_SIZE
    if adapter.kind == "lora":
        rate *= _LORA_FACTOR * _USUAL_ALPHA / max(adapter.alpha, _LEAST_ALPHA)
    elif adapter.kind == "prefix":
        rate = rate * _LORA_FACTOR if adapter.prefix_hidden else _PREFIX_RATE
    else:
        rate *= _FULL_FACTOR
    return float(f"{rate * share:.2g}")


def follows_weights(adapter: AdapterConfig) -> bool:
    return adapter.kind != "prefix"


def examples_in_a_step(sample: Sequence[TokenSequence], packing: Packing, rows: int) -> float:
    return len(sample) * min(rows / len(_rows(sample, packing)), 1)


def share_for_batch(examples: float) -> float:
    return math.sqrt(min(max(examples, _FEWEST_EXAMPLES) / _EXAMPLES_IN_A_STEP, 1))


def warmup_steps(steps: int) -> int:
    """A warm-up's first step has the rate 0, which a run of a few steps cannot spare."""
    return math.ceil(steps / _STEPS_PER_WARMUP_STEP) if steps >= _STEPS_PER_WARMUP_STEP else 0


def row_length(sample: Sequence[TokenSequence], packing: Packing, examples: int, longest: int) -> int | None:
    """A shorter row, if a step's tokens would fill few of the `packing`'s. None keeps that length.

    `sample` is typical of the `examples` that all epochs hold together, and `longest` is their longest.
    Where a tree may hold a whole step, the row is fitted to the prefix that its examples share.
    """
    if packing.tree_size >= _EXAMPLES_IN_A_STEP and (fitted := _row_for_one_tree(sample, examples, longest)):
        return fitted
    least = 2 ** math.ceil(math.log2(max(2 * longest, _SHORTEST_ROW)))  # Twice, so that rows still fill.
    if least >= packing.row_length:
        return None
    tokens_each = sum(used_tokens(sample, row) for row in _rows(sample, packing)) / len(sample)
    in_a_step = tokens_each * min(_EXAMPLES_IN_A_STEP, examples / _ENOUGH_STEPS)
    length = max(_power_of_two(in_a_step / _WANTED_ROWS), least)
    return length if length < packing.row_length else None


def _row_for_one_tree(sample: Sequence[TokenSequence], examples: int, longest: int) -> int | None:
    """One copy of the prefix, and a step's examples after it. None if they share little.

    The examples get about half of the row, though that leaves a long prefix with fewer steps.
    """
    shared = [common_prefix(first.ids, second.ids) for first, second in itertools.pairwise(sample)]
    prefix = statistics.median_low(shared or [0])
    own = statistics.fmean(len(each.ids) for each in sample) - prefix
    if own > 2 * prefix:
        return None
    in_a_step = own * min(_EXAMPLES_IN_A_STEP, examples / _ENOUGH_STEPS)
    room = max(min(in_a_step, _ROOM_AFTER_A_PREFIX), min(prefix, own * examples / _WANTED_ROWS))
    return _ROW_UNIT * max(round((prefix + room) / _ROW_UNIT), math.ceil(longest / _ROW_UNIT))


def rows_per_step(sample: Sequence[TokenSequence], packing: Packing, examples: int) -> int:
    rows_each = len(_rows(sample, packing)) / len(sample)
    usual = _power_of_two(math.sqrt(2) * _EXAMPLES_IN_A_STEP * rows_each)  # The nearest power of two
    most = min(examples * rows_each / _ENOUGH_STEPS, _MOST_TOKENS_IN_A_STEP / packing.row_length)
    return min(usual, _power_of_two(most))


def _rows(sample: Sequence[TokenSequence], packing: Packing) -> list[Row]:
    """The seed is fixed, so that runs with other seeds get the same values."""
    return Planner(sample, packing).shuffled(np.random.default_rng(0))


def _power_of_two(most: float) -> int:
    """The largest that is at most `most`, and at least 1."""
    return 1 << max(int(most), 1).bit_length() - 1
