import pytest
import tiny
import transformers
from saved_files import chat

from jaxft.data.chat import ChatFormat
from jaxft.errors import UserError

TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TURNS = [
    *chat(("system", "Rules"), ("user", "Go")),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    *chat(("tool", "Result"), ("assistant", "Done")),
]
PLAIN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
PLAIN_SYSTEM = (
    'Rules\n\nYou can call these tools:\n<tools>\n{"name": "add"}\n</tools>\nTo call one, write:\n'
    '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'
)


def template(body, offer="", prompt=""):
    """Model-written, each with a trait of a stock template."""
    return (
        f"{offer}{{% for m in messages %}}{{{{ m.role }}}}:{body}<end>{{% endfor %}}"
        f"{{{{ 'assistant:{prompt}' if add_generation_prompt }}}}"
    )


OFFER = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
NATIVE = template("{{ m.content }}" + CALLS, OFFER)
ONE_BARE_CALL = template(
    "{{ raise_exception('One call') if m.tool_calls | length > 1 }}{{ m.content if not m.tool_calls }}"
    + CALLS,
    OFFER,
)
ALTERNATING = template(
    "{{ raise_exception('Alternate!') if m.role != loop.cycle('user', 'assistant') }}{{ m.content }}"
)


def encode(source, messages=TURNS, tools=TOOLS, tokenizer=None):
    """All the text, and what of it is trained."""
    formatter = ChatFormat(tokenizer or tiny.make_tokenizer(source))
    (sequences,), (prompt,) = formatter.encode([messages], [tools]), formatter.prompts([messages], [tools])
    ids, trained = sequences[-1]
    assert ids[: len(prompt)] == prompt and all(trained[len(prompt) :]) and not trained[len(prompt) - 1]
    targets = [token for each in sequences for token, is_trained in zip(*each, strict=True) if is_trained]
    return formatter.tokenizer.decode(ids), formatter.tokenizer.decode(targets)


@pytest.mark.parametrize("source", [NATIVE, ONE_BARE_CALL, {"default": tiny.CHATML, "tool_use": NATIVE}])
def test_a_template_that_knows_tools_writes_them_itself(source):
    assert encode(source) == (
        '[add]system:Rules<end>user:Go<end>assistant:add{"a": 1}<end>tool:Result<end>assistant:Done<end>',
        'add{"a": 1}<end>Done<end>',
    )


def test_calls_are_trained_when_finished_turns_lack_the_generation_prompt():
    text, trained = encode(template("{{ m.content }}" + CALLS, OFFER, prompt="(think)"))
    assert trained == 'add{"a": 1}<end>Done<end>' and text.endswith("assistant:(think)Done<end>")


@pytest.mark.parametrize(
    "source",
    [
        template("{{ m.content }}"),
        template("{{ m.content }}", OFFER),
        template("{{ m.content }}" + CALLS),
        template("{{ m.content if m.role != 'tool' }}" + CALLS, OFFER),
        template(
            "{{ m.content }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}", OFFER
        ),
    ],
    ids=["knows nothing", "drops calls", "drops tools", "drops results", "fails on calls"],
)
def test_a_template_that_would_lose_any_part_gets_the_plain_rendering(source):
    assert encode(source) == (
        f"system:{PLAIN_SYSTEM}<end>user:Go<end>assistant:{PLAIN_CALL}<end>"
        "user:<tool_response>\nResult\n</tool_response><end>assistant:Done<end>",
        f"{PLAIN_CALL}<end>Done<end>",
    )


def test_parallel_calls_and_text_beside_a_call_are_not_lost():
    for change, expected in [
        ({"tool_calls": [CALL, CALL]}, f"{PLAIN_CALL}\n{PLAIN_CALL}"),
        ({"content": "Wait"}, f"Wait\n{PLAIN_CALL}"),
    ]:
        assert encode(ONE_BARE_CALL, [*TURNS[:2], TURNS[2] | change])[1] == f"{expected}<end>"


@pytest.mark.parametrize("source", [ALTERNATING, template("{{ m.content if m.role != 'system' }}")])
def test_a_system_turn_that_is_refused_or_ignored_opens_the_users(source):
    assert encode(source, [*TURNS[:2], TURNS[-1]], ())[0] == "user:Rules\n\nGo<end>assistant:Done<end>"
    text, trained = encode(source, [*TURNS[:4], *TURNS[3:]])
    assert text.startswith(f"user:{PLAIN_SYSTEM}\n\nGo<end>") and text.count("Result") == 2
    assert trained == f"{PLAIN_CALL}<end>Done<end>"


def test_tools_are_trained_without_a_template_and_with_smollm2s():
    assert encode(None)[1] == f"{PLAIN_CALL}</s>Done</s>"
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text, trained = encode(None, tokenizer=tokenizer)
    assert PLAIN_SYSTEM in text and trained == f"{PLAIN_CALL}<|im_end|>Done<|im_end|>"


def test_a_turn_of_weight_zero_is_only_context():
    turns = [*TURNS[:2], TURNS[2] | {"weight": 0}, *TURNS[3:]]
    assert f"assistant:{PLAIN_CALL}" in encode(template("{{ m.content }}", OFFER), turns)[0]
    text, trained = encode(NATIVE, turns)
    assert 'add{"a": 1}' in text and trained == "Done<end>"


def test_a_refused_conversation_is_named_by_its_first_words():
    with pytest.raises(UserError, match=r"Alternate!.*'Find me'"):
        encode(ALTERNATING, chat(("user", "Find me"), ("user", "b"), ("assistant", "c")), ())
