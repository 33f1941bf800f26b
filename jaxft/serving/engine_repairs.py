"""Holds an engine's answer to a task's rules, with the same `Constraint` as jaxft's own decoder.

The engine writes freely, and each token is checked here. One that the mask allows would have been chosen
under the mask too. At the first that it forbids, or when a repair takes tokens back, the rest is dropped
and the engine is asked for one token from that start, with the mask as a bias on the logits. A token that
is drawn freely if it is allowed, and else drawn again under the mask, has the mask's distribution.

An engine's grammar could not do this: the mask is where the SQL grammar, a repair's choices and the banned
tokens agree, and it changes whenever a name proves wrong.
"""

from collections.abc import Sequence

import numpy as np

from jaxft.decoding.constraint import Constraint
from jaxft.serving.engine_apis import SHORT_CALL
from jaxft.serving.tokens import EngineFailed

_BIAS = 100.0  # The most that OpenAI's protocol allows
_NARROW = 1024  # Under a mask with so few tokens, a free one would seldom pass.
_MOST_REFUSALS = 8


class HeldAnswer:
    """Call `wanted`, ask the engine for that after `constraint.tokens`, and `take` its tokens. Both block."""

    def __init__(
        self, constraint: Constraint, *, limit: int, vocabulary: int, most_biased: int | None
    ) -> None:
        self.constraint = constraint
        self._limit = limit
        self._vocabulary = vocabulary
        self._most_biased = most_biased or vocabulary
        self._bias: dict[int, float] = {}  # Of the last call
        self._was_cut = False  # Whether the last call's tokens were not all kept
        self._refused: list[int] = []  # What the engine has offered in vain for the next token

    @property
    def is_done(self) -> bool:
        return self.constraint.is_done or self.constraint.steps >= self._limit

    def wanted(self) -> tuple[int, dict[int, float]]:
        """How many tokens to ask for next, and under which bias."""
        room = self._limit - self.constraint.steps
        self._bias = {}
        if self.constraint.draft is None:
            return room, {}
        is_allowed = np.unpackbits(self.constraint.allowed().view(np.uint8), bitorder="little")
        is_allowed = is_allowed[: self._vocabulary].astype(bool)
        if self._was_cut or is_allowed.sum() <= min(_NARROW, self._vocabulary // 8):
            self._bias = self._as_bias(is_allowed)
        # Short calls, not a stream to break off: llama.cpp would still be busy with that stream when the
        # next call came, and would give the call to a slot that has not cached the answer.
        return 1 if self._bias else min(room, SHORT_CALL), self._bias

    def take(self, tokens: Sequence[int]) -> None:
        constraint = self.constraint
        self._was_cut = False
        for token in tokens:
            if constraint.draft is not None and not constraint.allows(token):
                self._refuse(token)
                break
            self._add(token)
            if self.is_done or self._was_cut:
                break
        while not self.is_done and (forced := constraint.forced()) is not None:
            self._add(forced)

    def _add(self, token: int) -> None:
        constraint = self.constraint
        uncut = [*constraint.tokens, token]
        constraint.advance(token)
        if constraint.steps == self._limit:
            constraint.end_draft()
        self._was_cut = constraint.tokens != uncut
        self._refused = []

    def _refuse(self, token: int) -> None:
        if self._bias.get(token, 0) < 0 or _BIAS in self._bias.values():
            raise EngineFailed("The engine ignores logit_bias, so its SQL cannot be held to the database.")
        self._was_cut = True
        self._refused.append(token)

    def _as_bias(self, is_allowed: np.ndarray) -> dict[int, float]:
        """Raises the allowed tokens or lowers the others, whichever are fewer.

        If both are more than the engine takes, it lowers those that were refused and the lowest ids, which
        are a vocabulary's commonest tokens. The engine may then need several tries.
        """
        allowed = np.flatnonzero(is_allowed).tolist()
        forbidden = np.flatnonzero(~is_allowed).tolist()
        most = self._most_biased
        if len(allowed) <= min(len(forbidden), most) or len(self._refused) >= _MOST_REFUSALS:
            return dict.fromkeys(allowed[:most], _BIAS)
        lowered = list(dict.fromkeys([*self._refused, *forbidden]))
        return dict.fromkeys(lowered[:most], -_BIAS)
