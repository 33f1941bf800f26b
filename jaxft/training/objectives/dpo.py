"""Direct preference optimisation (Rafailov et al., 2023), with TRL's sigmoid loss.

A pair is a tree: one prompt, under which a chosen and a rejected answer branch.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config.keys import TrainConfig
from jaxft.data.corpus import Corpus, TokenSequence
from jaxft.data.encode import ExampleEncoder, Split, Splits, reencoded
from jaxft.data.pack import short_length, used_tokens
from jaxft.data.rows import Packing, Planner, Row, common_prefix
from jaxft.data.stream import StepData, Stream
from jaxft.devices import sharding
from jaxft.errors import UserError
from jaxft.evaluation.evaluator import Scorer
from jaxft.models.base import Weights
from jaxft.runs.history import History, Scores
from jaxft.tasks import Example
from jaxft.training import settings
from jaxft.training.objectives.answers import (
    AnsweredRows,
    AnswerLoss,
    AnswerObjective,
    AnswerProcedure,
    AnswerStep,
    AnswerTargets,
    Figures,
    Shape,
    log_probs_of,
    microbatches,
)
from jaxft.training.state import TrainState
from jaxft.training.step import Procedure, Runner, StepMetrics

_BEYOND_ANY_TOKEN = 2**30
_LOSS = "preference/loss"
_ACCURACY = "preference/accuracy"
_totals = jax.jit(AnswerTargets.totals)

IndexedRows = tuple[AnsweredRows, np.ndarray]
"""A microbatch, and its answers' indices in the corpus: [R, A], with -1 for an unused one."""


@dataclasses.dataclass(frozen=True)
class DpoLoss:
    """A row's answers alternate: a chosen one, and then its rejected one."""

    beta: float
    temperature = 1.0
    uses_reference = True

    def __call__(self, log_probs: jax.Array, answers: AnswerTargets) -> tuple[jax.Array, Figures]:
        rewards = self.beta * (answers.totals(log_probs) - answers.baselines.reference_total)
        chosen = rewards[:, ::2]
        rejected = rewards[:, 1::2]
        weight = answers.weight[:, ::2]
        figures = {
            "accuracy": 100.0 * (chosen > rejected),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        losses = -jax.nn.log_sigmoid(chosen - rejected)
        return (losses * weight).sum(), {name: (each * weight).sum() for name, each in figures.items()}


class Dpo(AnswerObjective):
    reads_pairs = True
    rate_share = 1 / 40

    @property
    def loss(self) -> AnswerLoss:
        return DpoLoss(self.config.dpo.beta)

    def check(self) -> None:
        super().check()
        if "preference" in self.config.tasks:
            raise UserError(
                "DPO's own scores are named preference/..., so give tasks.preference another name."
            )

    def encode(self, split: Split) -> Split:
        return pairs_of(split, self.adapted.base.example_encoder)

    def sequences(self, train: Splits) -> "Pairs":
        return Pairs(super().sequences(train), settings.shares_prefixes(self.config, self.adapted))

    def cache_key(self, train: Splits) -> Any:
        return [super().cache_key(train), self.sequences(train).shares]

    def layout(self, sequences: Sequence[TokenSequence]) -> tuple[Packing, TrainConfig]:
        """Rows grow to hold the longest pair."""
        packing, keys = super().layout(sequences)
        longest = max(len(each.ids) for each in sequences)
        return dataclasses.replace(
            packing, row_length=max(packing.row_length, longest + -longest % 128)
        ), keys

    def procedure(self, train: Splits, stream: Stream, history: History) -> Procedure:
        pairs = self.sequences(train)

        def make_runner(step: AnswerStep) -> Runner:
            if len(history.reference_log_probs) != len(pairs.corpus):
                history.reference_log_probs = [None] * len(pairs.corpus)
            dpo = DpoStep(pairs, stream, step, history.reference_log_probs)
            return Runner(dpo.data, dpo, waits=True)

        most = max(map(most_answers, stream.epochs))
        return AnswerProcedure(stream, self.loss, stream.packing.row_length, most, make_runner)

    def score_names(self, validation: Splits) -> Sequence[str]:
        return (_LOSS, _ACCURACY) if self._held_out(validation) else ()

    def scorer(self, validation: Splits, reference: Weights) -> Scorer | None:
        """The loss and accuracy on all tasks' held-out pairs. The reference's part is computed once."""
        if not (parts := self._held_out_rows(validation)):
            return None
        log_probs = log_probs_of(self.adapted.model)
        order = np.argsort(np.concatenate([indices[indices >= 0] for _, indices in parts]))
        before = None

        def totals(weights: Weights) -> np.ndarray:
            """Each answer's log-probability, in the corpora's order."""
            found = []
            for part, indices in parts:
                batch, answers = sharding.place_rows(part, self.adapted.runtime.mesh)
                found.append(_of_used(indices, _totals(answers, log_probs(weights, batch))))
            return np.concatenate(found, dtype=float)[order]

        def score(weights: Weights) -> tuple[Scores, dict[str, list[float]]]:
            nonlocal before
            now = totals(weights)
            if before is None:
                is_reference = _are_equal({path: weights[path] for path in reference}, reference)
                before = now if is_reference else totals(weights | reference)
            chosen, rejected = self.config.dpo.beta * (now - before).reshape(-1, 2).T
            losses = np.logaddexp(0, rejected - chosen)
            scores = {_LOSS: float(losses.mean()), _ACCURACY: 100 * float(np.mean(chosen > rejected))}
            return scores, {_LOSS: losses.tolist()}

        return score

    def _held_out(self, validation: Splits) -> dict[str, Corpus]:
        corpora = {name: self.encode(split).corpus() for name, (_, split) in validation.items()}
        return {name: corpus for name, corpus in corpora.items() if corpus}

    def _held_out_rows(self, validation: Splits) -> list[IndexedRows]:
        """The indices run through the tasks' corpora, one after another."""
        shards = sharding.shard_count(self.adapted.runtime.mesh, "row")
        parts = []
        first = 0
        for name, corpus in self._held_out(validation).items():
            pairs = Pairs(corpus, settings.shares_prefixes(self.config, self.adapted))
            packing, _ = self.layout(pairs)
            rows = Planner(pairs, packing).shuffled(np.random.default_rng(0))
            longest = max(used_tokens(corpus, pairs.unfolded(row)) for row in rows)
            shape = Shape(shards, short_length(longest, packing.row_length), most_answers(rows))
            for part, indices in pairs.microbatches(rows, shape, self.adapted.prefix_index(name)):
                parts.append((part, np.where(indices >= 0, first + indices, -1)))
            first += len(corpus)
        return parts


def _of_used(indices: np.ndarray, totals: jax.Array) -> np.ndarray:
    """The entries of `totals` [R, A] that belong to an answer. Every host must call it."""
    return np.asarray(sharding.gather(totals))[indices >= 0]


@jax.jit
def _are_equal(first: Weights, second: Weights) -> jax.Array:
    return jnp.stack([jnp.array_equal(first[path], second[path]) for path in first]).all()


def pairs_of(split: Split, encoder: ExampleEncoder) -> Split:
    """Its corpus has two sequences for each conversation: the chosen one, and then the rejected."""

    def encode(example: Example) -> list[TokenSequence] | str:
        if not (example.rejected and example.is_answered):
            return "no rejected answer"
        sides = example.messages, example.rejected
        alike = (first == second for first, second in zip(*sides, strict=False))
        common = len(list(itertools.takewhile(bool, alike)))
        if common == min(map(len, sides)):
            return "the two answers are the same"
        if any(side[common]["role"] != "assistant" for side in sides):
            return "the two answers follow different prompts"
        prompt = [
            {**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in sides[0][:common]
        ]
        both = encoder.chat.encode([[*prompt, *side[common:]] for side in sides], [example.tools] * 2)
        if any(len(each) != 1 for each in both):
            return "the chat template does not write an answer as one sequence"
        if any(len(each[0][0]) > encoder.max_length for each in both):
            return f"longer than model.max_length={encoder.max_length}"
        return [TokenSequence(np.array(ids), np.array(trained)) for ((ids, trained),) in both]

    return reencoded(split, encode, "pairs")


@dataclasses.dataclass(frozen=True)
class Pairs(Sequence[TokenSequence]):
    """Each pair as one sequence of the length that it takes in a row, so that a planner keeps it whole."""

    corpus: Sequence[TokenSequence]
    shares: bool
    """Whether the two answers follow one copy of their prompt."""

    def __len__(self) -> int:
        return len(self.corpus) // 2

    def __getitem__(self, index: Any) -> Any:
        chosen, rejected = self.corpus[2 * index].ids, self.corpus[2 * index + 1].ids
        # A token of the pair's own parts the two, or pairs could seem to share more than they do.
        rest = rejected[common_prefix(chosen, rejected) if self.shares else 0 :]
        ids = np.concatenate([chosen, [_BEYOND_ANY_TOKEN + index], rest])
        return TokenSequence(ids, np.zeros(len(ids), bool))

    def unfolded(self, row: Row) -> Row:
        """The row in the corpus's indices."""
        trees = [[2 * index + side for index in tree for side in (0, 1)] for tree in row]
        return trees if self.shares else [[index] for tree in trees for index in tree]

    def microbatches(self, rows: Sequence[Row], shape: Shape, prefixes: Any) -> list[IndexedRows]:
        """The pairs' weights add up to 1. `prefixes` has the index of each row's tuned prefix."""
        unfolded = [self.unfolded(row) for row in rows]
        weight = 1 / sum(len(tree) for row in rows for tree in row)
        parts = microbatches(self.corpus, unfolded, shape, weight, prefixes=prefixes)
        indices = np.full((len(parts) * shape.rows, shape.answers), -1)
        for own, row in zip(indices, unfolded, strict=False):
            own[: sum(map(len, row))] = np.concatenate(row)
        return list(zip(parts, np.split(indices, len(parts)), strict=True))


def most_answers(rows: Sequence[Row]) -> int:
    return 2 * max(sum(map(len, row)) for row in rows)


@dataclasses.dataclass(frozen=True)
class DpoStep:
    """Computes an answer's log-probability under the reference in the first step that trains on it."""

    pairs: Pairs
    stream: Stream
    step: AnswerStep
    known: list[float | None]
    """Those log-probabilities, by index in the corpus. Their rounding depends on the row that they were
    computed in, so a resumed run needs these very numbers, and every host keeps them all."""

    def data(self, done: int) -> StepData:
        stream = self.stream
        rows = stream.rows(done)
        examples = [index for row in rows for tree in row for index in tree]
        prefixes = [stream.task_of(row[0][0]) for row in rows] if stream.mixture.has_own_prefixes else 0
        tokens = sum(len(self.pairs.corpus[2 * index + side].ids) for index in examples for side in (0, 1))
        return StepData(self.pairs.microbatches(rows, self.step.shape, prefixes), examples, tokens)

    def __call__(
        self, state: TrainState, frozen: Weights, data: StepData, rate: Any, done: int
    ) -> tuple[TrainState, StepMetrics]:
        parts = []
        for part, indices in data.batch:
            batch, answers = self.step.place(part)
            if done:  # Before the first update, the model is its reference.
                totals = self._reference_totals(frozen, (batch, answers), indices)
                answers = answers.with_baselines(reference_total=self.step.place(totals))
            parts.append((batch, answers))
        state, metrics, baselines = self.step(state, frozen, parts, rate)
        if not done:
            for (_, indices), used in zip(data.batch, baselines, strict=True):
                self._remember(indices, used.reference_total)
        return state, metrics

    def _reference_totals(self, frozen: Weights, part: AnsweredRows, indices: np.ndarray) -> np.ndarray:
        batch, answers = part
        used = indices[indices >= 0].tolist()
        if any(self.known[index] is None for index in used):
            self._remember(
                indices, _totals(answers, self.step.log_probs(frozen | self.step.reference, batch))
            )
        totals = np.zeros(indices.shape, np.float32)
        totals[indices >= 0] = [self.known[index] for index in used]
        return totals

    def _remember(self, indices: np.ndarray, totals: jax.Array) -> None:
        for index, total in zip(
            indices[indices >= 0].tolist(), _of_used(indices, totals).tolist(), strict=True
        ):
            if self.known[index] is None:
                self.known[index] = total
