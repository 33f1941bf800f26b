"""When steps that are not finite end a run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxft.data.stream import Stream
from jaxft.errors import UserError
from jaxft.training.history import History

# Enough for float16's loss scale to fall from its start to 1.
_MOST_SKIPPED_STEPS = 16
_EXAMPLES_NAMED, _TOKENS_SHOWN = 32, 24
_FIX = "Lower optimizer.learning_rate or change model.dtype, and go back with checkpoint.resume_from."


@dataclasses.dataclass(frozen=True)
class Divergence:
    stream: Stream
    task_names: Sequence[str]
    tokenizer: Any

    def check(self, history: History, limit: float = _MOST_SKIPPED_STEPS) -> None:
        if history.skipped < limit:
            return
        rows = self.stream.rows(history.step - 1) if history.step <= self.stream.steps else []
        indices = sorted(index for row in rows for tree in row for index in tree)
        lines = [self._describe(index) for index in indices[:_EXAMPLES_NAMED]]
        lines += [f"and {len(indices) - len(lines)} more"] * (len(indices) > len(lines))
        raise UserError(
            f"The loss or gradient was not finite in {history.skipped} steps in a row, up to step "
            f"{history.step}. Those steps changed nothing. {_FIX}"
            + " The examples of that step end:" * bool(lines)
            + "".join(f"\n  {line}" for line in lines)
        )

    def check_end(self, history: History) -> None:
        """A run is no success either if it skipped its whole second half, or its best weights give NaN."""
        self.check(history, min(_MOST_SKIPPED_STEPS, history.step / 2))
        for step in history.ranked()[:1]:
            for name, before in history.scores.get(0, {}).items():
                after = history.scores[step].get(name, before)
                if name.endswith("/loss") and math.isfinite(before) and not math.isfinite(after):
                    raise UserError(f"The held-out loss is not finite at step {step}, the best. {_FIX}")

    def _describe(self, index: int) -> str:
        task = self.stream.task_of(index)
        number = index - sum(self.stream.mixture.sizes[:task])
        ending = self.tokenizer.decode(self.stream.sequences[index].ids[-_TOKENS_SHOWN:].tolist())
        return f"{self.task_names[task]} example {number}: {ending!r}"
