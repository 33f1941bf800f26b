"""Which states a lane keeps, for a model whose layers carry one.

Keys and values let a prompt go on from any token of an earlier one. A state does not, so one is kept at the
end of each prompt, and at the *waypoints* of the path that is being prefilled: where later prompts leave it.
"""

from collections.abc import Callable

import numpy as np

from jaxft.models.earlier import Links

_MOST_WAYPOINTS = 7  # The last is for where a chunk ends within a prompt.
_NEAREST = 16  # Fewer tokens than this are computed again, rather than given a waypoint.
_PROMPTS_AHEAD = 8  # Of the slots
NO_STATE = -1


def state_places(slots: int) -> int:
    return slots + _PROMPTS_AHEAD + _MOST_WAYPOINTS


def empty_links(rows: int, length: int) -> Links:
    return Links.empty(rows, length, _MOST_WAYPOINTS, _MOST_WAYPOINTS + min(max(length // 64, 8), 16))


class Waypoints:
    """A *depth* counts the tokens from a prompt's start. A state keeps its place until nothing needs it."""

    def __init__(self, slots: int) -> None:
        self._users = np.zeros(state_places(slots), np.int32)
        self._saved: dict[int, int] = {}  # Places by depth, the deepest last
        self._is_mark = False  # Whether the deepest only marks where the last chunk ended

    def has_room(self) -> bool:
        """Whether another prompt may end."""
        return int(np.count_nonzero(self._users)) < len(self._users) - _MOST_WAYPOINTS

    def begin(self, links: Links, row: int, depth: int) -> None:
        """Starts on a chunk, with a path of this `depth`."""
        self._links, self._sources = Links._make(array[row] for array in links), list(self._saved.values())
        self._links.sources[: len(self._sources)] = self._sources
        self._ends, self._old = 0, depth  # So much of the path was computed before this chunk.

    def is_full(self) -> bool:
        return self._ends + _MOST_WAYPOINTS >= len(self._links.ends) or not self.has_room()

    def branch(self, depth: int, at: int) -> int:
        """The depth, at most this, from which the chunk's token `at` goes on."""
        if depth > self._old:
            return depth
        self._is_mark &= max(self._saved, default=0) <= depth
        self._saved = {each: place for each, place in self._saved.items() if each <= depth}
        self._old = max(self._saved, default=0)
        self._links.follows[at] = self._sources.index(self._saved[self._old]) if self._old else NO_STATE
        return self._old

    def hold(self, depth: int, token: int, users: int) -> int:
        """The place of the state at the path's end. That is the chunk's `token`, unless it came earlier."""
        place = self._save(token) if depth > self._old else self._saved.get(depth, NO_STATE)
        self._users[place] += users * (place != NO_STATE)
        return place

    def release(self, place: int) -> None:
        self._users[place] -= place != NO_STATE

    def end(self, depth: int, token_at: Callable[[int], int], shared: np.ndarray, *, goes_on: bool) -> None:
        """Ends the chunk. `shared` is how much each later prompt has in common with the one before it."""
        if self._is_mark and depth > self._old:
            self._saved.popitem()
            self._is_mark = False
        for each in np.unique(np.minimum.accumulate(shared)).tolist():
            is_apart = each >= max(self._saved, default=0) + _NEAREST
            if self._old < each <= depth and is_apart and len(self._saved) < _MOST_WAYPOINTS - 1:
                self._saved[each] = self._save(token_at(each))
        if goes_on and depth > max(self._saved, default=0):
            self._saved[depth], self._is_mark = self._save(token_at(depth)), True

    def _save(self, token: int) -> int:
        is_free = self._users == 0
        is_free[list(self._saved.values())] = False
        place = int(np.flatnonzero(is_free)[0])
        self._links.ends[self._ends], self._links.targets[self._ends] = token, place
        self._ends += 1
        return place
