"""Direct preference optimisation (Rafailov et al., 2023), with TRL's sigmoid loss."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxft.data.answers import Answers
from jaxft.training.objectives import Figures


@dataclasses.dataclass(frozen=True)
class Dpo:
    """A row's answers alternate: a chosen one, and then its rejected one."""

    beta: float
    temperature, uses_reference = 1.0, True

    def __call__(
        self, log_probs: jax.Array, reference: jax.Array, answers: Answers
    ) -> tuple[jax.Array, Figures]:
        rewards = self.beta * jnp.where(answers.member, (log_probs - reference)[:, None], 0).sum(-1)
        chosen, rejected, weight = rewards[:, ::2], rewards[:, 1::2], answers.weight[:, ::2]
        figures = {
            "accuracy": 100.0 * (chosen > rejected),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        losses = -jax.nn.log_sigmoid(chosen - rejected)
        return (losses * weight).sum(), {name: (each * weight).sum() for name, each in figures.items()}
