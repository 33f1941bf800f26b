"""What does sharing cost in quality? Held-out loss and accuracy against training time.

Every run takes one epoch over the same questions, the same number in each step: unshared, in trees, or over
constant prefixes. It is scored on BIRD's dev databases, which no run has seen.
"""

import argparse
import dataclasses
import functools
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from jaxft.commands import cli, data_setup
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.config.keys import TrainConfig
from jaxft.data.batch import Batch
from jaxft.data.constant import ConstantStream
from jaxft.data.corpus import Selection
from jaxft.data.marker import Marked
from jaxft.data.pack import pack
from jaxft.data.rows import Packing, Planner, Row
from jaxft.data.stream import Stream
from jaxft.devices import unrolling
from jaxft.models.base import Weights
from jaxft.models.kv_cache import CacheReads
from jaxft.runs.folder import RunFolder
from jaxft.system import terminal
from jaxft.tasks import Context, Example
from jaxft.tasks.bird import BirdTask
from jaxft.training.constant_prefixes import empty_reads
from jaxft.training.gradients import loss_and_gradients
from jaxft.training.objectives import objective_of
from jaxft.training.optimizer import descend, learning_rate, make_optimizer
from jaxft.training.store import Store

KEYS = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.remat": "dots",
    "adapter.targets": "all-linear",
    "adapter.starts_at": BirdTask().starts_at(),
    "optimizer.learning_rate": "1e-3",
    "optimizer.warmup_steps": "2",
    "evaluation.max_new_tokens": "96",
}
WAY = re.compile(r"trees-(?P<size>\d+)|constant")
USUAL_TREE_SIZE = 8
ROW_STEP = 512


@dataclasses.dataclass(kw_only=True)
class SomeDatabases(BirdTask):
    """Keeps the databases whose schemas' lengths are in the middle, to save time. No schema is pruned."""

    count: int = 0

    def examples(self, split: str, context: Context) -> Iterator[Example]:
        whole = dataclasses.replace(context, max_length=sys.maxsize, room=sys.maxsize)
        examples = list(super().examples(split, whole))
        lengths = {
            each.info["db_id"]: each.messages[0]["content"].index(self.starts_at()) for each in examples
        }
        first = max(len(lengths) - self.count, 0) // 2 if self.count else 0
        kept = sorted(lengths, key=lengths.__getitem__)[first:][: self.count or None]
        return (each for each in examples if each.info["db_id"] in kept)


class Study:
    def __init__(self, options: argparse.Namespace, keys: dict[str, str]) -> None:
        self.config, self.adapted = config, adapted = open_model(loading.resolve({}, keys))
        self.marker, encoder, self.per_step = (
            adapted.adapter.marker,
            adapted.base.example_encoder,
            options.per_step,
        )
        assert self.marker
        task = SomeDatabases(path=options.data, count=options.databases, descriptions=options.descriptions)
        train = encoder.split(task, "train", limit=options.questions)
        self.marked = Marked([self.marker.cut(train, "train").folder])
        databases = {example.info["db_id"] for example in train.conversations}
        terminal.say(
            f"{len(self.marked)} questions on {len(databases)} databases, of "
            f"{np.mean([len(ids) for ids, _ in self.marked]):.0f} tokens, "
            f"{self.marked.starts.mean():.0f} before the marker"
        )
        scored = options.dev or options.data
        tasks = {"bird": BirdTask(path=scored, descriptions=options.descriptions, constrain=False)}
        (dev,) = data_setup.read_splits(
            objective_of(dataclasses.replace(config, tasks=tasks), adapted), "validation"
        )
        self.evaluator = data_setup.make_evaluator(config, adapted, dev)
        self.frozen, self.optimizer = adapted.load_frozen(), make_optimizer(config.optimizer)
        self.add_row, self.update = (
            jax.jit(self._add_row, compiler_options=unrolling.compiler_options(adapted.runtime.mesh)),
            jax.jit(functools.partial(descend, self.optimizer)),
        )
        self.compiling = 0.0
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        self.compiling += duration_secs * ("backend_compile" in event)

    def _add_row(
        self,
        total: tuple[jax.Array, Weights],
        trainable: Weights,
        frozen: Weights,
        row: Batch,
        seed: Any,
        stored: tuple[Any, CacheReads] | None,
    ) -> tuple[jax.Array, Weights]:
        keys, earlier = jax.random.key(seed)[None], stored[0].before(stored[1]) if stored else None
        added = loss_and_gradients(self.adapted.model, trainable, frozen, row, keys, earlier)
        return jax.tree.map(jnp.add, total, added)

    def score(self, trainable: Weights, *, is_activated: bool) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            scores = self.evaluator(
                self.frozen | trainable, RunFolder(Path(folder)), 0, self.marker if is_activated else None
            )
        return scores["bird/loss"], scores[f"bird/{BirdTask.metrics[0]}"]

    def run(self, way: str, seed: int) -> str:
        """Trains and scores one adapter. Returns the figures."""
        chosen, corpus, model = WAY.fullmatch(way), self.marked.corpus, self.adapted.model
        assert chosen
        # To the planner a step is one row, of any length and `per_step` examples.
        size, one_row = int(chosen["size"] or USUAL_TREE_SIZE), TrainConfig(rows_per_step=1)
        stream = Stream(corpus, Packing(sys.maxsize, size, self.per_step), one_row, seed)
        stream.packing = Packing(sys.maxsize, size)
        constant = ConstantStream(stream, self.marked)
        store = Store(model, constant.prefixes, constant.stored_tokens(), 0)  # type: ignore[arg-type]
        is_activated = not chosen["size"]

        trainable, generator = self.adapted.initial_trainable(seed), np.random.default_rng(seed)
        moments, databases, losses = self.optimizer.init(trainable), [], []
        started = time.perf_counter() - self.compiling
        for done in range(stream.steps):
            stored = None
            if is_activated:
                data = constant.step_data(done, one_row, 1)
                reads = store.fetch(
                    self.frozen | trainable, data.spans, empty_reads(model, constant, len(data.spans))
                )
                rows, examples, stored = (
                    [Batch._make(array[0] for array in data.batch)],
                    data.examples,
                    (store.pool, reads),
                )
            else:
                examples = [index for tree in stream.rows(done)[0] for index in tree]
                own, length = Selection(corpus, examples), self.config.row_length
                rows = [_packed(own, row, length) for row in Planner(own, Packing(length, size)).in_order()]
            databases.append(len({constant.prefix_of[index] for index in examples}))
            count = sum(row.target_weight.sum() for row in rows)
            sums = jnp.float32(0), jax.tree.map(jnp.zeros_like, trainable)
            for row in rows:
                row = row._replace(target_weight=row.target_weight / count)
                sums = self.add_row(sums, trainable, self.frozen, row, generator.integers(2**31), stored)
            rate = learning_rate(self.config.optimizer, done, stream.steps)
            trainable, moments = jax.block_until_ready(self.update(trainable, moments, sums[1], rate))
            losses.append(f"{sums[0]:.2f}")
        seconds = time.perf_counter() - self.compiling - started
        loss, accuracy = self.score(trainable, is_activated=is_activated)
        return (
            f"{np.mean(databases):.1f} databases in a step, {seconds:.0f} s, held-out loss {loss:.3f}, "
            f"accuracy {accuracy:.1f}\n  loss by step: {' '.join(losses)}"
        )


def _packed(examples: Selection, row: Row, longest: int) -> Batch:
    """Cut short, since a real run fills its rows, and a step of so many examples does not."""
    used = int((pack(examples, [row], longest, 1)[0].visible_until > 0).sum())
    return pack(examples, [row], min(used + -used % ROW_STEP, longest), 1)[0]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder that holds BIRD's train split")
    parser.add_argument("--dev", help="one that holds dev with its rows (default: the same)")
    parser.add_argument("--descriptions", action="store_true", help="put them in the prompts")
    parser.add_argument("--questions", type=int, default=2048)
    parser.add_argument("--databases", type=int, default=0, help="to train on (default: all)")
    parser.add_argument("--per-step", type=int, default=32, help="examples in a step")
    parser.add_argument(
        "--ways",
        nargs="+",
        default=["trees-1", "trees-8", "constant"],
        help="trees-SIZE or constant",
    )
    parser.add_argument("--seeds", type=int, default=2)
    arguments, overrides = loading.split_overrides(arguments)
    options = parser.parse_args(arguments)
    if unknown := [way for way in options.ways if not WAY.fullmatch(way)]:
        parser.error(f"--ways has no {unknown[0]}")
    terminal.quiet_libraries()
    study = Study(options, KEYS | overrides)
    loss, accuracy = study.score(study.adapted.initial_trainable(0), is_activated=False)
    terminal.say(f"before training: loss {loss:.3f}, accuracy {accuracy:.1f}")
    for seed in range(options.seeds):
        for way in options.ways:
            terminal.say(f"{way}, seed {seed}: {study.run(way, seed)}")


if __name__ == "__main__":
    cli.run(main)
