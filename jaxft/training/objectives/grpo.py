"""Group relative policy optimisation (Shao et al., 2024), with TRL's advantages, losses and KL estimate."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config.keys import GrpoConfig
from jaxft.data.answers import Answers
from jaxft.training.objectives import Figures


@dataclasses.dataclass(frozen=True)
class Grpo:
    config: GrpoConfig

    @property
    def temperature(self) -> float:
        return self.config.temperature

    @property
    def uses_reference(self) -> bool:
        return bool(self.config.beta)

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Both are [prompts, generations]."""
        spreads = {"group": rewards.std(1, ddof=1, keepdims=True) + 1e-4, "batch": rewards.std(ddof=1) + 1e-4}
        return (rewards - rewards.mean(1, keepdims=True)) / spreads.get(self.config.scale_rewards, 1.0)

    def weights(self, lengths: np.ndarray) -> np.ndarray:
        """What each token of an answer counts for, given the lengths of all the step's answers."""
        if self.config.loss_type == "grpo":
            return 1 / (lengths * lengths.size)
        fixed = lengths.size * self.config.max_completion_length
        return np.full(lengths.shape, 1 / (lengths.sum() if self.config.loss_type == "dapo" else fixed))

    def __call__(
        self, log_probs: jax.Array, reference: jax.Array, answers: Answers
    ) -> tuple[jax.Array, Figures]:
        """Answers that begin alike share those tokens, and so a token's advantages of one sign are added."""

        def by_token(values: jax.Array) -> jax.Array:
            return jnp.where(answers.member, values[..., None], 0).sum(1)

        config, advantage, is_used = self.config, answers.advantage, answers.member.any(1)
        low, high = (
            1 - config.epsilon,
            1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high),
        )
        old = jnp.where(jnp.isnan(answers.old), jax.lax.stop_gradient(log_probs), answers.old)
        ratio = jnp.exp(jnp.where(is_used, log_probs - old, 0))
        gain = by_token(answers.weight * jnp.maximum(advantage, 0)) * jnp.where(ratio > high, high, ratio)
        gain += by_token(answers.weight * jnp.minimum(advantage, 0)) * jnp.where(ratio < low, low, ratio)
        clipped = by_token(advantage > 0) * (ratio > high) + by_token(advantage < 0) * (ratio < low)
        figures = {"tokens": answers.member.sum(), "clipped_share": clipped.sum()}
        if not config.beta:
            return -gain.sum(), figures
        gap = jnp.where(is_used, reference - log_probs, 0)
        kl = (jnp.expm1(gap) - gap) * ratio
        figures["kl"] = (kl * answers.member.sum(1)).sum()
        return (config.beta * kl * by_token(answers.weight) - gain).sum(), figures
