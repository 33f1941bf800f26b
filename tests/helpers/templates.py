"""Model-written chat templates that behave as well-known ones do, and a tokenizer for them."""

import tiny

MARKS = ["<turn>", "<call>", "<return>", "<text>", "<lane>", "<ask>", "</ask>"]

_OFFER = r"""{% if tools %}{{ '<turn>system\nTools: ' ~ (tools | tojson) ~ '<end>\n' }}{% endif %}"""
_CALLS = r"""{% for c in m.tool_calls or [] %}{{ '<tool_call>' ~ (c.function | tojson) ~ '</tool_call>' }}{% endfor %}"""  # noqa: E501
_LAST_ASKED = """{% set at = namespace(user=0) %}{% for m in messages %}\
{% if m.role == 'user' %}{% set at.user = loop.index %}{% endif %}{% endfor %}"""


def _qwen(shows_block, prompt):
    return (
        _OFFER
        + _LAST_ASKED
        + r"""{% for m in messages %}
{% if m.role == 'tool' %}{{ '<turn>user\n<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
{%- elif m.role != 'assistant' %}{{ '<turn>' ~ m.role ~ '\n' ~ m.content }}
{%- else %}
{% set why = (m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '')) | trim %}
{{ '<turn>assistant\n' }}
{%- if loop.index > at.user and ("""
        + shows_block
        + r""") %}{{ '<think>\n' ~ why ~ '\n</think>\n\n' }}{% endif %}
{{ m.content.rpartition('</think>')[2].lstrip('\n') }}"""
        + _CALLS
        + r"""{% endif %}{{ '<end>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<turn>assistant\n' }}
{{- '<think>\n\n</think>\n\n' if enable_thinking is false else '"""
        + prompt
        + "' }}{% endif %}"
    )


def _deepseek(prompt):
    return (
        r"""{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{% for m in messages if m.role in ('user', 'assistant') %}
{{ '<ask>' ~ m.content if m.role == 'user' else '<turn>' ~ m.content.rpartition('</think>')[2] ~ '<end>' }}
{%- endfor %}{{ '<turn>"""
        + prompt
        + "' if add_generation_prompt }}"
    )


TURNS = r"""{% for m in messages %}{{ '<turn>' ~ m.role ~ '\n' ~ m.content ~ '<end>\n' }}{% endfor %}
{{ '<turn>assistant\n' if add_generation_prompt }}"""

LIKE = {
    # Only turns after the last question keep their reasoning. A switch puts an empty block in the prompt.
    "qwen3": _qwen("loop.last or why", ""),
    # The same, but the prompt opens the block.
    "qwen3.5": _qwen("true", r"<think>\n"),
    # Every answer loses its reasoning, tools are ignored, and system turns move to the start.
    "deepseek-r1": _deepseek(r"<think>\n"),
    "deepseek-r1, first": _deepseek(""),
    # Reasoning is a message of its own, dropped once an answer follows. Three tokens end turns. Today's date.
    "gpt-oss": r"""{{ '<turn>system<text>' ~ strftime_now('%Y-%m-%d') }}
{{- ' Tools: ' ~ (tools | tojson) if tools }}{{ '<end>' }}
{%- for m in messages %}
{% if m.role != 'assistant' %}{{ '<turn>' ~ m.role ~ '<text>' ~ m.content ~ '<end>' }}
{%- else %}
{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}
{% set is_kept = not (later | list) if m.tool_calls else loop.last %}
{% if m.thinking and is_kept %}{{ '<turn>assistant<lane>analysis<text>' ~ m.thinking ~ '<end>' }}{% endif %}
{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}
{{ '<turn>assistant to=' ~ call.name ~ '<lane>commentary<text>' ~ (call.arguments | tojson) ~ '<call>' }}
{%- else %}{{ '<turn>assistant<lane>final<text>' ~ m.content ~ ('<return>' if loop.last else '<end>') }}
{%- endif %}{% endif %}{% endfor %}{{ '<turn>assistant' if add_generation_prompt }}""",
    # No system turn, no tools, strict alternation, and trimmed text.
    "gemma": r"""{{ bos_token }}{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate.') }}{% endif %}
{{ '<turn>' ~ loop.cycle('user', 'model') ~ '\n' ~ (m.content | trim) ~ '<end>\n' }}
{%- endfor %}{{ '<turn>model\n' if add_generation_prompt }}""",
    # One call a turn, as bare JSON, without the text beside it.
    "llama3.1": "{{ bos_token }}"
    + _OFFER
    + r"""{% for m in messages %}{{ '<turn>' ~ m.role ~ '\n\n' }}
{%- if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('One call.') }}{% endif %}
{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content | trim }}{{ '<end>' }}
{%- endfor %}{{ '<turn>assistant\n\n' if add_generation_prompt }}""",
    # A space opens each answer. The system text and the tools show only at the last question.
    "mistral": _LAST_ASKED
    + r"""{{ bos_token }}{% for m in messages %}
{% if m.role == 'user' %}{{ '[TOOLS]' ~ (tools | tojson) if tools and loop.index == at.user }}
{{- '<ask> ' ~ (messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' else '') }}
{{- m.content ~ '</ask>' }}
{%- elif m.tool_calls %}{{ '[CALLS]' ~ (m.tool_calls | map(attribute='function') | list | tojson) ~ '</s>' }}
{%- elif m.role == 'assistant' %}{{ ' ' ~ (m.content | trim) ~ '</s>' }}
{%- elif m.role == 'tool' %}{{ '[RESULT]' ~ m.content ~ '[/RESULT]' }}
{%- endif %}{% endfor %}""",
}


def make_tokenizer(template):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(MARKS, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def save_model(folder, template, **options):
    tiny.save_model(folder, vocab_size=120, max_position_embeddings=1024, **options)
    make_tokenizer(template).save_pretrained(folder)
    return folder
