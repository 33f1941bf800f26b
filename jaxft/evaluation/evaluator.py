"""Held-out loss and perplexity, and scores of generated answers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.data.batch import Batch
from jaxft.data.chat import ChatFormat
from jaxft.data.corpus import TokenSequence
from jaxft.data.encode import Split, Splits
from jaxft.data.marker import Marked, Marker
from jaxft.data.pack import empty_batch, pack, plan_once, target_length, trim_targets
from jaxft.data.pairs import PairFormat
from jaxft.data.rows import Packing, Row
from jaxft.decoding.constraint import Constraints
from jaxft.decoding.generator import BaseGenerator
from jaxft.devices import hosts, sharding
from jaxft.errors import UserError, suggest
from jaxft.evaluation import passkey
from jaxft.evaluation.judging import judge, summarize, write_predictions
from jaxft.models.base import Model, Weights
from jaxft.models.losses import target_losses
from jaxft.runs.history import Scores
from jaxft.system import storage, terminal
from jaxft.tasks import Task


@dataclasses.dataclass(kw_only=True)
class Evaluator:
    model: Model
    splits: Splits
    prefixes: Mapping[str, int]
    """The index of each task's tuned prefix."""
    chat: ChatFormat | PairFormat
    packing: Packing
    generator: BaseGenerator
    max_length: int
    positions: Sequence[int]
    """The boundaries between ranges of token positions. Each range gets its own perplexity."""
    passkeys: Sequence[passkey.Passkey]
    passkey_generator: BaseGenerator
    more_scores: Callable[[Weights], Scores] | None = None

    def __post_init__(self) -> None:
        self._sums = jax.jit(self._by_position, out_shardings=sharding.replicated(self.model.runtime.mesh))
        self._constraints = Constraints(self.chat, self.model.spec.vocabulary, self.generator.stop_tokens)
        # A run scores the same data again and again.
        self._rows, self._prompts = functools.cache(self._plan_rows), functools.cache(self._encode_prompts)

    def __call__(
        self, weights: Weights, folder: storage.Place, label: str, marker: Marker | None = None
    ) -> Scores:
        """Scores by `TASK/METRIC`. Predictions go to `folder/TASK-LABEL.*`.

        With a `marker`, for which the splits were cut, the adapter acts only from there on.
        """
        scores: Scores = {}
        for name, (task, split) in self.splits.items():
            own = self._loss(weights, name, bool(marker)) if split.is_scored else {}
            examples = split.conversations
            if _generates(task, split):
                own.pop("perplexity", None)
                verdicts = judge(name, task, examples, self._generate(weights, name, marker))
                if hosts.is_first():
                    write_predictions(folder, f"{name}-{label}", task, examples, verdicts)
                own |= summarize(task, examples, verdicts)
            own["examples"] = len(examples or split.corpus())
            scores |= {f"{name}/{metric}": value for metric, value in own.items()}
        scored = {name: task for name, (task, split) in self.splits.items() if split.is_scored}
        for mean in mean_names(list(scored.values())):
            metrics = {n: "loss" if mean == "mean/loss" else task.metrics[0] for n, task in scored.items()}
            scores[mean] = float(np.mean([scores[f"{name}/{metric}"] for name, metric in metrics.items()]))
        scores |= self.more_scores(weights) if self.more_scores else {}
        return scores | self._retrieve_passkeys(weights, marker)

    def lower(self, weights: Weights, to_decode: Weights) -> Iterator[tuple[jax.stages.Lowered, bool]]:
        """The programs that scoring runs, and whether each decodes. Both kinds of weights may be shapes."""
        mesh = self.model.runtime.mesh
        for name, (task, split) in self.splits.items():
            if split.is_scored:
                _, _, length, targets = self._rows(name, False)
                batch = empty_batch(length, sharding.shard_count(mesh, "row"), targets)
                yield self._sums.lower(weights, sharding.abstract_rows(batch, mesh)), False
            if _generates(task, split) and (prompts := [*self._prompts(name).values()]):
                yield from ((each, True) for each in self.generator.lower(to_decode, prompts))
        if prompts := [each.prompt for each in self.passkeys]:
            yield from ((each, True) for each in self.passkey_generator.lower(to_decode, prompts))

    def _plan_rows(self, name: str, is_marked: bool) -> tuple[Sequence[TokenSequence], list[Row], int, int]:
        """A task's sequences, their rows, the rows' length, and that of their list of targets."""
        _, split = self.splits[name]
        corpus = Marked([split.folder]) if is_marked else split.corpus()
        rows, length = plan_once(corpus, self.packing)
        return corpus, rows, length, target_length(corpus, rows, self.packing)

    def _loss(self, weights: Weights, name: str, is_marked: bool) -> Scores:
        (corpus, rows, length, targets), mesh = self._rows(name, is_marked), self.model.runtime.mesh
        at_once, own_shards = sharding.shard_count(mesh, "row"), sharding.own_row_shards(mesh)
        sums = np.zeros((2, self.max_length + 1))
        with terminal.progress(f"{name}: loss", len(corpus)) as advance:
            for first in range(0, len(rows), at_once):
                group = rows[first : first + at_once]
                own_rows = [row if shard in own_shards else [] for shard, row in enumerate(group)]
                batch, _ = pack(corpus, own_rows, length, at_once)
                batch.prefix_index[:] = self.prefixes[name]
                batch = sharding.place_rows(trim_targets(batch, targets), mesh)
                sums += np.asarray(self._sums(weights, batch))
                advance(sum(len(tree) for row in group for tree in row))
        totals, counts = sums
        loss = float(totals.sum() / counts.sum()) if counts.any() else math.nan
        scores = {"loss": loss, "perplexity": float(np.exp(loss))}
        edges = sorted({0, *(edge for edge in self.positions if edge < self.max_length), self.max_length})
        for start, stop in itertools.pairwise(edges) if self.positions else ():
            if count := counts[start:stop].sum():
                scores[f"perplexity/{start}-{stop - 1}"] = float(np.exp(totals[start:stop].sum() / count))
        return scores

    def _by_position(self, weights: Weights, batch: Batch) -> jax.Array:
        """The summed loss and the number of targets at each position in an example: [2, max_length + 1]."""
        positions = jnp.take_along_axis(batch.positions, batch.target_index, axis=1) + 1
        losses = target_losses(self.model, weights, batch) * batch.target_weight
        values = jnp.stack([losses, batch.target_weight])
        return jnp.zeros((2, self.max_length + 1)).at[:, positions].add(values)

    def _retrieve_passkeys(self, weights: Weights, marker: Marker | None) -> Scores:
        if not self.passkeys:
            return {}
        with terminal.progress("passkeys", len(self.passkeys)) as advance:
            prompts = [each.prompt for each in self.passkeys]
            answers = self.passkey_generator(weights, marker.mark(prompts) if marker else prompts, advance)
        return passkey.score_passkeys(self.passkeys, [self.chat.tokenizer.decode(ids) for ids in answers])

    def _encode_prompts(self, name: str) -> dict[int, list[int]]:
        """Those that fit, by their examples' numbers."""
        examples = self.splits[name][1].conversations
        prompts = self.chat.prompts([each.messages for each in examples], [each.tools for each in examples])
        fitting = {index: ids for index, ids in enumerate(prompts) if len(ids) <= self.max_length}
        if too_long := len(prompts) - len(fitting):
            terminal.warn(f"{name}: {too_long} prompts exceed model.max_length and get no answer.")
        return fitting

    def _generate(self, weights: Weights, name: str, marker: Marker | None) -> list[list[str]]:
        """Each example's sampled answers."""
        prompts = self._prompts(name)
        asked = marker.mark([*prompts.values()]) if marker else [*prompts.values()]
        self.generator.rewind()  # So a checkpoint's score does not depend on what was scored before it.
        task, split = self.splits[name]
        starts = [
            self._constraints.start(task.decoding_rules(split.conversations[index]), prompt)
            for index, prompt in prompts.items()
        ]
        with terminal.progress(f"{name}: generating", len(asked)) as advance:
            found = self.generator.sample_within(weights, asked, starts, advance, self.prefixes[name])
        answers = [[""] for _ in split.conversations]
        for (index, prompt), samples in zip(prompts.items(), found, strict=True):
            answers[index] = [self.chat.answer_text(ids, prompt) for ids in samples]
        return answers


def _generates(task: Task, split: Split) -> bool:
    return bool(task.metrics) or not all(example.is_answered for example in split.conversations)


def mean_names(tasks: Sequence[Task]) -> list[str]:
    """The names of the means over tasks: of each one's first metric, if all have one, and of their losses."""
    if len(tasks) < 2:
        return []
    return ["mean/score", "mean/loss"] if all(task.metrics for task in tasks) else ["mean/loss"]


def ranking_metric(metric: str, validation: Splits, passkeys: int, more: Sequence[str] = ()) -> str:
    """The score that ranks checkpoints, given `checkpoint.metric`. Empty if nothing is evaluated.

    `more` names the objective's own scores, which come before a task's loss.
    """
    scored = {name: task for name, (task, split) in validation.items() if split.is_scored}
    produced = mean_names(list(scored.values()))
    for name, task in scored.items():
        own = (*task.metrics, "loss") if task.metrics else ("loss", "perplexity")
        produced += [f"{name}/{each}" for each in own]
    produced = [*produced, *more] if any(task.metrics for task in scored.values()) else [*more, *produced]
    produced += ["passkey/accuracy"] if passkeys else []
    if metric and metric not in produced:
        fix = suggest(metric, produced) if produced else "No task has a validation split."
        raise UserError(f"checkpoint.metric={metric} is not produced by any task. {fix}")
    if not produced:
        terminal.warn("No task has a validation split, so nothing is scored and the last step is exported.")
    return metric or next(iter(produced), "")
