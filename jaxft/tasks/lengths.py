"""Finds that a huge text has too many tokens, without the time and memory to tokenise all of it."""

from collections.abc import Callable, Sequence

_LONG = 2**17
_AT_THE_CUT = 64  # Tokens that the whole text might split otherwise


def shortened(text: str, most: int, tokenize: Callable[[Sequence[str]], list[list[int]]]) -> str:
    """The text, or a start of it that already has more than `most` tokens."""
    size = _LONG
    while 2 * size < len(text):
        if len(tokenize([text[:size]])[0]) > most + _AT_THE_CUT:
            return text[:size]
        size *= 2
    return text
