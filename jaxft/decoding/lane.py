"""The host's bookkeeping for one row of decoding slots: what to prefill next, and which answer is where."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxft.data.rows import common_prefix
from jaxft.models.earlier import Chunk


class Request(NamedTuple):
    """One answer to write."""

    prompt: int
    sample: int
    path: np.ndarray
    """The places of the keys that it sees: any tuned prefix's, and all its prompt's but the last."""


class Lane:
    """Walks sorted prompts as one prefix tree, so a shared prefix is computed once however many follow it.

    A key keeps its place in the pool until no answer needs it.
    """

    def __init__(
        self,
        prompts: Sequence[tuple[int, np.ndarray]],
        *,
        samples: int,
        slots: int,
        places: int,
        root: int,
        shares: bool,
    ) -> None:
        """`prompts` are numbers with their ids. The pool's first `root` `places` hold a tuned prefix."""
        self._waiting, self._samples, self._root, self._shares = deque(prompts), samples, root, shares
        self._ready: deque[Request] = deque()
        self.slots: list[Request | None] = [None] * slots
        self._users = np.zeros(places, np.int32)
        # The prompt that is being prefilled, or else the last one: its places so far, and its ids.
        self._path, self._ids = np.arange(root), np.zeros(0, np.int32)

    def can_prefill(self, length: int) -> bool:
        return bool(self._waiting) and len(self._free()) >= length

    def is_short(self, length: int) -> bool:
        """Whether a slot would stay empty unless a chunk of this `length` is prefilled."""
        return len(self._ready) < self.slots.count(None) and self.can_prefill(length)

    def prefill(self, chunk: Chunk, row: int) -> None:
        """Lists the tree's next tokens in that row of the chunk."""
        earlier, used = self._path, 0
        free, until = self._free()[: chunk.tokens.shape[1]], np.zeros_like(self._users)
        while self._waiting and used < len(free):
            number, ids = self._waiting[0]
            if ids is not self._ids:
                shared = common_prefix(self._ids[:-1], ids[:-1]) if self._shares else 0
                self._path, self._ids = self._path[: self._root + shared], ids
            new = ids[len(self._path) - self._root : -1][: len(free) - used]
            places = free[used : used + len(new)]
            chunk.put(row, used, new, places, len(self._path), self._root + len(ids))
            self._path, used = np.concatenate([self._path, places]), used + len(new)
            until[self._path] = used
            if len(self._path) == self._root + len(ids) - 1:
                self._waiting.popleft()
                self._ready.extend(Request(number, sample, self._path) for sample in range(self._samples))
                self._users[self._path] += self._samples
        chunk.visible_until[row, :used] = until[free[:used]]
        chunk.reads.put(row, 0, earlier, 0, until[earlier])

    def admit(self) -> list[tuple[int, Request]]:
        """Gives empty slots to prefilled prompts, and returns those."""
        empty = [slot for slot, request in enumerate(self.slots) if request is None]
        admitted = [(slot, self._ready.popleft()) for slot in empty[: len(self._ready)]]
        for slot, request in admitted:
            self.slots[slot] = request
        return admitted

    def release(self, slot: int) -> Request:
        request, self.slots[slot] = self.slots[slot], None
        assert request
        self._users[request.path] -= 1
        return request

    def _free(self) -> np.ndarray:
        """The lowest first, which keeps the keys in use together."""
        is_free = self._users == 0
        is_free[self._path] = False
        return np.flatnonzero(is_free)
