"""One answer while it is written: which tokens it needs computed, and which of a step's it takes."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxft.data.rows import common_prefix
from jaxft.decoding.constraint import Constraint
from jaxft.decoding.drafts import LONGEST_MATCH, as_text


class Answer:
    """Its *inputs* are the prompt's last token and then its own. The cache holds the first `held` of them."""

    def __init__(
        self,
        prompt: Sequence[int],
        noise: int,
        constraint: Constraint | None,
        *,
        limit: int,
        stop_tokens: Collection[int],
        has_state: bool,
    ) -> None:
        """`noise` keys its random draws."""
        self.tokens: list[int] = []
        self.is_done = False
        self.held = 0
        self.noise = noise
        self.constraint = constraint
        self.is_adapter_off = prompt[-1] < 0
        self._first = ~prompt[-1] if self.is_adapter_off else prompt[-1]
        self._limit = limit
        self._stop_tokens = stop_tokens
        self._has_state = has_state
        self._earlier = as_text(prompt)  # And then each attempt that was taken back
        self._lead = self._earlier[-LONGEST_MATCH:]
        self._written = ""  # `tokens` as text

    def pending(self) -> list[int]:
        """The inputs that must be computed before the next token can be chosen."""
        return self.tokens[self.held - 1 :] if self.held else [self._first, *self.tokens]

    def room(self) -> int:
        """How many drafted tokens could follow the inputs."""
        return self._limit - len(self.tokens) - 1

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next. None: any."""
        return self.constraint.allowed() if self.constraint else None

    def text(self) -> str:
        """What a draft should go on from."""
        return self._earlier + self._written

    def own_text(self) -> str:
        return self._lead + self._written

    def advance(self, computed: Sequence[int], chosen: Sequence[int]) -> None:
        """Takes a step's results. `computed` are pending inputs, and then any drafted ones.

        `chosen` are the model's tokens after the last input, under the constraint's mask, and after each
        drafted token, under none. If the mask allows such a token, it would have been chosen under it too.
        """
        start = self.held
        end = start + len(computed)
        first = len(self.tokens)
        self.held = min(end, first + 1)
        token = chosen[0] if chosen else None
        while token is not None:
            count = len(self.tokens) + 1
            kept = self._add(token)
            if self.is_done:
                return
            if kept < count:
                self.held = min(self.held, kept + 1)
                chosen = ()  # They follow tokens that are gone.
            elif chosen and self.held == count < end and computed[count - start] == token:
                self.held += 1
            drafted = len(self.tokens) - first
            is_known = 0 < drafted < len(chosen) and self.held == len(self.tokens) + 1
            if is_known and (not self.constraint or self.constraint.allows(chosen[drafted])):
                token = chosen[drafted]
            else:
                token = self.constraint.forced() if self.constraint else None
        self.held = min(self.held, len(self.tokens))  # The last input is computed again, for its logits.
        if self._has_state and self.held < end:  # A state cannot forget a token.
            self.held = 0

    def _add(self, token: int) -> int:
        """Returns how many of the tokens, this one included, the constraint has left as they were."""
        self.tokens.append(token)
        self._written += chr(token)
        if not (constraint := self.constraint):
            self.is_done = token in self._stop_tokens or len(self.tokens) == self._limit
            return len(self.tokens)
        constraint.advance(token)
        if constraint.steps == self._limit:
            constraint.end_draft()
        self.is_done = constraint.is_done or constraint.steps >= self._limit
        if constraint.tokens == self.tokens:
            return len(self.tokens)
        kept = common_prefix(np.array(self.tokens), np.array(constraint.tokens))
        self._earlier += self._written + self._lead
        self.tokens[:] = constraint.tokens
        self._written = as_text(self.tokens)
        return kept
