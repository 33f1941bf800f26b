"""What training minimises, where that is not the targets' mean cross-entropy."""

from typing import Protocol

import jax

from jaxft.data.answers import Answers

Figures = dict[str, jax.Array]


class Objective(Protocol):
    @property
    def temperature(self) -> float:
        """What the logits are divided by."""

    @property
    def uses_reference(self) -> bool: ...

    def __call__(
        self, log_probs: jax.Array, reference: jax.Array, answers: Answers
    ) -> tuple[jax.Array, Figures]:
        """These rows' share of the step's loss, and of figures to log.

        `log_probs` [R, T] are the targets', and `reference` has them under the run's starting weights.
        """
