"""The reasoning in an assistant's turn or in a generated answer: in a field, or inline between think tags."""

import re
from collections.abc import Mapping
from typing import Any

FIELDS = ("reasoning_content", "reasoning", "thinking")
OPEN, CLOSE = "<think>", "</think>"


def split_inline(text: str) -> tuple[str, str]:
    """The think block that opens a text, through its closing tag, and the rest. The block may be absent.

    It may also lack its opening tag, which some templates put in the prompt. Then the closing tag must start
    or end a line; within one it is only text.
    """
    before, tag, rest = text.partition(CLOSE)
    is_at_an_edge = before[-1:] in ("", "\n") or rest.startswith(("\n", "\r"))
    return (before + tag, rest) if tag and (is_at_an_edge or before.lstrip().startswith(OPEN)) else ("", text)


def is_cut_short(text: str) -> bool:
    """Whether the text is reasoning that never ends."""
    return text.lstrip().startswith(OPEN) and CLOSE not in text


def reply(text: str) -> str:
    """The text after any reasoning."""
    block, rest = split_inline(text)
    return rest.lstrip() if block else text


def of_turn(turn: Mapping[str, Any]) -> str:
    """A turn's reasoning without its tags. A field wins over a block in the content."""
    fields = (turn[name] for name in FIELDS if isinstance(turn.get(name), str) and turn[name].strip())
    text = next(fields, None) or split_inline(turn.get("content") or "")[0]
    return re.sub(rf"\A{OPEN}|{CLOSE}\Z", "", text.strip()).strip()
