"""Keeps a conversation's text from becoming the tokens that open and end turns.

A server renders the template and then tokenises all of it, so it cannot be told which part is text. So the
text itself changes: a zero-width space goes after the first character of each such token.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

ESCAPED = "with the text of a control token, which is kept as text"
_BREAK = "\u200b"
# Data is written with these on purpose, and they end no turn.
_TAGS = re.compile(r"</?(think|tool\w*)>")
_BARRED = re.compile(r"<[|\uff5c].+>")
_ROLES = ("system", "developer", "user", "assistant", "tool", "observation")


class ControlTokens:
    """The tokenizer's BOS, EOS and padding, and those of its added tokens that the template writes."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        # Some templates put such a token together from a role's name, and some tokenizers add it as a word.
        written = template + "".join(f"<|{role}|>" for role in _ROLES if "<|" in template)
        added = tokenizer.added_tokens_decoder.values()
        marks = (token.content for token in added if token.special or _BARRED.fullmatch(token.content))
        texts = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        texts.update(text for text in marks if text in written)
        kept = sorted(text for text in texts if text and len(text.strip()) > 1 and not _TAGS.fullmatch(text))
        self._pattern, self._broken = (
            re.compile(
                "|".join(re.escape(text[0]) + gap + f"(?={re.escape(text[1:])})" for text in kept) or "(?!)"
            )
            for gap in ("", _BREAK)
        )
        self.is_on = True
        """False while a run goes on that began without this rule."""

    def escaped(self, value: Any) -> Any:
        """A copy of a text, or of lists and objects of them."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escaped(name): self.escaped(inner) for name, inner in value.items()}
        return [self.escaped(inner) for inner in value] if isinstance(value, list | tuple) else value

    def in_conversation(self, messages: Sequence[Any], tools: Sequence[Any], ending: str) -> tuple[Any, Any]:
        """The two escaped, or else these very objects. An answer may still end in its terminator."""
        if not (self.is_on and self._pattern.search(repr((messages, tools)))):
            return messages, tools
        turns, offered = self.escaped((messages, tools))
        for given, turn in zip(messages, turns, strict=True):
            if given["role"] == "assistant" and (text := given.get("content") or "").rstrip().endswith(
                ending
            ):
                turn["content"] = self.escaped(text.rstrip().removesuffix(ending)) + ending
                if turn["content"] == text.rstrip():
                    turn["content"] = text
        return (messages, tools) if (turns, offered) == ([*messages], [*tools]) else (turns, offered)

    def restored(self, text: str) -> str:
        return self._broken.sub(lambda found: found[0][0], text)
