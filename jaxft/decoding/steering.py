"""The host's part in constrained decoding: it gives each slot a mask, and moves it back when told to."""

import dataclasses

import numpy as np

from jaxft.decoding.constraint import Constraint
from jaxft.decoding.slots import Slots

Place = tuple[int, int]  # A row and a slot


@dataclasses.dataclass
class _Answer:
    constraint: Constraint
    prompt_end: int
    """The prompt's last token, which is negative where an adapter is off."""
    steps: int = 0


class Steering:
    def __init__(self, vocabulary: int, *, replays: bool) -> None:
        """A state cannot take a token back, so a model with states `replays` its answer up to that one."""
        self._replays = replays
        self._words, self._answers = -(-vocabulary // 32), dict[Place, _Answer]()

    def admit(self, place: Place, constraint: Constraint, prompt_end: int) -> None:
        self._answers[place] = _Answer(constraint, prompt_end)

    def allowed(self, slots: Slots) -> np.ndarray:
        masks = np.full((*slots.count.shape, self._words), 2**32 - 1, np.uint32)
        for place, answer in self._answers.items():
            if replayed := answer.constraint.tokens[slots.count[place] :]:
                masks[place] = 0
                masks[place][replayed[0] // 32] = 1 << replayed[0] % 32
            else:
                masks[place] = answer.constraint.allowed()
        return masks

    def advance(self, slots: Slots) -> None:
        """Passes on each slot's new token, and sets the slot to what its constraint then keeps."""
        for place, answer in list(self._answers.items()):
            constraint, count = answer.constraint, slots.count[place]
            if count <= len(constraint.tokens):
                slots.is_busy[place] = True
                continue
            constraint.advance(int(slots.answer[place][count - 1]))
            tokens, answer.steps = constraint.tokens, answer.steps + 1
            # Each step takes a column of the cache's ring, whether its token is kept or not.
            slots.is_busy[place] = not constraint.is_done and answer.steps < slots.answer.shape[2]
            if self._replays and slots.is_busy[place] and len(tokens) < count:
                tokens = []
            slots.position[place] -= count - len(tokens)
            slots.count[place] = len(tokens)
            last = (~tokens[-1] if answer.prompt_end < 0 else tokens[-1]) if tokens else answer.prompt_end
            slots.token[place] = last
            if not slots.is_busy[place]:
                del self._answers[place]
