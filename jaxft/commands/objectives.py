"""The steps and held-out scores of DPO and GRPO, put together from a config."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands import data_setup, fitting
from jaxft.config import Config
from jaxft.data import answers, preferences
from jaxft.data.answers import Shape
from jaxft.data.encode import Splits
from jaxft.data.preferences import Pairs
from jaxft.data.rows import Planner
from jaxft.data.stream import StepData, Stream, padded_rows
from jaxft.decoding.generator import Generator
from jaxft.decoding.sampling import Sampling
from jaxft.devices import sharding
from jaxft.devices.memory import Room
from jaxft.models.base import Model, Weights
from jaxft.models.losses import target_losses
from jaxft.runs import checkpoints
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import Scores
from jaxft.training import state
from jaxft.training.answer_step import AnswerStep, make_microbatch
from jaxft.training.loop import Phase
from jaxft.training.objectives import Objective
from jaxft.training.objectives.dpo import Dpo
from jaxft.training.objectives.grpo import Grpo
from jaxft.training.optimizer import make_optimizer
from jaxft.training.rollouts import GrpoStep
from jaxft.training.step import abstract_sums

_MOST_ANSWERS_IN_A_ROW = 256


def load_reference(config: Config, adapted: AdaptedModel, run: RunFolder | None) -> Weights:
    """The weights that a new run starts from, or that `run` did. Empty if the objective needs none."""
    if not (config.train.objective == "dpo" or config.grpo.beta):
        return {}
    if run:
        return checkpoints.read_reference(run.checkpoints, adapted.model.abstract_trainable())
    return adapted.initial_trainable(config.seed)


@dataclasses.dataclass(frozen=True)
class StepOnAnswers:
    """The `fitting.Step` for DPO and GRPO."""

    objective: Objective
    length: int
    answers: int

    @classmethod
    def of(cls, config: Config, stream: Stream) -> "StepOnAnswers":
        if config.train.objective == "dpo":
            most = max(map(preferences.most_answers, stream.epochs))
            return cls(Dpo(config.dpo.beta), stream.packing.row_length, most)
        most = 1 if config.data.packing == "none" else config.grpo.generation_batch_size
        return cls(Grpo(config.grpo), config.row_length, min(most, _MOST_ANSWERS_IN_A_ROW))

    def as_rows(self, config: Config) -> Config:
        return dataclasses.replace(config, data=dataclasses.replace(config.data, row_length=self.length))

    def shape(self, config: Config, model: Model) -> Shape:
        rows = padded_rows(config.train, sharding.shard_count(model.runtime.mesh, "row"))
        return Shape(rows // config.train.parts, self.length, self.answers)

    def trace(self, config: Config, model: Model, room: Room) -> jax.stages.Traced:
        model = fitting.with_remat(model, config)
        return make_microbatch(model, self.objective).trace(
            abstract_sums(model),
            state.abstract_state(model, make_optimizer(config.optimizer)),
            model.abstract_frozen(),
            model.abstract_trainable() if self.objective.uses_reference else {},
            sharding.abstract_rows(
                answers.pack_answers([], [], self.shape(config, model)), model.runtime.mesh
            ),
        )


def make_phase(
    config: Config, adapted: AdaptedModel, train: Splits, stream: Stream, reference: Weights
) -> Phase:
    """Every host must call it, before any weight is loaded."""
    model, sizes = adapted.model, StepOnAnswers.of(config, stream)
    settled, program = fitting.fit_here(config, model, sizes, fitting.room_here(model))
    program = program or make_microbatch(fitting.with_remat(model, settled), sizes.objective)
    step, shape = (
        AnswerStep(model, make_optimizer(config.optimizer), program, reference),
        sizes.shape(settled, model),
    )
    if not isinstance(sizes.objective, Grpo):
        data = functools.partial(_pairs_of_step, stream, shape)
        return Phase(
            stream.steps, data, lambda now, frozen, data, rate, *_: step(now, frozen, data.batch, rate)
        )
    keys, usual = config.grpo, data_setup.make_generator(config, adapted, config.grpo.max_completion_length)
    sampling = Sampling(keys.temperature, keys.top_p, keys.num_generations, config.seed)
    generator = dataclasses.replace(usual, sampling=sampling, keeps_stop=True)
    assert isinstance(generator, Generator)
    rollouts = GrpoStep(
        objective=sizes.objective,
        stream=stream,
        examples=[(task, split.conversations) for task, split in train.values()],
        generator=generator,
        read=adapted.base.example_encoder.chat.answer_text,
        shape=shape,
        shares=data_setup.shares_prefixes(config, adapted),
        step=step,
    )
    return Phase(stream.steps, rollouts.data, rollouts, waits=True)


def _pairs_of_step(stream: Stream, shape: Shape, done: int) -> StepData:
    pairs, rows = stream.sequences, stream.rows(done)
    assert isinstance(pairs, Pairs)
    examples = [index for row in rows for tree in row for index in tree]
    prefixes = [stream.task_of(row[0][0]) for row in rows] if stream.mixture.has_own_prefixes else 0
    unfolded = [pairs.unfolded(row) for row in rows]
    parts = answers.microbatches(pairs.corpus, unfolded, shape, 1 / len(examples), prefixes=prefixes)
    return StepData(
        parts, examples, sum(len(pairs.corpus[2 * n + side].ids) for n in examples for side in (0, 1))
    )


class HeldOutPairs:
    """DPO's loss and accuracy on all tasks' held-out pairs. The reference's part is computed once."""

    def __init__(self, config: Config, adapted: AdaptedModel, splits: Splits, reference: Weights) -> None:
        self._model, self._reference, self._parts = adapted.model, reference, list[answers.AnsweredRows]()
        mesh, shares = adapted.runtime.mesh, data_setup.shares_prefixes(config, adapted)
        corpora = data_setup.held_out_pairs(config, adapted.base, splits)
        share = 2 / sum(map(len, corpora.values()))
        for name, corpus in corpora.items():
            pairs = Pairs(corpus, shares)
            packing = pairs.packing(data_setup.training_packing(config, adapted))
            rows = Planner(pairs, packing).shuffled(np.random.default_rng(0))
            shape = Shape(
                sharding.shard_count(mesh, "row"), packing.row_length, preferences.most_answers(rows)
            )
            unfolded, prefix = [pairs.unfolded(row) for row in rows], adapted.prefix_index(name)
            self._parts += answers.microbatches(corpus, unfolded, shape, share, prefixes=prefix)
        self._log_probs = jax.jit(lambda weights, batch: -target_losses(self._model, weights, batch))
        self._objective = jax.jit(Dpo(config.dpo.beta).__call__, out_shardings=sharding.replicated(mesh))
        self._before: dict[int, Any] = {}

    def __call__(self, weights: Weights) -> Scores:
        totals = np.zeros(2)
        for number, part in enumerate(self._parts):
            batch, listed = sharding.place_rows(part, self._model.runtime.mesh)
            if number not in self._before:
                self._before[number] = self._log_probs(weights | self._reference, batch)
            loss, figures = self._objective(self._log_probs(weights, batch), self._before[number], listed)
            totals += jax.device_get([loss, figures["accuracy"]])
        return dict(zip(data_setup.PREFERENCE_SCORES, totals.tolist(), strict=True))


def more_scores(
    config: Config, adapted: AdaptedModel, splits: Splits, reference: Weights
) -> Callable[[Weights], Scores] | None:
    has_pairs = data_setup.held_out_pairs(config, adapted.base, splits)
    return HeldOutPairs(config, adapted, splits, reference) if has_pairs else None
