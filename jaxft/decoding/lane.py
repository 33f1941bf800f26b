"""The host's bookkeeping for one row of decoding slots: what to prefill next, and which answer is where."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxft.data.rows import common_prefix
from jaxft.decoding.waypoints import NO_STATE, Waypoints
from jaxft.models.earlier import Chunk


class Request(NamedTuple):
    """One answer to write."""

    prompt: int
    sample: int
    path: np.ndarray
    """The places of the keys that it sees: any tuned prefix's, and all its prompt's but the last."""
    state: int
    """The place of the state after those, in a model that has states."""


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
        has_states: bool = False,
    ) -> None:
        """`prompts` are numbers with their ids. The pool's first `root` `places` hold a tuned prefix."""
        self._waiting, self._samples, self._root = deque(prompts), samples, root
        pairs = itertools.pairwise(ids[:-1] for _, ids in prompts)
        # How much each prompt that has not been begun has in common with the one before it.
        self._shared = np.array([0, *(common_prefix(*pair) if shares else 0 for pair in pairs)])[
            : len(prompts)
        ]
        self._states = Waypoints(slots) if has_states else None
        self._ready: deque[Request] = deque()
        self.slots: list[Request | None] = [None] * slots
        self._users = np.zeros(places, np.int32)
        # The prompt that is being prefilled, or else the last one: its places so far, and its ids.
        self._path, self._ids = np.arange(root), np.zeros(0, np.int32)

    def can_prefill(self, length: int) -> bool:
        has_room = not self._states or self._states.has_room()
        return bool(self._waiting) and has_room and len(self._free()) >= length

    def is_short(self, length: int) -> bool:
        """Whether a slot would stay empty unless a chunk of this `length` is prefilled."""
        return len(self._ready) < self.slots.count(None) and self.can_prefill(length)

    def prefill(self, chunk: Chunk, row: int) -> None:
        """Lists the tree's next tokens in that row of the chunk."""
        earlier, used = self._path, 0
        free, until = self._free()[: chunk.tokens.shape[1]], np.zeros_like(self._users)
        states = self._states

        def token_at(depth: int) -> int:
            """The index in the chunk of the path's token at this depth, counted from 1."""
            return int(np.searchsorted(free, self._path[depth - 1])) if depth else 0

        if states:
            states.begin(chunk.reads.links, row, len(self._path))
        while self._waiting and used < len(free) and not (states and states.is_full()):
            (number, ids), depth = self._waiting[0], len(self._path)
            if ids is not self._ids:
                depth, self._shared, self._ids = self._root + int(self._shared[0]), self._shared[1:], ids
            self._path = self._path[: states.branch(depth, used) if states else depth]
            new = ids[len(self._path) - self._root : -1][: len(free) - used]
            places = free[used : used + len(new)]
            chunk.put(row, used, new, places, len(self._path), self._root + len(ids))
            self._path, used = np.concatenate([self._path, places]), used + len(new)
            until[self._path] = used
            if len(self._path) == self._root + len(ids) - 1:
                self._waiting.popleft()
                depth, samples = len(self._path), self._samples
                state = states.hold(depth, token_at(depth), samples) if states else NO_STATE
                self._ready.extend(Request(number, sample, self._path, state) for sample in range(samples))
                self._users[self._path] += samples
        if states:
            goes_on = bool(self._waiting) and self._waiting[0][1] is self._ids
            states.end(len(self._path), token_at, self._shared, goes_on=goes_on)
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
        if self._states:
            self._states.release(request.state)
        return request

    def _free(self) -> np.ndarray:
        """The lowest first, which keeps the keys in use together."""
        is_free = self._users == 0
        is_free[self._path] = False
        return np.flatnonzero(is_free)
