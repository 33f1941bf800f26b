"""A step of GRPO: sample a group of answers to each prompt, reward them, and train on the groups as trees."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxft.data.answers import AnsweredRows, Shape, microbatches
from jaxft.data.corpus import TokenSequence
from jaxft.data.rows import Packing, Planner, sort_key
from jaxft.data.stream import StepData, Stream
from jaxft.decoding.generator import Generator
from jaxft.devices import hosts
from jaxft.errors import UserError
from jaxft.models.base import Weights
from jaxft.tasks import Example, Task
from jaxft.training.answer_step import AnswerStep
from jaxft.training.objectives.grpo import Grpo
from jaxft.training.state import State
from jaxft.training.step import StepMetrics

Groups = Sequence[Sequence[Sequence[int]]]  # Token ids, by prompt and then by sample


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoStep:
    objective: Grpo
    stream: Stream
    """Of the prompts. To it a step is one row, of any length."""
    examples: Sequence[tuple[Task, Sequence[Example]]]
    generator: Generator
    read: Callable[[Sequence[int], Sequence[int]], str]
    """The text of an answer to a prompt."""
    shape: Shape
    shares: bool
    step: AnswerStep

    def data(self, done: int) -> StepData:
        (row,) = self.stream.rows(done)
        return StepData([], [index for tree in row for index in tree], 0)

    def __call__(
        self, state: State, frozen: Weights, data: StepData, rate: Any, seed: Any, done: Any
    ) -> tuple[State, StepMetrics]:
        prompts = [self.stream.sequences[index].ids.tolist() for index in data.examples]
        prefix = self.stream.task_of(data.examples[0]) if self.stream.mixture.has_own_prefixes else 0
        self.generator.rewind(int(done))
        groups, rewards = self._sample(frozen | state.trainable, data.examples, prompts, prefix)
        parts = rows_of_groups(self.objective, prompts, groups, rewards, self.shape, self.shares, prefix)
        state, metrics = self.step(state, frozen, parts, rate, self.objective.config.num_iterations)
        # Those of the trained tokens come as sums.
        sums = {name: float(value) for name, value in jax.device_get(metrics.figures).items()}
        trained = sums.pop("tokens", 1)
        lengths = np.array([[len(answer) for answer in group] for group in groups])
        figures = {name: value / trained for name, value in sums.items()} | {
            "reward": rewards.mean(),
            "answer_length": lengths.mean(),
            "unfinished_share": np.mean([a[-1] not in self.generator.stop_tokens for g in groups for a in g]),
            "skipped_groups": int((np.ptp(rewards, axis=1) == 0).sum()),
            "tokens": int(lengths.sum()) + lengths.shape[1] * sum(map(len, prompts)),
        }
        return state, metrics._replace(figures=figures)

    def _sample(
        self, weights: Weights, indices: Sequence[int], prompts: Sequence[Sequence[int]], prefix: int
    ) -> tuple[Groups, np.ndarray]:
        """A group is rewarded as soon as it is whole, while others are sampled. The hosts share that work."""
        pending: dict[int, list[Future[float]]] = {}
        with ThreadPoolExecutor(min(hosts.own_cpus(), 16)) as pool:

            def reward_group(number: int, group: list[list[int]]) -> None:
                if number % jax.process_count() == jax.process_index():
                    stops = self.generator.stop_tokens
                    texts = [self.read([n for n in ids if n not in stops], prompts[number]) for ids in group]
                    futures = {text: pool.submit(self._reward, indices[number], text) for text in {*texts}}
                    pending[number] = [futures[text] for text in texts]

            groups = self.generator.sample_each(weights, prompts, reward_group, prefix)
            own = [[each.result() for each in pending[number]] for number in sorted(pending)]
        shares, count = hosts.gather(own), jax.process_count()
        return groups, np.array([shares[n % count][n // count] for n in range(len(prompts))])

    def _reward(self, index: int, text: str) -> float:
        task, examples = self.examples[number := self.stream.task_of(index)]
        example = examples[index - sum(self.stream.mixture.sizes[:number])]
        reward = task.reward(example, text)
        if not (isinstance(reward, int | float | np.number | np.bool_) and math.isfinite(reward)):
            raise UserError(
                f"{type(task).__name__}.reward gave {reward!r} for the answer {text!r:.200}. "
                "It must give a finite number."
            )
        return float(reward)


def rows_of_groups(
    objective: Grpo,
    prompts: Sequence[Sequence[int]],
    groups: Groups,
    rewards: np.ndarray,
    shape: Shape,
    shares: bool,
    prefix: int = 0,
) -> list[AnsweredRows]:
    """Leaves out the groups whose rewards are all equal. They have no advantage, but count in the mean."""
    weights = objective.weights(np.array([[len(answer) for answer in group] for group in groups]))
    sequences = {
        (number, sample): TokenSequence(
            np.array([*prompt, *answer]), np.arange(len(prompt) + len(answer)) >= len(prompt)
        )
        for number, prompt in enumerate(prompts)
        if np.ptp(rewards[number])
        for sample, answer in enumerate(groups[number])
    }
    order = sorted(sequences, key=lambda key: sort_key(sequences[key].ids))
    listed = [sequences[key] for key in order]
    rows = Planner(listed, Packing(shape.length, shape.answers if shares else 1, shape.answers)).in_order()
    values = (np.array([array[key] for key in order]) for array in (weights, objective.advantages(rewards)))
    return microbatches(listed, rows, shape, *values, prefixes=prefix)
