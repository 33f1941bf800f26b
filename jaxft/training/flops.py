"""The arithmetic that a step needs: nothing recomputed, no padding, and a shared prefix once."""

import math

import numpy as np

from jaxft.adapters import partition
from jaxft.batch import Batch
from jaxft.models.base import Model, is_stacked


def step_flops(model: Model, batch: Batch) -> float:
    """`batch` holds the rows of all hosts.

    A matrix costs 2 for each number and token forward, 2 backward, and 2 more if it trains. Attention costs
    4 x head size for each visible pair and head forward, and twice that backward.
    """
    spec, trainable = model.spec, partition.trainable_paths(model)
    lengths = (batch.positions + 1)[batch.visible_until > 0].astype(np.int64)
    tokens, targets = len(lengths), int((batch.target_weight > 0).sum())
    pairs = spec.layers * np.minimum(lengths + model.prefix_length, spec.window or math.inf).sum()
    if spec.encoder_layers:
        tokens, pairs = _source_tokens_and_pairs(model, batch)
    total = 12.0 * pairs * spec.heads * spec.head_size
    for path, parameter in model.parameters().items():
        if is_stacked(path) and len(parameter.shape) == 3:
            on_answers = spec.encoder_layers and not path.startswith(
                ("encoder", "layers.cross.key", "layers.cross.value")
            )
            total += (
                math.prod(parameter.shape)
                * (targets if on_answers else tokens)
                * (4 + 2 * (path in trainable))
            )
    total += spec.vocabulary * spec.width * targets * (4 + 2 * (model.stored_at("head.weight") in trainable))
    return total


def _source_tokens_and_pairs(model: Model, batch: Batch) -> tuple[int, int]:
    tokens = pairs = 0
    arrays = batch.visible_until, batch.target_index, batch.target_weight
    for until, index, weight in zip(*(array.reshape(-1, array.shape[-1]) for array in arrays), strict=True):
        ends, answers = np.unique(until[index[weight > 0]], return_counts=True)
        sources = np.bincount(until)[ends] - answers - 1
        tokens += int(sources.sum())
        own = answers * (answers + 1) // 2 + answers * model.prefix_length
        pairs += int(
            (model.spec.encoder_layers * sources**2 + model.spec.layers * (own + answers * sources)).sum()
        )
    return tokens, pairs
