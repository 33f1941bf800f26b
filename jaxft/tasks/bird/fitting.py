"""Fits a prompt into the tokens that its answer leaves, by showing less of the schema."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from jaxft.sql.engines.schema import Table
from jaxft.sql.mentions import words_of
from jaxft.tasks.base import Context
from jaxft.tasks.bird.prompt import Detail, Hints, Style, Turns
from jaxft.tasks.bird.question_files import Question
from jaxft.tasks.lengths import shortened

CountTokens = Callable[[Sequence[str]], list[int]]

_BARE = Detail(types=False)
# Schema, question and answer are counted apart, and tokens can split differently where they meet.
_MARGIN = 4
_BETWEEN_TURNS = " ." * 16  # As many tokens as a chat template may put around a system turn.
_LARGEST_SHARE_OF_HINTS = 0.25


def _words(text: str) -> frozenset[str]:
    return frozenset(words_of(text))


class _Pruner:
    """Keeps the tables and columns whose names a question uses, then their neighbours, then what fits.

    Each piece is counted once, alone, which costs no fewer tokens than it takes in the whole text.
    """

    def __init__(self, tables: Sequence[Table], style: Style, count_tokens: CountTokens) -> None:
        self.tables = tables
        self.style = style
        self.names = [table.name.casefold() for table in tables]
        self.table_words = [_words(table.name) for table in tables]
        self.column_words = [[_words(column.name) for column in table.columns] for table in tables]
        self.tables_with_word = Counter(
            word
            for name, columns in zip(self.table_words, self.column_words, strict=True)
            for word in name.union(*columns)
        )
        self.neighbours: list[set[int]] = [set() for _ in tables]
        joined = {name: table.key_columns for name, table in zip(self.names, tables, strict=True)}
        for index, table in enumerate(tables):
            for key in table.foreign_keys:
                if (target := key.table.casefold()) in joined:
                    joined[target].update(key.targets)
                    self.neighbours[index].add(self.names.index(target))
                    self.neighbours[self.names.index(target)].add(index)
        # A table never goes without its keys, nor without any column.
        self.cores = [
            {place for place, column in enumerate(table.columns) if column.name in joined[name]} or {0}
            for name, table in zip(self.names, tables, strict=True)
        ]
        cores = [style.table(self._part(index, core), _BARE) for index, core in enumerate(self.cores)]
        self.frame_cost, *self.core_costs = count_tokens([style.schema([], _BARE), *cores])
        self.column_costs = [
            count_tokens([style.column(table, column, _BARE) for column in table.columns]) for table in tables
        ]

    def _part(self, index: int, places: set[int]) -> Table:
        table = self.tables[index]
        return dataclasses.replace(table, columns=[table.columns[place] for place in sorted(places)])

    def _relevance(self, name: frozenset[str], asked: frozenset[str]) -> float:
        """Higher for a name that is used whole, and for words that few tables have."""
        shared = sorted(name & asked)
        if not shared:
            return 0.0
        return len(shared) / len(name) * sum(1 / self.tables_with_word[word] for word in shared)

    def _priorities(self, asked: frozenset[str]) -> list[tuple[int, int | None]]:
        """Tables as (table, None) and columns as (table, column), the most wanted first."""
        columns = [[self._relevance(name, asked) for name in names] for names in self.column_words]
        own = [
            2 * self._relevance(name, asked) + max(scores)
            for name, scores in zip(self.table_words, columns, strict=True)
        ]
        ranked: list[tuple[tuple[float, float], int, int | None]] = []
        for index, scores in enumerate(columns):
            # A table that links two wanted ones is needed for their join though no word names it.
            *_, second, first = sorted(
                [0.0, 0.0, *(own[other] for other in self.neighbours[index] - {index})]
            )
            table_score = own[index] + second / 2 + first / 10
            ranked.append(((table_score, table_score), index, None))
            for place, score in enumerate(scores):
                ranked.append(((score + own[index] / 10, table_score), index, place))
        ranked.sort(key=lambda entry: entry[0], reverse=True)
        return [(index, place) for _, index, place in ranked]

    def text(self, question: str, budget: int) -> str:
        budget -= self.frame_cost
        if budget < 0:
            return ""
        kept: dict[int, set[int]] = {}
        for index, place in self._priorities(_words(question)):
            places = kept.get(index, self.cores[index])
            cost = 0 if index in kept else self.core_costs[index]
            if place is not None and place not in places:
                places = places | {place}
                cost += self.column_costs[index][place]
            if cost <= budget:
                budget -= cost
                kept[index] = places
        names = {self.names[index] for index in kept}
        tables = []
        for index in sorted(kept):
            keys = [key for key in self.tables[index].foreign_keys if key.table.casefold() in names]
            tables.append(dataclasses.replace(self._part(index, kept[index]), foreign_keys=keys))
        return self.style.schema(tables, _BARE)


class PromptFitter:
    """Writes the prompts for one database, each with as much of its schema as fits.

    The schema has only a few levels of detail, so that shrunk prompts still share their start.
    """

    def __init__(self, tables: Sequence[Table], style: Style, detail: Detail, context: Context) -> None:
        self.tables = tables
        self.style = style
        self.context = context
        self.detail = detail
        self._schema = functools.cache(self._write_schema)

    def prompts(self, questions: Sequence[Question], hints: Sequence[Hints]) -> list[Turns]:
        context = self.context

        def count(texts: Iterable[str]) -> list[int]:
            return context.count_tokens(
                [shortened(text, context.max_length, context.tokenize) for text in texts]
            )

        sizes = count(self._without_schema(question, Hints()) for question in questions)
        answer_sizes = count(map(self._answer, questions))
        prompts = []
        for question, found, size, answer_size in zip(questions, hints, sizes, answer_sizes, strict=True):
            budget = context.room - size - max(context.answer_room, answer_size) - _MARGIN
            shown, cost = self._affordable(question, found, size, budget)
            if len(shown.matches) < len(found.matches):
                context.notes["prompts lost matched values to fit model.max_length"] += 1
            elif shown.names() != found.names():
                context.notes["prompts lost matched names to fit model.max_length"] += 1
            asked = [question.evidence, question.question, shown.names()]
            asked += [f"{each.table} {each.column}" for each in shown.matches]
            schema, loss = self._fit_schema(" ".join(asked), budget - cost)
            if loss:
                context.notes[f"schemas shrunk to fit model.max_length: {loss}"] += 1
            prompts.append(self.style.turns(schema, question.question, question.evidence, shown))
        return prompts

    def _write_schema(self, detail: Detail) -> tuple[str, int]:
        """The whole schema's text, and its number of tokens."""
        text = self.style.schema(self.tables, detail)
        return text, self.context.count_tokens([text])[0]

    def _fit_schema(self, question: str, budget: int) -> tuple[str, str]:
        """The fullest text of at most `budget` tokens, and what it lacks, if anything."""
        for detail, loss in (
            (self.detail, ""),
            (Detail(values=self.detail.values), "no descriptions"),
            (Detail(values=min(self.detail.values, 1)), "one example value a column"),
            (Detail(), "no example values"),
            (_BARE, "no example values or types"),
        ):
            text, tokens = self._schema(detail)
            if tokens <= budget:
                return text, loss
        return self._pruner.text(question, budget), "only the columns nearest to the question"

    @functools.cached_property
    def _pruner(self) -> _Pruner:
        return _Pruner(self.tables, self.style, self.context.count_tokens)

    def _answer(self, question: Question) -> str:
        """About as long as the answer will be in any template's form."""
        if question.reasoning and self.context.trains_reasoning:
            return f"<think>\n{question.reasoning}\n</think>\n\n{question.sql}"
        return question.sql

    def _without_schema(self, question: Question, hints: Hints) -> str:
        turns = self.style.turns("", question.question, question.evidence, hints)
        return _BETWEEN_TURNS.join(turn["content"] for turn in turns)

    def _affordable(self, question: Question, hints: Hints, size: int, budget: int) -> tuple[Hints, int]:
        """The best hints that do not crowd out the schema, and the tokens that they add to `size`."""
        fewer = [Hints(hints.matches[:count]) for count in range(len(hints.matches), 0, -1)]
        for shown in [hints, *fewer] if hints.names() else fewer:
            cost = self.context.count_tokens([self._without_schema(question, shown)])[0] - size
            if cost <= _LARGEST_SHARE_OF_HINTS * budget or self._schema(self.detail)[1] <= budget - cost:
                return shown, cost
        return Hints(), 0
