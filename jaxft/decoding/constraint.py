"""Constrained decoding: holds an answer that breaks a task's `Rules` to them, one token at a time.

llguidance turns the rules' grammar into masks. A mask has a bit for each token, in words of 32 bits.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxft.data.chat import ChatFormat
from jaxft.data.seq2seq import Seq2SeqFormat
from jaxft.errors import UserError
from jaxft.tasks.base import Repair, Rules

_MOST_REPAIRS = 16
ALL_ALLOWED = 2**32 - 1


class Vocabulary:
    """A model's tokens as llguidance sees them."""

    def __init__(self, tokenizer: Any, size: int, stop_tokens: Sequence[int]) -> None:
        import llguidance.hf  # Here, so that decoding works on machines that lack it.

        self.stops = list(stop_tokens)
        self.words = -(-size // 32)
        try:
            self.tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), self.stops)
        except ValueError as error:
            raise UserError(f"Decoding cannot be constrained with this model's tokenizer: {error}") from error
        self._library = llguidance.LLMatcher
        self._compiled = functools.cache(self._compile)

    def _compile(self, grammar: str) -> Any:
        matcher = self._library(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"The grammar does not compile: {matcher.get_error()}")
        return matcher

    def matcher(self, grammar: str) -> Any:
        return self._compiled(grammar).deep_copy()

    def beginning_with(self, pieces: Sequence[Sequence[str]]) -> Any:
        """A matcher of the texts that begin with one text from each piece, and end that last word there."""
        pattern = "".join(f"(?:{'|'.join(map(_escaped, dict.fromkeys(piece)))})" for piece in pieces)
        is_open = any(text.endswith("(") for text in pieces[-1])
        rest = "(?s:.*)" if is_open else r"(?:[^A-Za-z0-9_$.(\x{80}-\x{10FFFF}](?s:.*))?"
        return self._library(self.tokenizer, self._library.grammar_from_regex(pattern + rest), log_level=0)

    def mask(self, matcher: Any) -> np.ndarray:
        return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self.words]


class Constraint:
    """Lets the model write a whole draft, and leaves it as it is if the rules accept it.

    Masks and checks of an unfinished text can be mistaken, so they apply only once a draft has failed. It
    is then tidied. If it still fails, it is cut where they first object, and goes on under them: from where
    the rules' part opens, tokens are masked, and some are taken back when a name is wrong.
    """

    def __init__(self, vocabulary: Vocabulary, rules: Rules, read: Callable[[Sequence[int]], str]) -> None:
        """`read` gives the text of an answer's tokens."""
        self.tokens: list[int] = []
        self.is_done = False
        self.steps = 0
        """The tokens written so far, also those taken back. The cut end of a failed draft does not count."""
        self.draft: list[int] | None = None
        """The answer that the model gave without the rules, once it has ended."""
        self._vocabulary = vocabulary
        self._rules = rules
        self._read = read
        self._repairs = 0
        self._syntax: Any = None  # The grammar's matcher, once the part has opened
        self._guide: Any = None  # The matcher of the last repair's pieces
        self._first = 0  # The index of the token in which the part opens
        self._lead = ""  # That token's text before the part
        self._banned: dict[tuple[int, ...], list[int]] = {}  # By the tokens before them

    def allowed(self) -> np.ndarray:
        """The mask for the next token."""
        vocabulary = self._vocabulary
        mask = np.full(vocabulary.words, ALL_ALLOWED, np.uint32)
        for matcher in self._matchers():
            mask &= vocabulary.mask(matcher)
        for token in self._banned.get(tuple(self.tokens), ()):
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        if not mask.any():  # No way on is left, so the answer ends unfinished.
            self._repairs = _MOST_REPAIRS
            stop = vocabulary.stops[0]
            mask[stop // 32] = 1 << stop % 32
        return mask

    def allows(self, token: int) -> bool:
        """Whether the mask has the token. Most tokens can be found in it without computing it."""
        is_banned = token in self._banned.get(tuple(self.tokens), ())
        if not is_banned and all(_takes(matcher, token) for matcher in self._matchers()):
            return True
        return bool(self.allowed()[token // 32] >> token % 32 & 1)

    def forced(self) -> int | None:
        """The next token, if a matcher leaves only one. The model then need not be asked."""
        tokens = [token for matcher in self._matchers() for token in matcher.compute_ff_tokens()]
        return tokens[0] if tokens and self.allows(tokens[0]) else None

    def advance(self, token: int) -> None:
        """Adds an allowed token to `tokens`, or changes their end. The answer may then be done."""
        self.steps += 1
        if self.draft is not None:
            self._advance_held(token)
        elif token in self._vocabulary.stops:
            self.end_draft([token])
        else:
            self.tokens.append(token)

    def end_draft(self, stop: Sequence[int] = ()) -> None:
        """Accepts, tidies or cuts the draft. It has no `stop` if it ran out of room."""
        if self.draft is not None:
            return
        self.draft = list(self.tokens)
        self.is_done = self._rules.accepts(self._read(self.tokens))
        if self.is_done:
            return
        starts = (self._opening(end) for end in range(1, len(self.tokens) + 1))
        first, lead = next(filter(None, starts), (len(self.tokens), ""))
        if tidied := self._tidied(first, lead):
            self.tokens[first:] = tidied
            self.is_done = self._rules.accepts(self._read(self.tokens))
        if self.is_done:
            return
        part = [*self.tokens[first:], *stop]
        del self.tokens[first:]
        self.steps = first
        for token in part:
            if self._repairs or not self.allows(token):
                break
            self.advance(token)

    def _tidied(self, first: int, lead: str) -> list[int]:
        """The tokens from `first` on, tidied. Empty if that changes nothing, or more than it should.

        A tokenizer may normalise a string in the part, or read it as a control token.
        """
        written = self._text(first)
        tidied = lead + self._rules.tidy(written[len(lead) :])
        if tidied == written:
            return []
        tokenizer = self._vocabulary.tokenizer
        tokens: list[int] = tokenizer.tokenize_str(tidied)
        gains_control = any(map(tokenizer.is_special_token, {*tokens} - {*self.tokens[first:]}))
        is_exact = tokenizer.decode_bytes(tokens) == tidied.encode() and not gains_control
        return tokens if is_exact else []

    def _matchers(self) -> list[Any]:
        return [matcher for matcher in (self._syntax, self._guide) if matcher]

    def _advance_held(self, token: int) -> None:
        stops = token in self._vocabulary.stops
        may_repair = self._repairs < _MOST_REPAIRS
        if stops and (not may_repair or self._rules.accepts(self._read(self.tokens))):
            self.is_done = True
        elif stops and self._syntax:
            self._repair(self._rules.finish(self._part()) or Repair(offset=len(self._part())))
        elif stops:
            self._repairs += 1
            self._first = len(self.tokens)
            self._guide = self._vocabulary.beginning_with([[self._rules.demand(self._read(self.tokens))]])
        else:
            self.tokens.append(token)
            for matcher in self._matchers():
                matcher.consume_token(token)
            if not self._syntax:
                self._try_opening()
            elif may_repair and (repair := self._rules.check(self._part())):
                self._repair(repair)

    def _text(self, first: int, end: int | None = None) -> str:
        """The text of those tokens, without a character whose last bytes are still to come."""
        return self._vocabulary.tokenizer.decode_bytes(self.tokens[first:end]).decode(errors="ignore")

    def _part(self) -> str:
        return self._text(self._first)[len(self._lead) :]

    def _opening(self, end: int) -> tuple[int, str] | None:
        """If the first `end` tokens have just opened the part: the token where, and its text before that."""
        if not (opening := self._rules.opening(self._read(self.tokens[:end]))):
            return None
        first = next(n for n in reversed(range(end)) if n == 0 or opening in self._text(n, end))
        return first, self._text(first, end).rpartition(opening)[0]

    def _try_opening(self) -> None:
        if start := self._opening(len(self.tokens)):
            self._first, self._lead = start
            self._guide = None
            self._restart_syntax()

    def _restart_syntax(self) -> None:
        self._syntax = self._vocabulary.matcher(self._rules.grammar)
        opening = self._text(self._first, self._first + 1)[len(self._lead) :]
        written = self._vocabulary.tokenizer.greedy_tokenize(opening) + self.tokens[self._first + 1 :]
        self._syntax.consume_tokens(written)

    def _repair(self, repair: Repair) -> None:
        self._repairs += 1
        own = self.tokens[self._first :]
        self._guide = None
        if repair.pieces:
            self._guide = self._vocabulary.beginning_with([[self._lead], *repair.pieces])
            kept = self._guide.try_consume_tokens(own)
        else:
            end = len((self._lead + self._part()[: repair.offset]).encode())
            sizes = itertools.accumulate(len(self._vocabulary.tokenizer.decode_bytes([each])) for each in own)
            kept = max(sum(size <= end for size in sizes), 1)
            banned = own[kept : kept + 1] or self._vocabulary.stops
            self._banned.setdefault(tuple(self.tokens[: self._first + kept]), []).extend(banned)
        del self.tokens[self._first + kept :]
        self._restart_syntax()


class Constraints:
    """Starts the constraints for one model's answers. It reads the vocabulary when the first is needed."""

    def __init__(self, chat: ChatFormat | Seq2SeqFormat, size: int, stop_tokens: Sequence[int]) -> None:
        self._chat = chat
        self._vocabulary = functools.cache(lambda: Vocabulary(chat.tokenizer, size, stop_tokens))

    def start(self, rules: Rules | None, prompt: Sequence[int]) -> Callable[[], Constraint] | None:
        read = functools.partial(self._chat.answer_text, prompt=prompt)
        return (lambda: Constraint(self._vocabulary(), rules, read)) if rules else None


def _takes(matcher: Any, token: int) -> bool:
    """Where a text is forced, a matcher's mask has only the first of its usual tokens."""
    forced = matcher.compute_ff_tokens()
    return bool(token == forced[0] if forced else not matcher.is_error() and matcher.validate_tokens([token]))


def _escaped(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)
