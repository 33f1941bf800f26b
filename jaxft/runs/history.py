"""A run's scores so far, and what follows from them: the best checkpoints, and when to stop."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable
from typing import Any

from jaxft.config.keys import CheckpointConfig

Scores = dict[str, float]


def is_loss(name: str) -> bool:
    """Whether lower is better for the score `TASK/METRIC`."""
    return name.endswith(("/loss", "/perplexity"))


@dataclasses.dataclass
class History:
    """A run's progress and scores. Checkpoints hold it, so resuming changes neither ranking nor stopping."""

    metric: str
    """The name of the score that ranks checkpoints. Empty if nothing is evaluated."""
    step: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0
    examples: int = 0
    scores: dict[int, Scores] = dataclasses.field(default_factory=dict)
    scoring: str = ""
    """A digest of the data and settings that `scores` were measured with."""
    skipped: int = 0
    """How many of the latest steps in a row had a loss or gradient that was not finite."""
    tied_steps: int = 0
    """Under GRPO, how many of the latest steps in a row had no group whose rewards differed."""
    thaws_after: int = 0
    """Under `Origin.thaws`, the last step before LoRA acts on every token. Later steps rank above it."""
    reference_log_probs: list[float | None] = dataclasses.field(default_factory=list)
    """Under DPO, each training answer's log-probability under the reference, once a step has computed it."""

    def is_thawed(self, thaws: bool) -> bool:
        return thaws and self.step > self.thaws_after

    def ranked_by(self, metric: str) -> "History":
        """This history under another metric. Scores that lack it count as measured in another way."""
        lacks_it = metric != self.metric and not any(metric in scores for scores in self.scores.values())
        return dataclasses.replace(
            self, metric=metric, scoring="without the metric" if lacks_it else self.scoring
        )

    def set_scoring(self, scoring: str) -> bool:
        """Forgets scores that were measured in another way, and returns whether there were any."""
        is_other = bool(self.scores) and self.scoring not in ("", scoring)
        self.scoring = scoring
        if is_other:
            self.scores = {}
        return is_other

    def ranked(self) -> list[int]:
        """Evaluated steps after 0, best first. Ties go to the lower held-out loss, then the earlier step."""

        def badness(step: int) -> tuple[float, ...]:
            scores = self.scores[step]
            sign = 1 if is_loss(self.metric) else -1
            loss = sum(value for name, value in scores.items() if name.endswith("/loss"))
            values = (sign * scores.get(self.metric, math.nan), loss)
            return *(math.inf if math.isnan(value) else value for value in values), step

        thawed = [step for step in self.scores if step > self.thaws_after]
        return sorted(thawed or filter(None, self.scores), key=badness)

    def best(self, saved: Iterable[int]) -> int:
        """The best of the `saved` steps; the latest, if none was evaluated."""
        steps = set(saved)
        return next((step for step in self.ranked() if step in steps), max(steps))

    def retained(self, saved: Iterable[int], config: CheckpointConfig) -> set[int]:
        steps = sorted(saved)
        best = [step for step in self.ranked() if step in steps][: config.keep_best]
        return {*best, *steps[-config.keep_latest :]}

    def forget_unsaved(self, saved: Container[int]) -> None:
        """Drops the scores that rank above every saved checkpoint's.

        A score without its checkpoint could rank first, and use up patience, with nothing to export.
        """
        for step in itertools.takewhile(lambda step: step not in saved, self.ranked()):
            del self.scores[step]

    @property
    def is_scored(self) -> bool:
        """Whether the latest step has its scores, or needs none."""
        return not self.metric or self.step in self.scores

    def out_of_patience(self, patience: int) -> bool:
        ranked = [step for step in self.ranked() if step > self.thaws_after]
        return bool(patience) and sum(step > ranked[0] for step in ranked) >= patience

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "History":
        scores = {int(step): scores for step, scores in values["scores"].items()}
        return dataclasses.replace(cls(**values), scores=scores)
