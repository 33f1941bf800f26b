"""Group relative policy optimisation (Shao et al., 2024), with TRL's advantages, losses and KL estimate."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config import chosen
from jaxft.config.keys import USUAL_ROWS, GrpoConfig, TrainConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.encode import Split, Splits, reencoded
from jaxft.data.rows import TREES_IN_A_STEP, Packing, sort_key
from jaxft.data.stream import StepData, Stream
from jaxft.decoding.generator import Generator
from jaxft.decoding.sampling import Sampling
from jaxft.devices import hosts, sharding
from jaxft.errors import UserError
from jaxft.models.base import Weights
from jaxft.runs.history import History
from jaxft.system import terminal
from jaxft.tasks import Example, Task
from jaxft.training import settings
from jaxft.training.objectives.answers import (
    AnsweredRows,
    AnswerObjective,
    AnswerProcedure,
    AnswerStep,
    AnswerTargets,
    Figures,
    microbatches,
)
from jaxft.training.objectives.sampled_rows import Shapes, plan_rows
from jaxft.training.state import TrainState
from jaxft.training.step import Procedure, Runner, StepMetrics

_MOST_ANSWERS_IN_A_ROW = 256

Groups = Sequence[Sequence[Sequence[int]]]  # Token ids, by prompt and then by sample


@dataclasses.dataclass(frozen=True)
class GrpoLoss:
    config: GrpoConfig

    @property
    def temperature(self) -> float:
        return self.config.temperature

    @property
    def uses_reference(self) -> bool:
        return bool(self.config.beta)

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Both are [prompts, generations]."""
        advantages = rewards - rewards.mean(1, keepdims=True)
        if self.config.scale_rewards == "none":
            return advantages
        axis = None if self.config.scale_rewards == "batch" else 1
        return advantages / (rewards.std(axis, ddof=1, keepdims=True) + 1e-4)

    def weights(self, lengths: np.ndarray) -> np.ndarray:
        """What each token of an answer counts for, given the lengths of all the step's answers."""
        if self.config.loss_type == "grpo":
            return 1 / (lengths * lengths.size)
        fixed = lengths.size * self.config.max_completion_length
        return np.full(lengths.shape, 1 / (lengths.sum() if self.config.loss_type == "dapo" else fixed))

    def __call__(self, log_probs: jax.Array, answers: AnswerTargets) -> tuple[jax.Array, Figures]:
        """Answers that begin alike share those tokens, and so a token's advantages of one sign are added."""

        def by_token(values: jax.Array) -> jax.Array:
            return jnp.where(answers.member, values[..., None], 0).sum(1)

        config = self.config
        advantage = answers.advantage
        is_used = answers.member.any(1)
        low = 1 - config.epsilon
        high = 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
        ratio = jnp.exp(jnp.where(is_used, log_probs - answers.baselines.old, 0))
        gain = by_token(answers.weight * jnp.maximum(advantage, 0)) * jnp.where(ratio > high, high, ratio)
        gain += by_token(answers.weight * jnp.minimum(advantage, 0)) * jnp.where(ratio < low, low, ratio)
        clipped = by_token(advantage > 0) * (ratio > high) + by_token(advantage < 0) * (ratio < low)
        figures = {"tokens": answers.member.sum(), "clipped_share": clipped.sum()}
        if not config.beta:
            return -gain.sum(), figures
        gap = jnp.where(is_used, answers.baselines.reference - log_probs, 0)
        kl = (jnp.expm1(gap) - gap) * ratio
        figures["kl"] = (kl * answers.member.sum(1)).sum()
        return (config.beta * kl * by_token(answers.weight) - gain).sum(), figures


class Grpo(AnswerObjective):
    rate_share = 1 / 20

    @property
    def loss(self) -> GrpoLoss:
        return GrpoLoss(self.config.grpo)

    @property
    def new_tokens(self) -> int:
        return self.config.grpo.max_completion_length

    @property
    def _prompts_in_a_step(self) -> int:
        return self.config.grpo.generation_batch_size // self.config.grpo.num_generations

    def check(self) -> None:
        super().check()
        if self.config.row_length < self.config.model.max_length:
            raise UserError(
                f"data.row_length={self.config.row_length} cannot hold a prompt and a sampled answer of "
                f"model.max_length={self.config.model.max_length}. Raise the first or lower the second."
            )
        for name, task in self.config.tasks.items():
            if not task.metrics and type(task).reward is Task.reward:
                raise UserError(
                    f"train.objective=grpo needs a reward, and tasks.{name} has no metric. Switch one on, "
                    f"such as exact_match, or define {type(task).__name__}.reward."
                )

    def encode(self, split: Split) -> Split:
        """Keeps each conversation's prompt, where that leaves room for an answer."""
        encoder = self.adapted.base.example_encoder

        def prompt_of(example: Example) -> list[TokenSequence] | str:
            (ids,) = encoder.chat.prompts([example.messages], [example.tools])
            if len(ids) + self.new_tokens > encoder.max_length:
                return f"no room for {self.new_tokens} new tokens in model.max_length={encoder.max_length}"
            return [TokenSequence(np.array(ids), np.zeros(len(ids), bool))]

        return reencoded(split, prompt_of, ["prompts", self.new_tokens, encoder.chat.thinks])

    def with_batch(self, train: Splits, examples: int) -> Self:
        """A step is `grpo.generation_batch_size` answers, so the rows only bound a microbatch."""
        return self.with_keys({chosen.ROWS: USUAL_ROWS})

    def settled(self, train: Splits, began: Mapping[str, Any]) -> Self:
        settled = super().settled(train, began)
        if self.config.grpo.scale_rewards != "auto":
            return settled
        is_partial = any(task.gives_partial_credit for task in self.config.tasks.values())
        keys = dataclasses.replace(self.config.grpo, scale_rewards="none" if is_partial else "group")
        if began.get("train.objective") == "grpo":
            keys = dataclasses.replace(keys, scale_rewards=began["grpo.scale_rewards"])
        return dataclasses.replace(settled, config=dataclasses.replace(settled.config, grpo=keys))

    def tree_size(self, train: Splits) -> int:
        return max(self._prompts_in_a_step // TREES_IN_A_STEP, 1)

    def layout(self, sequences: Sequence[TokenSequence]) -> tuple[Packing, TrainConfig]:
        """To the planner a step's prompts are one row, of any length. The real rows wait for the answers."""
        usual, keys = super().layout(sequences)
        packing = Packing(sys.maxsize, usual.tree_size, self._prompts_in_a_step)
        return packing, dataclasses.replace(keys, rows_per_step=1)

    def describe(self, stream: Stream) -> None:
        answers = self.config.grpo.num_generations
        terminal.say(f"{stream.steps:,} steps of {self._prompts_in_a_step} prompts x {answers} answers")

    def procedure(self, train: Splits, stream: Stream, history: History) -> Procedure:
        config = self.config
        mesh = self.adapted.runtime.mesh

        def make_runner(step: AnswerStep) -> Runner:
            grpo = GrpoStep(
                loss=self.loss,
                stream=stream,
                examples=[(task, split.conversations) for task, split in train.values()],
                generator=self._generator(),
                read=self.adapted.base.example_encoder.chat.answer_text,
                shapes=Shapes(step.shape, sharding.shard_count(mesh, "row"), sharding.platform(mesh)),
                shares=settings.shares_prefixes(config, self.adapted),
                step=step,
            )
            return Runner(grpo.data, grpo, waits=True)

        most = min(config.grpo.generation_batch_size, _MOST_ANSWERS_IN_A_ROW)
        most = 1 if config.data.packing == "none" else most
        return AnswerProcedure(stream, self.loss, config.row_length, most, make_runner)

    def _generator(self) -> Generator:
        keys = self.config.grpo
        usual = settings.make_generator(self.config, self.adapted, self.new_tokens)
        assert isinstance(usual, Generator)
        sampling = Sampling(keys.temperature, keys.top_p, keys.num_generations, self.config.seed)
        return dataclasses.replace(usual, sampling=sampling, keeps_stop=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoStep:
    """Samples a group of answers to each prompt, rewards them, and trains on the groups as trees."""

    loss: GrpoLoss
    stream: Stream
    examples: Sequence[tuple[Task, Sequence[Example]]]
    generator: Generator
    read: Callable[[Sequence[int], Sequence[int]], str]
    """The text of an answer to a prompt."""
    shapes: Shapes
    shares: bool
    step: AnswerStep

    def data(self, done: int) -> StepData:
        (row,) = self.stream.rows(done)
        return StepData([], [index for tree in row for index in tree], 0)

    def __call__(
        self, state: TrainState, frozen: Weights, data: StepData, rate: Any, done: int
    ) -> tuple[TrainState, StepMetrics]:
        prompts = [self.stream.sequences[index].ids.tolist() for index in data.examples]
        prefix = self.stream.task_of(data.examples[0]) if self.stream.mixture.has_own_prefixes else 0
        self.generator.rewind(done)
        groups, rewards = self._sample(frozen | state.trainable, data.examples, prompts, prefix)
        parts = rows_of_groups(self.loss, prompts, groups, rewards, self.shapes, self.shares, prefix)
        parts = self.step.place(parts)
        if self.loss.uses_reference and done:  # Before the first update, the model is its reference.
            parts = with_reference(self.step, frozen, parts)
        state, metrics, _ = self.step(state, frozen, parts, rate, self.loss.config.num_iterations)
        # Those of the trained tokens come as sums.
        sums = {name: float(value) for name, value in metrics.figures.items()}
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


def with_reference(step: AnswerStep, frozen: Weights, parts: Sequence[AnsweredRows]) -> list[AnsweredRows]:
    """Adds the reference's log-probabilities, which serve all of a step's updates."""
    weights = frozen | step.reference
    return [
        (batch, answers.with_baselines(reference=step.log_probs(weights, batch).block_until_ready()))
        for batch, answers in parts
    ]


def rows_of_groups(
    loss: GrpoLoss,
    prompts: Sequence[Sequence[int]],
    groups: Groups,
    rewards: np.ndarray,
    shapes: Shapes,
    shares: bool,
    prefix: int = 0,
) -> list[AnsweredRows]:
    """Leaves out the groups whose rewards are all equal. They have no advantage, but count in the mean."""
    weights = loss.weights(np.array([[len(answer) for answer in group] for group in groups]))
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
    rows = plan_rows(listed, shapes.largest.length, shapes.largest.answers, shares=shares)
    values = [np.array([array[key] for key in order]) for array in (weights, loss.advantages(rewards))]
    return [
        part
        for some, shape in shapes.fit(listed, rows)
        for part in microbatches(listed, some, shape, *values, prefixes=prefix)
    ]
