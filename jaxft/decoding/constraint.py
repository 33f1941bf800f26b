"""Holds one answer to a task's `Rules`, token by token. llguidance turns their grammar into masks."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxft.data.chat import ChatFormat
from jaxft.data.pairs import PairFormat
from jaxft.errors import UserError
from jaxft.sql.repairs import Repair
from jaxft.tasks.base import Rules

_MOST_REPAIRS = 16


class Vocabulary:
    """A model's tokens as llguidance sees them. A mask has a bit for each, in words of 32."""

    def __init__(self, tokenizer: Any, size: int, stop_tokens: Sequence[int]) -> None:
        import llguidance.hf  # Here, so that decoding works on machines that lack it.

        self.stops, self._size = list(stop_tokens), max(size, len(tokenizer))
        self.words = -(-size // 32)
        try:
            self.tokenizer = llguidance.hf.from_tokenizer(tokenizer, self._size, self.stops)
        except ValueError as error:
            raise UserError(f"Decoding cannot be constrained with this model's tokenizer: {error}") from error
        self._library, self._compiled = llguidance.LLMatcher, functools.cache(self._compile)

    def _compile(self, grammar: str) -> Any:
        matcher = self._library(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"The grammar does not compile: {matcher.get_error()}")
        return matcher

    def matcher(self, grammar: str) -> Any:
        return self._compiled(grammar).deep_copy()

    def beginning_with(self, pieces: Sequence[Sequence[str]]) -> Any:
        """A matcher of any text that begins with one of each piece, and does not extend its last word."""
        pattern = "".join(f"(?:{'|'.join(map(_escaped, dict.fromkeys(piece)))})" for piece in pieces)
        is_open = any(text.endswith("(") for text in pieces[-1])
        rest = "(?s:.*)" if is_open else "(?:[^A-Za-z0-9_.(](?s:.*))?"
        return self._library(self.tokenizer, self._library.grammar_from_regex(pattern + rest), log_level=0)

    def mask(self, matcher: Any) -> np.ndarray:
        return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self.words]


class Constraint:
    """Starts free. Once the rules' part opens it masks tokens, and takes some back when a name is wrong."""

    def __init__(self, vocabulary: Vocabulary, rules: Rules, read: Callable[[Sequence[int]], str]) -> None:
        """`read` gives the text of an answer's tokens."""
        self.tokens: list[int] = []
        self.is_done = False
        self._vocabulary, self._rules, self._read, self._repairs = vocabulary, rules, read, 0
        self._syntax: Any = None
        self._guide: Any = None  # Leads through the last repair.
        self._first, self._lead = 0, ""  # The token in which the part opens, and its text before that.
        self._banned: dict[tuple[int, ...], list[int]] = {}

    def allowed(self) -> np.ndarray:
        """The mask for the next token."""
        vocabulary = self._vocabulary
        mask = np.full(vocabulary.words, 2**32 - 1, np.uint32)
        for matcher in (self._syntax, self._guide):
            if matcher:
                mask &= vocabulary.mask(matcher)
        for token in self._banned.get(tuple(self.tokens), ()):
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        if not mask.any():  # No way on is left, so the answer ends unfinished.
            self._repairs, stop = _MOST_REPAIRS, vocabulary.stops[0]
            mask[stop // 32] = 1 << stop % 32
        return mask

    def advance(self, token: int) -> None:
        """Adds an allowed token to `tokens`, or takes some back. The answer may then be done."""
        stops, has_hope = token in self._vocabulary.stops, self._repairs < _MOST_REPAIRS
        if stops and (not has_hope or self._rules.accepts(self._read(self.tokens))):
            self.is_done = True
        elif stops and self._syntax:
            self._repair(self._rules.finish(self._part()) or Repair(offset=len(self._part())))
        elif stops:
            self._repairs += 1
            self._first = len(self.tokens)
            self._guide = self._vocabulary.beginning_with([[self._rules.demand(self._read(self.tokens))]])
        else:
            self.tokens.append(token)
            for matcher in (self._syntax, self._guide):
                if matcher:
                    matcher.consume_token(token)
            if not self._syntax:
                self._try_opening()
            elif has_hope and (repair := self._rules.check(self._part())):
                self._repair(repair)

    def _text(self, first: int, end: int | None = None) -> str:
        return self._vocabulary.tokenizer.decode_str(self.tokens[first:end])

    def _part(self) -> str:
        return self._text(self._first)[len(self._lead) :]

    def _try_opening(self) -> None:
        if not (opening := self._rules.opening(self._read(self.tokens))):
            return
        self._first = next(n for n in reversed(range(len(self.tokens))) if n == 0 or opening in self._text(n))
        self._lead, self._guide = self._text(self._first).rpartition(opening)[0], None
        self._restart_syntax()

    def _restart_syntax(self) -> None:
        self._syntax = self._vocabulary.matcher(self._rules.grammar)
        written = self._vocabulary.tokenizer.greedy_tokenize(self._part())
        self._syntax.consume_tokens(written)

    def _repair(self, repair: Repair) -> None:
        self._repairs += 1
        own, self._guide = self.tokens[self._first :], None
        if repair.pieces:
            self._guide = self._vocabulary.beginning_with([[self._lead], *repair.pieces])
            kept = self._guide.try_consume_tokens(own)
        else:
            end = len(self._lead) + repair.offset
            sizes = (len(self._text(self._first, self._first + n + 1)) for n in range(len(own)))
            kept = max(sum(size <= end for size in sizes), 1)
            banned = own[kept : kept + 1] or self._vocabulary.stops
            self._banned.setdefault(tuple(self.tokens[: self._first + kept]), []).extend(banned)
        del self.tokens[self._first + kept :]
        self._restart_syntax()


class Constraints:
    """Starts the constraints for one model's answers. Its vocabulary is read only once one is needed."""

    def __init__(self, chat: ChatFormat | PairFormat, size: int, stop_tokens: Sequence[int]) -> None:
        self._chat = chat
        self._vocabulary = functools.cache(lambda: Vocabulary(chat.tokenizer, size, stop_tokens))

    def start(self, rules: Rules | None, prompt: Sequence[int]) -> Callable[[], Constraint] | None:
        read = functools.partial(self._chat.answer_text, prompt=prompt)
        return (lambda: Constraint(self._vocabulary(), rules, read)) if rules else None


def _escaped(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)
