"""The ways to join tables along the foreign keys."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from jaxft.sql.engines.schema import Table, name_key, name_parts

_LONGEST_PATH = 3


class Joined(NamedTuple):
    table: str
    """Its name in lower case."""
    alias: str
    """As the query writes it."""


class Joins:
    def __init__(self, tables: Sequence[Table], quote: Callable[[str], str]) -> None:
        self._tables = {name_key(quote(table.name)): table for table in tables}
        self._quote = quote
        self._links: dict[tuple[str, str], list[list[tuple[str, str]]]] = {}
        self._neighbours: dict[str, list[str]] = {name: [] for name in self._tables}
        for name, table in self._tables.items():
            for key in table.foreign_keys:
                target = self._tables.get(other := name_key(quote(key.table)))
                known = {column.name.lower() for column in target.columns} if target else set()
                ends = key.targets or (target.primary_key if target else [])
                if len(ends) == len(key.columns) and {end.lower() for end in ends} <= known:
                    pairs = list(zip(key.columns, ends, strict=True))
                    self._links.setdefault((name, other), []).append(pairs)
                    self._links.setdefault((other, name), []).append([pair[::-1] for pair in pairs])
        for name, other in self._links:
            self._neighbours[name].append(other)

    def distance(self, table: str, others: Sequence[str]) -> int:
        """How many joins lead from a table to the nearest of the others, which are named as in the schema."""
        path = self._path(self._key(table), [self._key(other) for other in others])
        return len(path) - 1 if path else _LONGEST_PATH + 1

    def connecting(self, tables: Sequence[str], preferred: Collection[str]) -> str:
        """A FROM clause with these tables. Of several keys, it takes one that has a `preferred` column."""
        joined: list[str] = []
        clause = ""
        for key in map(self._key, tables):
            path = self._path(key, joined)
            if not path:
                clause += f", {self._as_itself(key).alias}"
            for old, new in itertools.pairwise(reversed(path)):
                texts = self._direct(self._as_itself(old), self._as_itself(new))
                clause += " JOIN " + max(texts, key=lambda text: any(each in text for each in preferred))
            joined += path or [key]
        return clause.removeprefix(", ")

    def _key(self, table: str) -> str:
        return name_key(self._quote(table))

    def _as_itself(self, key: str) -> Joined:
        return Joined(key, self._quote(self._tables[key].name))

    def _path(self, start: str, ends: Collection[str]) -> list[str]:
        """The tables on a shortest way from `start` to one of `ends`, or none if it is too far."""
        paths = {start: [start]}
        for _ in range(_LONGEST_PATH):
            for last, path in list(paths.items()):
                for neighbour in self._neighbours[last]:
                    paths.setdefault(neighbour, [*path, neighbour])
        return next((path for last, path in paths.items() if last in ends), [])

    def shortest(self, joined: Sequence[Joined], targets: Sequence[Joined], spare_alias: str) -> list[str]:
        """The texts to follow JOIN that reach any of `targets`: directly, or else through one other table.

        That table is called `spare_alias`, or by its own name if that is empty.
        """
        pairs = list(itertools.product(joined, targets))
        taken = {each.table for each in (*joined, *targets)}
        others = [self._as_itself(name) for name in self._tables if name not in taken]
        bridges = [Joined(each.table, spare_alias or each.alias) for each in others]
        return [text for old, new in pairs for text in self._direct(old, new)] or [
            f"{first} INNER JOIN {second}"
            for (old, new), bridge in itertools.product(pairs, bridges)
            for first, second in itertools.product(self._direct(old, bridge), self._direct(bridge, new))
        ]

    def _direct(self, old: Joined, new: Joined) -> Iterator[str]:
        quote = self._quote
        for pairs in self._links.get((old.table, new.table), ()):
            table = quote(self._tables[new.table].name)
            is_own_name = name_key(new.alias) in (new.table, name_parts(table)[-1].lower())
            named = table if is_own_name else f"{table} AS {new.alias}"
            sides = [(f"{old.alias}.{quote(left)}", f"{new.alias}.{quote(right)}") for left, right in pairs]
            for step in (1, -1):
                yield f"{named} ON " + " AND ".join(" = ".join(pair[::step]) for pair in sides)
