"""Finds the tables and columns whose names a question mentions."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxft.sql.constraint.joins import Joins
from jaxft.sql.engines.dialect import Dialect
from jaxft.sql.engines.schema import Table, name_parts
from jaxft.sql.values import COMMON_WORDS, Match

_LONGEST_NAME = 8
_MOST_CHARACTERS = 5000  # Of a question, and of its evidence. The work grows with their product.
_MOST_CANDIDATES = 2
_WEIGHT_OF_ONE_WORD = 0.6
_TIE_BREAK = 0.01
_GAP = "\0"
_PARAPHRASE = re.compile(r"(?:^|(?<=;))([^;=]+?) refers? to")
_STRING = re.compile(r"(?<!\w)'[^']*'(?!\w)")


class Place(NamedTuple):
    table: str
    column: str = ""
    """Empty for the table itself."""


class Mentions(NamedTuple):
    columns: Sequence[str] = ()
    """Each as `table.column`."""
    tables: str = ""
    """A FROM clause that has them all, without that word."""


class _Mention(NamedTuple):
    position: int
    meanings: Sequence[Place]
    is_sure: bool = True
    """An unsure one is only part of a name, and brings no table into the query."""
    word: str = ""
    """If it is a single word, which may also stand for a longer name that has it."""


def words_of(text: str) -> list[str]:
    """Splits snake_case and camelCase, and makes plurals singular."""
    words = re.findall(rf"[^\W_]+|{_GAP}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return [re.sub(r"ie$", "y", word.removesuffix("s")) for word in words if word != "s"]


_NO_PART_OF_A_NAME = frozenset(words_of(" ".join([*COMMON_WORDS, "count", "sum", "avg", "min", "max"])))
_NO_WHOLE_NAME = _NO_PART_OF_A_NAME - {"id", "name", "total"}


def _key(words: Iterable[str]) -> str:
    """The same for `Sales Orders` and `salesorder`, and for `hero` and `heroes`."""
    return "".join(words).replace("s", "").removesuffix("e")


def _naming_words(question: str, evidence: str, matches: Sequence[Match]) -> list[str]:
    """Without the words of values, and of phrases that the evidence says stand for something else."""
    phrases = [each.strip() for each in _PARAPHRASE.findall(evidence)]
    for phrase in filter(None, phrases):
        question = re.sub(rf"(?<!\w){re.escape(phrase)}(?!\w)", _GAP, question, flags=re.I)
    text = _STRING.sub(_GAP, question + _GAP + _PARAPHRASE.sub(_GAP, evidence))
    for value in (match.value for match in matches if " " in match.value):
        text = re.sub(re.escape(value), _GAP, text, flags=re.I)
    return words_of(text)


class MentionFinder:
    def __init__(self, tables: Sequence[Table], dialect: Dialect) -> None:
        self._quote = dialect.quote
        self._joins = Joins(tables, dialect.quote)
        self._words: dict[Place, list[str]] = {}
        self._named: defaultdict[str, list[Place]] = defaultdict(list)
        self._with_word: defaultdict[str, list[Place]] = defaultdict(list)
        for table in tables:
            for place in [Place(table.name), *(Place(table.name, each.name) for each in table.columns)]:
                words = words_of(name_parts(dialect.quote(place.column or place.table))[-1])
                self._words[place] = words
                self._named[_key(words)].append(place)
                for word in dict.fromkeys(words):
                    self._with_word[word].append(place)

    def find(self, question: str, evidence: str, matches: Sequence[Match], most: int) -> Mentions:
        """At most `most` columns, and as many tables besides those that only link them."""
        words = _naming_words(question[:_MOST_CHARACTERS], evidence[:_MOST_CHARACTERS], matches)
        mentions = sorted(self._mentions(words))
        by_value: defaultdict[str, list[Place]] = defaultdict(list)
        for match in matches:
            by_value[match.value.casefold()].append(Place(match.table, match.column))
        values = [_Mention(len(words), places) for places in by_value.values()]
        tables = list(itertools.islice(self._tables([*mentions, *values]), most))
        places: dict[Place, None] = {}
        for mention in mentions:
            meant = [place for place in mention.meanings if place.column and place.table in tables]
            places |= dict.fromkeys(meant[:_MOST_CANDIDATES])
        columns = [f"{self._quote(place.table)}.{self._quote(place.column)}" for place in places]
        return Mentions(columns[:most], self._joins.connecting(tables, columns))

    def _mentions(self, words: Sequence[str]) -> Iterator[_Mention]:
        """Whole names, the longest first. Then names whose words are apart, or only half there."""
        used: set[int] = set()
        for size in range(_LONGEST_NAME, 0, -1):
            for start in range(len(words) - size + 1):
                span = range(start, start + size)
                phrase = words[start : start + size]
                key = _key(phrase)
                named = self._named.get(key)
                if key and named and used.isdisjoint(span) and not _NO_WHOLE_NAME.issuperset(phrase):
                    used.update(span)
                    is_short = len(self._words[named[0]]) == 1
                    yield _Mention(start, named, word=self._words[named[0]][0] if is_short else "")
        asked = set(words)
        for word in asked - _NO_PART_OF_A_NAME - {words[each] for each in used}:
            shares = {
                place: sum(each in asked for each in self._words[place]) / len(self._words[place])
                for place in self._with_word.get(word, ())
            }
            best = max(shares.values(), default=0)
            likeliest = [place for place, share in shares.items() if share == best]
            if best == 1 or (best >= 0.5 and len(likeliest) <= _MOST_CANDIDATES):
                yield _Mention(words.index(word), likeliest, is_sure=best == 1)

    def _tables(self, mentions: Sequence[_Mention]) -> Iterator[str]:
        """Few tables that account for all the mentions, the best attested first."""
        chosen: list[str] = []
        left = list({tuple(each.meanings): each for each in mentions if each.is_sure}.values())
        while left:
            votes: defaultdict[str, float] = defaultdict(float)
            for mention in left:
                holders = dict.fromkeys(place.table for place in mention.meanings)
                share = (_WEIGHT_OF_ONE_WORD if mention.word else 1) / len(holders)
                for table in holders:
                    votes[table] += share + _TIE_BREAK * (Place(table) in mention.meanings)
            best = max(
                votes, key=lambda table: votes[table] - _TIE_BREAK * self._joins.distance(table, chosen)
            )
            yield best
            chosen.append(best)
            left = [
                mention
                for mention in left
                if all(
                    place.table != best
                    for place in (*mention.meanings, *self._with_word.get(mention.word, ()))
                )
            ]
