"""Does sharing cost quality? Held-out loss after training with trees of each size.

Every run takes one epoch over the same questions, the same number in each step, so that only the number of
databases in a step differs. The loss is on databases that no run has seen.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands import cli
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.corpus import Selection, TokenSequence
from jaxft.data.pack import pack
from jaxft.data.rows import Packing, Planner
from jaxft.models.base import Weights
from jaxft.models.losses import target_losses
from jaxft.system import terminal
from jaxft.tasks import Context, Example
from jaxft.tasks.bird import BirdTask
from jaxft.training.objective import loss_and_gradients
from jaxft.training.optimizer import descend, learning_rate, make_optimizer

KEYS = {
    "model.name": "EleutherAI/pythia-70m",
    "model.dtype": "float32",
    "model.max_length": "1024",
    "model.remat": "none",
    "data.row_length": "1024",
    "adapter.targets": "all-linear",
    "optimizer.learning_rate": "1e-3",
    "optimizer.warmup_steps": "3",
}
HELD_OUT_DATABASES, HELD_OUT_QUESTIONS = 10, 400
# In characters. Leaving out the larger databases halves the time, and 30 or so remain.
LONGEST_SCHEMA = 530


class SchemaFirst(BirdTask):
    """The compact prompt, turned round so that its schema can be shared."""

    def examples(self, split: str, context: Context) -> Iterator[Example]:
        for example in super().examples(split, context):
            prompt, answer = example.messages
            question, _, schema = prompt["content"].rpartition(" schema: ")
            turned = {"role": "user", "content": f"{schema}\n{question}"}
            if len(schema) <= LONGEST_SCHEMA:
                yield dataclasses.replace(example, messages=[turned, answer])


class Study:
    def __init__(self, config: Config, adapted: AdaptedModel, data: str, questions: int) -> None:
        task = SchemaFirst(path=data, prompt="compact", holdout_databases=HELD_OUT_DATABASES)
        splits = [
            adapted.base.example_encoder.split(task, name, limit=limit)
            for name, limit in (("train", questions), ("validation", HELD_OUT_QUESTIONS))
        ]
        for split in splits:
            databases = {example.info["db_id"] for example in split.conversations}
            terminal.say(f"{len(split.corpus())} questions on {len(databases)} databases")
        self.config, self.adapted = config, adapted
        (self.train, self.held_out) = (split.corpus() for split in splits)
        self.frozen, self.optimizer = (
            adapted.load_frozen(),
            make_optimizer(config.optimizer),
        )
        self.losses = jax.jit(lambda weights, row: target_losses(adapted.model, weights, row))
        self.add_row, self.update = (
            jax.jit(self._add_row),
            jax.jit(functools.partial(descend, self.optimizer)),
        )

    def _add_row(self, total: Weights, trainable: Weights, frozen: Weights, row: Batch, seed: Any) -> Weights:
        keys = jax.random.key(seed)[None]
        return jax.tree.map(
            jnp.add, total, loss_and_gradients(self.adapted.model, trainable, frozen, row, keys)[1]
        )

    def rows(self, examples: Sequence[TokenSequence], tree_size: int) -> list[Batch]:
        length = self.config.row_length
        planned = Planner(examples, Packing(length, tree_size)).in_order()
        return [pack(examples, [row], length, 1)[0] for row in planned]

    def held_out_loss(self, trainable: Weights) -> float:
        rows = self.rows(self.held_out, len(self.held_out))
        total = sum((self.losses(self.frozen | trainable, row) * row.target_weight).sum() for row in rows)
        return float(total / sum(row.target_weight.sum() for row in rows))

    def run(self, tree_size: int, per_step: int, seed: int) -> tuple[float, float, int]:
        """The held-out loss, the trees in a step, and the tokens computed."""
        generator = np.random.default_rng(seed)
        # To the planner a step is one row, of any length and `per_step` examples.
        steps = Planner(self.train, Packing(sys.maxsize, tree_size, per_step)).shuffled(generator)
        trainable, tokens = self.adapted.initial_trainable(seed), 0
        moments = self.optimizer.init(trainable)
        for done, trees in enumerate(steps):
            rows = self.rows(Selection(self.train, [index for tree in trees for index in tree]), tree_size)
            count = sum(row.target_weight.sum() for row in rows)
            gradients = jax.tree.map(jnp.zeros_like, trainable)
            for row in rows:
                row = row._replace(target_weight=row.target_weight / count)
                gradients = self.add_row(gradients, trainable, self.frozen, row, generator.integers(2**31))
                tokens += int(np.count_nonzero(row.visible_until))
            rate = learning_rate(self.config.optimizer, done, len(steps))
            trainable, moments = self.update(trainable, moments, gradients, rate)
        return self.held_out_loss(trainable), float(np.mean([len(trees) for trees in steps])), tokens


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder that holds BIRD's train split")
    parser.add_argument("--questions", type=int, default=2048)
    parser.add_argument("--per-step", type=int, nargs="+", default=[32], help="examples in a step")
    parser.add_argument("--tree-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--seeds", type=int, default=2)
    arguments, overrides = loading.split_overrides(arguments)
    options = parser.parse_args(arguments)
    terminal.quiet_libraries()
    study = Study(*open_model(loading.resolve({}, KEYS | overrides)), options.data, options.questions)
    terminal.say(
        f"before training: {study.held_out_loss(study.adapted.initial_trainable(study.config.seed)):.4f}"
    )
    for per_step in options.per_step:
        for tree_size in options.tree_sizes:
            losses, trees, tokens = np.transpose(
                [study.run(tree_size, per_step, n) for n in range(options.seeds)]
            )
            terminal.say(
                f"{per_step} in a step, {tree_size} in a tree: {trees.mean():.1f} trees in a step, "
                f"{tokens.mean():,.0f} tokens; loss {losses.mean():.4f}, by seed {losses.round(4)}"
            )


if __name__ == "__main__":
    cli.run(main)
