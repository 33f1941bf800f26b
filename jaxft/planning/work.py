"""What a whole run computes, on any hardware: its steps, its evaluations and the answers that it decodes."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

import numpy as np

from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.constant import ConstantStream
from jaxft.data.corpus import TokenSequence
from jaxft.data.encode import Splits
from jaxft.data.pack import pack, plan_once
from jaxft.data.rows import Packing, Row, sort_key
from jaxft.data.stream import Stream
from jaxft.data.windows import StoredRows
from jaxft.decoding.generator import BaseGenerator, Prompts
from jaxft.evaluation.evaluator import Evaluator
from jaxft.models.base import Model
from jaxft.training import settings
from jaxft.training.objectives.base import Objective
from jaxft.training.objectives.dpo import Pairs
from jaxft.training.objectives.sampled_rows import plan_rows
from jaxft.training.step import Procedure
from jaxft.training.throughput import Flops, forward_flops

_SAMPLED = 16
"""How many steps, or rows, stand for all."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows, and the arithmetic of a forward pass on their tokens, with each shared prefix once."""

    count: float
    length: int
    tokens: float
    flops: Flops


@dataclasses.dataclass(frozen=True)
class Decoding:
    generator: BaseGenerator
    prompts: Prompts
    prefill: Rows
    answers: int
    answer_length: float


@dataclasses.dataclass(frozen=True)
class Training:
    """The run's steps."""

    procedure: Procedure
    rows: Rows
    """Those of a mean step."""
    updates: int = 1
    reference_passes: float = 0
    """Forward passes of the starting weights, for each step."""
    sampling: Decoding | None = None
    """The answers that each step writes."""
    prefixes: Rows | None = None
    """Constant prefixes, which are computed once."""

    @property
    def steps(self) -> int:
        return self.procedure.stream.steps


@dataclasses.dataclass(frozen=True)
class Workload:
    training: Training
    evaluations: int
    held_out: list[Rows]
    decodings: list[Decoding]
    """Those of each evaluation, like `held_out`."""


def count_workload(objective: Objective, procedure: Procedure, evaluator: Evaluator) -> Workload:
    """The run that never stops early. `evaluator.model` may be on any devices."""
    config = objective.config
    model = evaluator.model
    length = answer_length(evaluator.splits)
    training = _training(objective, model, procedure, length)
    held_out = [_count(model, each.sequences, each.rows, each.length) for each in evaluator.held_out_rows()]
    decodings = [
        _decoding(model, generator, prompts, evaluator.packing, generator.sampling.samples, length)
        for generator, prompts in evaluator.decodings()
    ]
    passes = 2 if objective.reads_pairs else 1  # The held-out pairs are scored apart.
    return Workload(training, _evaluations(config, training.steps), held_out * passes, decodings)


def count_tokens(objective: Objective, stream: Stream, validation: Splits) -> int:
    """The tokens of all the examples that the run trains on, counted as if they shared nothing."""
    sequences = stream.sequences
    copies = objective.config.grpo.num_generations if objective.new_tokens else 1
    answer = round(min(answer_length(validation), objective.new_tokens)) if objective.new_tokens else 0
    total = 0
    for rows, first in zip(stream.epochs, stream.first_steps, strict=False):
        most = (stream.steps - first) * stream.train.rows
        is_plain = not (answer or isinstance(sequences, Pairs))
        if is_plain and isinstance(rows, StoredRows) and most >= len(rows):
            total += rows.token_counts[1]
            continue
        corpus, used = _unfolded(sequences, rows[:most])
        total += sum(copies * (len(corpus[n].ids) + answer) for row in used for tree in row for n in tree)
    return total


def answer_length(validation: Splits) -> float:
    """The held-out answers' mean length, which stands for that of the model's. Infinite without any."""
    corpora = [split.corpus() for _, split in validation.values() if split.has_conversations]
    lengths = [corpus[n].trained.sum() for corpus in corpora for n in _spread(range(len(corpus)), 256)]
    return float(np.mean(lengths)) if any(lengths) else math.inf


def _evaluations(config: Config, steps: int) -> int:
    """Step 0, the last step, and those between."""
    every = config.evaluation.every
    return 2 + ((steps - 1) // every if every else 0)


def _training(objective: Objective, model: Model, procedure: Procedure, length: float) -> Training:
    stream = procedure.stream
    sampled = _spread(range(stream.steps), _SAMPLED)
    if isinstance(stream, ConstantStream):
        batches = [stream.step_data(done, stream.ordinary.train, 1).batch for done in sampled]
        count = stream.ordinary.train.rows
        rows = _mean([dataclasses.replace(_of_batch(model, batch), count=count) for batch in batches])
        stored = [ids for ids in stream.prefixes if len(ids)]
        prefixes = _prefill(model, stored, Packing(objective.config.row_length, 1)) if stored else None
        return Training(procedure, rows, prefixes=prefixes)
    if objective.new_tokens:
        return _training_on_samples(objective, model, procedure, stream, min(length, objective.new_tokens))
    steps = (_unfolded(stream.sequences, stream.rows(done)) for done in sampled)
    rows = _mean([_count(model, *step, procedure.row_length) for step in steps])
    # DPO's reference meets each pair once.
    passes = min(stream.first_steps[1] / stream.steps, 1) if objective.uses_reference else 0
    return Training(procedure, rows, reference_passes=passes)


def _training_on_samples(
    objective: Objective, model: Model, procedure: Procedure, stream: Stream, length: float
) -> Training:
    """Every group is taken to have answers that differ, and so to be trained on."""
    config = objective.config
    keys = config.grpo
    shares = settings.shares_prefixes(config, objective.adapted)
    steps = [
        [stream.sequences[index].ids for tree in stream.rows(done)[0] for index in tree]
        for done in _spread(range(stream.steps), _SAMPLED)
    ]

    def trained_rows(prompts: list[np.ndarray]) -> Rows:
        answered = [
            TokenSequence(
                np.append(ids, np.full(round(length), sample)),
                np.arange(len(ids) + round(length)) >= len(ids),
            )
            for ids in sorted(prompts, key=sort_key)
            for sample in range(keys.num_generations)
        ]
        most = 1 if config.data.packing == "none" else len(answered)
        rows = plan_rows(answered, procedure.row_length, most, shares=shares)
        return _count(model, answered, rows, procedure.row_length)

    generator = settings.make_generator(config, objective.adapted, objective.new_tokens, model=model)
    prompts = [ids.tolist() for ids in max(steps, key=len)]
    packing = settings.evaluation_packing(config, objective.adapted)
    return Training(
        procedure,
        _mean(list(map(trained_rows, steps))),
        updates=keys.num_iterations,
        reference_passes=objective.uses_reference,
        sampling=_decoding(model, generator, prompts, packing, keys.num_generations, length),
    )


def _decoding(
    model: Model, generator: BaseGenerator, prompts: Prompts, packing: Packing, samples: int, length: float
) -> Decoding:
    prefill = _prefill(model, list(map(np.array, prompts)), packing)
    answers = len(prompts) * max(samples, generator.beams)
    return Decoding(generator, prompts, prefill, answers, min(length, generator.max_new_tokens))


def _prefill(model: Model, prompts: Sequence[np.ndarray], packing: Packing) -> Rows:
    sequences = [TokenSequence(ids, np.arange(len(ids)) == max(len(ids) - 1, 1)) for ids in prompts]
    return _count(model, sequences, *plan_once(sequences, packing))


def _unfolded(
    sequences: Sequence[TokenSequence], rows: Sequence[Row]
) -> tuple[Sequence[TokenSequence], Sequence[Row]]:
    """A planned pair stands for two sequences."""
    if isinstance(sequences, Pairs):
        return sequences.corpus, list(map(sequences.unfolded, rows))
    return sequences, rows


def _count(model: Model, sequences: Sequence[TokenSequence], rows: Sequence[Row], length: int) -> Rows:
    sample = [rows[number] for number in _spread(range(len(rows)), _SAMPLED)]
    counted = _of_batch(model, pack(sequences, sample, length, len(sample))[0])
    scale = len(rows) / len(sample)
    flops = Flops._make(scale * part for part in counted.flops)
    return Rows(len(rows), length, scale * counted.tokens, flops)


def _of_batch(model: Model, batch: Batch) -> Rows:
    *leading, length = batch.tokens.shape
    tokens = int(np.count_nonzero(batch.visible_until))
    return Rows(math.prod(leading), length, tokens, forward_flops(model, batch))


def _mean(steps: Sequence[Rows]) -> Rows:
    return Rows(
        count=statistics.fmean(step.count for step in steps),
        length=steps[0].length,
        tokens=statistics.fmean(step.tokens for step in steps),
        flops=Flops._make(np.mean([step.flops for step in steps], axis=0)),
    )


def _spread(numbers: range, most: int) -> Sequence[int]:
    """All of them, or `most` that are drawn with a fixed seed. A stride could keep hitting an epoch's end."""
    if len(numbers) <= most:
        return numbers
    return [numbers[place] for place in np.random.default_rng(0).choice(len(numbers), most, replace=False)]
