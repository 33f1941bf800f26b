"""Every trained turn follows the prompt that a server builds from the export, and ends in one terminator."""

import itertools
import json
import random
import runpy

import pytest
import runs
import templates

from jaxft.data.encode import ExampleEncoder
from jaxft.tasks import Example, Task

FIELDS = {"qwen3": "reasoning_content", "qwen3.5": "reasoning_content", "gpt-oss": "thinking"}
ENDINGS = {"gpt-oss": ["<return>", "<call>"], "mistral": ["</s>"]}


def random_chat(generator, *, simple_calls):
    """Turns and tools. Each text is a word of its own, and `why` holds a turn's reasoning."""
    words = (f"w{number}x" for number in itertools.count())
    turns = [{"role": "system", "content": next(words)}] if generator.random() < 0.5 else []
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
    tool = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": schema}}
    tools, reasons = [tool] if generator.random() < 0.5 else [], generator.choice([0, 0.6, 1])

    def answer(**fields):
        why = next(words) if generator.random() < reasons else ""
        return {"role": "assistant", "why": why, "weight": int(generator.random() < 0.9)} | fields

    for _ in range(generator.randint(1, 3)):
        turns.append({"role": "user", "content": next(words)})
        for _ in range(generator.randint(0, 2) if tools else 0):
            ids = [f"id{len(turns):06}{n}" for n in range(1 if simple_calls else generator.randint(1, 2))]
            functions = ({"name": "find", "arguments": {"a": next(words)}} for _ in ids)
            calls = [{"id": id, "type": "function", "function": next(functions)} for id in ids]
            text = "" if simple_calls or generator.random() < 0.5 else next(words)
            turns.append(answer(content=text, tool_calls=calls))
            turns += [{"role": "tool", "content": next(words), "tool_call_id": id} for id in ids]
        turns.append(answer(content=next(words)))
    return turns, tools


def written(turn, form):
    """The turn with its reasoning in the field `form`, or inline."""
    why, turn = turn.get("why"), {name: value for name, value in turn.items() if name != "why"}
    if why and form == "inline":
        return turn | {"content": f"<think>\n{why}\n</think>\n\n{turn['content']}"}
    return turn | ({form: why} if why else {})


def check_rule(tokenizer, field, endings, seed, count=12):
    """Returns how many turns it checked. `field` is where the template reads reasoning from, if anywhere."""
    generator = random.Random(seed)
    chats = [random_chat(generator, simple_calls=seed % 2) for _ in range(count)]
    forms = [generator.choice(["inline", "reasoning_content", "reasoning", "thinking"]) for _ in chats]
    examples = [
        Example([written(turn, form) for turn in turns], tools=tools)
        for (turns, tools), form in zip(chats, forms, strict=True)
    ]

    class Chats(Task):
        def examples(self, split, context):
            return examples

    encoder = ExampleEncoder(tokenizer, 10**5, len(tokenizer))
    while encoder.settle_rewriting([split := encoder.split(Chats(), "train")]):
        pass
    exported, checked = encoder.chat.template, 0
    runs = []  # Each stretch of trained tokens, with all the tokens before it.
    for ids, trained in split.corpus():
        for is_trained, group in itertools.groupby(range(len(ids)), trained.__getitem__):
            first, last = (places := list(group))[0], places[-1]
            runs += [(ids[:first].tolist(), tokenizer.decode(ids[first : last + 1]))] * bool(is_trained)
    for (turns, tools), form in zip(chats, forms, strict=True):
        served = [written(turn, field or form) for turn in turns]
        for index, turn in enumerate(turns):
            if not turn.get("weight"):
                continue
            options = {"chat_template": exported, "enable_thinking": bool(turn["why"]), "tokenize": False}
            prompt = tokenizer.apply_chat_template(
                served[:index], tools or None, add_generation_prompt=True, **options
            )
            before, text = runs.pop(0)
            assert tokenizer.decode(before) == prompt
            assert before == tokenizer.encode(prompt, add_special_tokens=False)

            arguments = [call["function"]["arguments"]["a"] for call in turn.get("tool_calls", ())]
            parts = [part for part in (turn["why"], turn["content"], *arguments) if part]
            assert [text.count(part) for part in parts] == [1] * len(parts), text
            assert not turn["why"] or text.index(turn["why"]) == min(map(text.index, parts)), text
            assert text.endswith(tuple(endings)) and sum(map(text.count, endings)) == 1, text
            opened = prompt.rstrip().endswith("<think>") + text.count("<think>")
            assert opened == text.count("</think>") <= 1, (prompt, text)

            # Where the template writes the finished turn in full, that is the very text.
            whole = tokenizer.apply_chat_template(served[: index + 1], tools or None, **options)
            if whole.startswith(prompt) and all(part in whole[len(prompt) :] for part in parts):
                own, body = whole[len(prompt) :], text[: max(map(text.rfind, endings))]
                assert own.startswith(body) or (turn["why"] and not field), (own, text)

            # Nothing that the answer rests on is lost.
            fresh = itertools.takewhile(lambda each: each["role"] != "assistant", reversed(turns[:index]))
            needed = [each["content"] for each in (*fresh, turns[0])] + ["find"] * bool(tools)
            assert all(word in prompt for word in needed), prompt
            checked += 1
    assert not runs
    return checked


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", templates.LIKE)
def test_each_turn_is_trained_as_a_server_would_ask_for_it(name, seed):
    tokenizer = templates.make_tokenizer(templates.LIKE[name])
    assert check_rule(tokenizer, FIELDS.get(name), ENDINGS.get(name, ["<end>"]), seed) > 15


def test_chats_that_the_first_release_encoded_rightly_keep_their_tokens():
    before = json.loads((runs.RELEASED / "tokens.json").read_text())
    now = runpy.run_path(str(runs.RELEASED / "write_tokens.py"))["digests"]()
    # It left an open think block unclosed, ended a call twice, and lost the space before an answer.
    wrong = {name for name in before if name.startswith("deepseek-r1:")} | {
        "gpt-oss: tools",
        "mistral: system",
    }
    assert {name for name in before if now[name] != before[name]} == wrong
