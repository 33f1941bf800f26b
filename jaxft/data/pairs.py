"""Conversations to token ids for T5, which reads one text and writes another."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxft.data.chat import Encoded, Survey, is_trained, token_ids
from jaxft.data.control import ESCAPED, ControlTokens
from jaxft.data.template import Rewriting
from jaxft.errors import UserError
from jaxft.tasks import reasoning

Conversations = Sequence[Sequence[Mapping[str, Any]]]


class PairFormat:
    """Stands in for `ChatFormat`. The source is the earlier turns, joined; there is no template."""

    own = template = ""
    rewriting, thinks = Rewriting(), False
    overhead = 3

    def __init__(self, tokenizer: Any, start_token: int, max_length: int | None = None) -> None:
        self.tokenizer, self.start_token, self._max_length = tokenizer, start_token, max_length
        self.control = ControlTokens(tokenizer, "")
        self.terminator = self.call_terminator = tokenizer.eos_token_id

    def prompts(self, conversations: Conversations, tools: Sequence[Any] | None = None) -> list[list[int]]:
        asked = [turns[:-1] if turns[-1]["role"] == "assistant" else turns for turns in conversations]
        return self._sources(list(map(self._escaped, asked)), tools)

    def answer_text(self, ids: Sequence[int], prompt: Sequence[int]) -> str:
        return self.control.restored(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(
        self,
        conversations: Conversations,
        tools: Sequence[Any] | None = None,
        surveys: list[Survey] | None = None,
    ) -> list[list[Encoded]]:
        """One sequence for each assistant turn: its source, the decoder's start token, and the answer."""
        given, conversations = conversations, list(map(self._escaped, conversations))
        for before, messages in zip(given, conversations, strict=True) if surveys is not None else ():
            has_field = any(turn.get(name) for turn in messages for name in reasoning.FIELDS)
            remarks = {"whose reasoning is left out, since T5 has no form for it"} if has_field else set()
            remarks |= set() if messages is before else {ESCAPED}
            surveys.append(Survey(remarks, Rewriting(), Rewriting()))  # type: ignore[union-attr]
        turns = [
            (number, messages[:index], message)
            for number, messages in enumerate(conversations)
            for index, message in enumerate(messages)
            if is_trained(message)
        ]
        sources = self._sources([earlier for _, earlier, _ in turns], tools)
        texts = [_text(message) for _, _, message in turns]
        encoded: list[list[Encoded]] = [[] for _ in conversations]
        for (number, _, _), source, text, answer in zip(
            turns, sources, texts, token_ids(self.tokenizer, texts, self._max_length), strict=True
        ):
            if self.tokenizer.unk_token_id in answer:
                self._refuse_missing_ascii(text)
            ids = [*source, self.start_token, *answer, self.terminator]
            encoded[number].append((ids, [index > len(source) for index in range(len(ids))]))
        return encoded

    def _escaped(self, messages: Sequence[Mapping[str, Any]]) -> Any:
        return self.control.in_conversation(messages, (), self.tokenizer.eos_token)[0]

    def _sources(self, conversations: Conversations, tools: Sequence[Any] | None) -> list[list[int]]:
        if any(tools or ()):
            raise UserError(
                "T5 has no way to be shown tools. Use a decoder for conversations that have them."
            )
        texts = ["\n\n".join(map(_text, turns)) for turns in conversations]
        return [[*ids, self.terminator] for ids in token_ids(self.tokenizer, texts, self._max_length)]

    def _refuse_missing_ascii(self, answer: str) -> None:
        """Other characters are only counted, since no short list would cover them."""
        visible = [chr(code) for code in range(33, 127)]
        pairs = zip(visible, token_ids(self.tokenizer, visible), strict=True)
        missing = "".join(character for character, ids in pairs if self.tokenizer.unk_token_id in ids)
        if lost := sorted({*missing} & {*answer}):
            raise UserError(
                f"The tokenizer cannot write {' '.join(lost)}, as in the answer {answer[:200]!r}. "
                f"Add what it lacks: --config.model.characters='{missing}'."
            )


def _text(message: Mapping[str, Any]) -> str:
    if message.get("tool_calls"):
        raise UserError("T5 has no form for tool calls. Use a decoder for conversations that have them.")
    return message["content"]
