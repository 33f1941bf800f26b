"""Conversations to token ids, through the model's own chat template."""

import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from jaxft.data import plain_turns
from jaxft.data.plain_turns import Messages, Tools, marks_in
from jaxft.errors import UserError

Encoded = tuple[list[int], list[bool]]
"""Token ids, and for each whether it is trained."""

_PLAIN_TURNS = (
    "{% for message in messages %}### {{ message.role | capitalize }}\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)
# For templates that print today's date, which would make each day's tokens another data set.
_DATE = datetime.datetime(2024, 7, 26)
_PROBE = "jaxft probe"
_PROBE_ANSWER = {"role": "assistant", "content": _PROBE}


def token_ids(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)["input_ids"]


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def plain_template(tokenizer: Any) -> str:
    """For a model that has no chat template."""
    return "{{ bos_token }}" + _PLAIN_TURNS if adds_bos(tokenizer) else _PLAIN_TURNS


class ChatFormat:
    """Finds the trained tokens by rendering each assistant turn with and without its answer.

    So it needs no generation markers in the template, and training sees exactly the ids that generation
    starts from. The template writes any BOS; the tokenizer adds nothing.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = (
            tokenizer.get_chat_template() if tokenizer.chat_template else plain_template(tokenizer)
        )
        # Some tokenizers keep a second template for conversations with tools.
        self._tool_template = (
            tokenizer.get_chat_template(tools=[{}]) if tokenizer.chat_template else self.template
        )
        probe = [{"role": "user", "content": "a"}, _PROBE_ANSWER]
        closing = self._ids([self._render(probe, (), prompt=False).rpartition(_PROBE)[2]])[0]
        added = tokenizer.added_tokens_decoder
        marks = [token for token in closing if token in added and added[token].content.strip()]
        self.terminator: int = marks[0] if marks else tokenizer.eos_token_id
        if self.terminator is None:
            raise UserError("The tokenizer has no EOS token, and its chat template ends a turn with none.")
        self._terminator_text = tokenizer.convert_ids_to_tokens(self.terminator)
        self.overhead = len(self.encode([probe])[0][0][0]) - sum(map(len, self._ids(["a", _PROBE])))

    def prompts(
        self, conversations: Sequence[Messages], tools: Sequence[Tools] | None = None
    ) -> list[list[int]]:
        """The ids from which each conversation's last assistant turn is generated."""
        texts = [
            self._render(turns[:-1] if turns[-1]["role"] == "assistant" else turns, offered, prompt=True)
            for turns, offered in self._all_fitted(conversations, tools)
        ]
        return self._ids(texts)

    def encode(
        self, conversations: Sequence[Messages], tools: Sequence[Tools] | None = None
    ) -> list[list[Encoded]]:
        """One sequence for each conversation; more where the template rewrites earlier turns.

        `tools` has a list for each conversation. An assistant turn whose `weight` is 0 is only context.
        """
        turns = [
            (number, *self._prompt_and_answer(messages[: index + 1], offered))
            for number, (messages, offered) in enumerate(self._all_fitted(conversations, tools))
            for index, message in enumerate(messages)
            if is_trained(message)
        ]
        prompts = self._ids([prompt for _, prompt, _ in turns])
        wholes = self._ids([prompt + answer for _, prompt, answer in turns])
        encoded: list[list[Encoded]] = [[] for _ in conversations]
        for (number, _, answer), prompt, ids in zip(turns, prompts, wholes, strict=True):
            if ids[: len(prompt)] != prompt:  # A token spans the join.
                ids = prompt + self._ids([answer])[0]
            trained = [False] * len(prompt) + [True] * (len(ids) - len(prompt))
            sequences = encoded[number]
            if sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]:
                earlier = sequences.pop()[1]
                trained[: len(earlier)] = earlier
            sequences.append((ids, trained))
        return encoded

    def _all_fitted(
        self, conversations: Sequence[Messages], tools: Sequence[Tools] | None
    ) -> list[tuple[Messages, Tools]]:
        offered = [()] * len(conversations) if tools is None else tools
        return [self._fitted(*pair) for pair in zip(conversations, offered, strict=True)]

    def _fitted(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """The conversation with as little rewritten as lets the template show all of it."""
        *preferred, last = plain_turns.rewritings(messages, tools)
        for rewrite in preferred:
            if self._shows_marks(*rewrite(*plain_turns.marked(messages, tools))):
                return rewrite(messages, tools)
        return last(messages, tools)

    def _shows_marks(self, messages: Messages, tools: Tools) -> bool:
        """Whether each answer's calls are rendered, and its instructions and fresh results before it."""
        turns = messages if messages[-1]["role"] == "assistant" else [*messages, _PROBE_ANSWER]
        lasting = marks_in(tools)
        fresh: set[str] = set()
        for index, message in enumerate(turns):
            if is_trained(message):
                try:
                    prompt, answer = self._prompt_and_answer(turns[: index + 1], tools)
                except UserError:
                    return False
                if not (lasting | fresh <= marks_in(prompt) and marks_in(message) <= marks_in(answer)):
                    return False
                fresh = set()
            else:
                (lasting if message["role"] == "system" else fresh).update(marks_in(message))
        return True

    def _prompt_and_answer(self, messages: Messages, tools: Tools) -> tuple[str, str]:
        prompt = opening = self._render(messages[:-1], tools, prompt=True)
        whole = self._render(messages, tools, prompt=False)
        if messages[-1].get("tool_calls") and not whole.startswith(prompt):
            # Only the template knows how a call is written, so find where its answers start.
            opening = self._render([*messages[:-1], _PROBE_ANSWER], tools, prompt=False).rpartition(_PROBE)[0]
        answer = whole[len(opening) :] if whole.startswith(opening) else messages[-1].get("content") or ""
        # What a template writes after the terminator, such as a newline, is never generated.
        text, found, _ = answer.rpartition(self._terminator_text)
        return prompt, (text if found else answer) + self._terminator_text

    def _render(self, messages: Messages, tools: Tools, *, prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{**message, "content": message.get("content") or ""} for message in messages],
                tools=[dict(tool) for tool in tools] or None,
                chat_template=_undated(self._tool_template if tools else self.template),
                add_generation_prompt=prompt,
                tokenize=False,
                enable_thinking=False,
            )
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages) or "none"
            start = next((str(each["content"])[:60] for each in messages if each["role"] == "user"), "")
            raise UserError(
                f"The chat template refuses a conversation whose turns are {roles}: {error} "
                f"Mend or remove it; the user's first words are {start!r}."
            ) from error

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return token_ids(self.tokenizer, texts)


@functools.cache
def _undated(template: str) -> str:
    return re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template
    )


def is_trained(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
