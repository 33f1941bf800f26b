"""Finds the cell values that a question mentions, in a cached index whose size is bounded."""

import contextlib
import dataclasses
import functools
import re
import sqlite3
import threading
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxft.sql.engines import open_engine
from jaxft.sql.engines.addresses import Address
from jaxft.sql.engines.base import Engine, retrying
from jaxft.sql.engines.schema import Table
from jaxft.system import storage
from jaxft.system.cached_folder import cached_folder

INDEXED_ROWS = 500_000
VALUES_PER_COLUMN = 50_000
VALUES_PER_DATABASE = 1_000_000
LONGEST_VALUE = 80
_LONGEST_PHRASE = 12
_COMPLETIONS = 20
_CACHE_VERSION = 1
_FILE = "index.sqlite"
_VERSIONS_KEPT = 16  # Other threads may be about to open the last few.
_versions: defaultdict[Address, deque[Path]] = defaultdict(deque)
# From Python 3.12 on, threads that share a connection can get each other's rows.
_in_memory_lock = threading.Lock()

# As values these are codes (Indiana, Oregon, a grade), which a question means only if it spells them so.
COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a all an and any are as at be by do for from had has have he how i id if in is it list many me "
        "more most name no none not of on one or other s she so than that the their there this to total "
        "was were what when where which who with",
    )
)


@dataclasses.dataclass(frozen=True)
class Match:
    table: str
    column: str
    value: str


def _words(text: str) -> list[str]:
    """Splits text into words without case, accents or punctuation. In unspaced scripts, into characters."""
    if not text.isascii():
        letters = (each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
        text = re.sub(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", "".join(letters))
    return re.findall(r"[^\W_]+", text.casefold())


def _key(words: Sequence[str]) -> str:
    return " ".join(word.removesuffix("s") if len(word) > 3 else word for word in words)


def _build(index: sqlite3.Connection, engine: Engine, columns: Sequence[tuple[str, str]]) -> None:
    most = min(VALUES_PER_COLUMN, VALUES_PER_DATABASE // max(len(columns), 1))
    texts = (
        each for each in engine.texts(columns, INDEXED_ROWS, LONGEST_VALUE, most) if each[1].isprintable()
    )
    entries = ((key, place, value) for place, value in texts if (key := _key(_words(value))))
    index.execute("PRAGMA journal_mode = MEMORY")
    with index:
        index.execute("DROP TABLE IF EXISTS cell")  # An earlier try may have begun it.
        index.execute("CREATE TABLE cell (key, place, value, PRIMARY KEY (key, place, value)) WITHOUT ROWID")
        index.executemany("INSERT OR IGNORE INTO cell VALUES (?, ?, ?)", entries)


@functools.lru_cache(4)
def _in_memory(database: Address, columns: tuple[tuple[str, str], ...]) -> sqlite3.Connection:
    """A server's index, which lasts as long as the process, since nothing says when its values change."""
    _build(index := sqlite3.connect(":memory:", check_same_thread=False), open_engine(database), columns)
    return index


def _candidates(index: sqlite3.Connection, phrase: Sequence[str]) -> Iterator[tuple[int, str, float]]:
    """Values that are the phrase or that it is the greater part of, each with the share that it covers."""
    key = _key(phrase)
    # A number or a date that starts like another is not that other.
    can_go_on = len(phrase) > 1 and not "".join(phrase).isdigit()
    # The space sorts just before "!", so the range holds the key and the longer ones that start with it.
    query = "SELECT key, place, value FROM cell WHERE key >= ? AND key < ? LIMIT ?"
    for found, place, value in index.execute(query, (key, key + "!", _COMPLETIONS)):
        if found == key or (can_go_on and 2 * len(key) > len(found)):
            yield place, value, len(key) / len(found)


def _search(index: sqlite3.Connection, text: str) -> list[tuple[int, str]]:
    """The (column, value) pairs that `text` mentions: longest first, then those spelled as it spells them."""
    words = _words(text)
    ranks: dict[tuple[int, str], tuple[float, bool]] = {}
    for start in range(len(words)):
        for stop in range(start + 1, min(start + _LONGEST_PHRASE, len(words)) + 1):
            phrase = words[start:stop]
            letters = "".join(phrase)
            if letters.isdigit() and len(letters) < 3:
                continue
            is_vague = COMMON_WORDS.issuperset(phrase) or (len(letters) < 3 and letters.isascii())
            for place, value, covered in _candidates(index, phrase):
                is_verbatim = bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text))
                if is_verbatim or not is_vague:
                    rank = len(letters) * covered, is_verbatim
                    ranks[place, value] = max(rank, ranks.get((place, value), rank))
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def _meant(matches: Sequence[Match], text: str) -> list[Match]:
    """Where the text says `column = 'value'`, the other columns with that value would only mislead."""

    def is_stated(match: Match) -> bool:
        column = re.escape(match.column)
        value = re.escape(match.value)
        return bool(re.search(rf"""(?<!\w){column}[`"\]]?\s*=\s*['"]?{value}(?!\w)""", text, re.I))

    stated = [match for match in matches if is_stated(match)]
    placed = {match.value.casefold() for match in stated}
    return [match for match in matches if match in stated or match.value.casefold() not in placed]


def _discard_older(database: Address, folder: Path) -> None:
    """Each write to a database needs a new index, so a server that runs for long would fill the disk."""
    versions = _versions[database]
    if folder not in versions.copy():
        versions.append(folder)
        if len(versions) > _VERSIONS_KEPT:
            storage.discard(versions.popleft())


def match_values(
    database: Address, tables: Sequence[Table], texts: Sequence[str], most: int, *, narrows: bool = True
) -> list[list[Match]]:
    """For each text, at most `most` of the database's text values that it mentions."""
    engine = open_engine(database)
    columns = [(table.name, each.name) for table in tables for each in table.columns]

    def search(index: sqlite3.Connection) -> list[list[Match]]:
        found = ([Match(*columns[place], value) for place, value in _search(index, text)] for text in texts)
        return [matches[:most] for matches in (map(_meant, found, texts) if narrows else found)]

    def build(folder: Path) -> None:
        with contextlib.closing(sqlite3.connect(folder / _FILE)) as index:
            retrying(database, lambda: _build(index, engine, columns))

    if (stamp := engine.stamp()) is None:
        with _in_memory_lock:
            return search(_in_memory(database, tuple(columns)))
    bounds = [INDEXED_ROWS, VALUES_PER_COLUMN, VALUES_PER_DATABASE, LONGEST_VALUE]
    folder = cached_folder("bird/values", [_CACHE_VERSION, stamp, columns, bounds], build)
    _discard_older(database, folder)
    file = folder.resolve() / _FILE
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro&immutable=1", uri=True)) as index:
        return search(index)
