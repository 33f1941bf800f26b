"""Prints digests of the tokens of chats without reasoning. `tokens.json` holds those of e874c37."""

import hashlib
import json

import templates

from jaxft.data.chat import ChatFormat

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Leith?"}
ANSWER, RESULT = {"role": "assistant", "content": "High."}, {"role": "tool", "content": "4 m"}
CHATS = {
    "one turn": ([ASKED, ANSWER], []),
    "three turns": ([ASKED, ANSWER, ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER], []),
    "system": ([SYSTEM, ASKED, ANSWER, ASKED, ANSWER], []),
    "tools": ([SYSTEM, ASKED, ANSWER | {"content": "", "tool_calls": [CALL]}, RESULT, ANSWER], TOOLS),
}


def digests():
    found = {}
    for name, template in (templates.LIKE | {"turns": templates.TURNS, "none": None}).items():
        for label, (turns, tools) in CHATS.items():
            encoded = ChatFormat(templates.make_tokenizer(template)).encode([turns], [tools])
            found[f"{name}: {label}"] = hashlib.sha256(repr(encoded).encode()).hexdigest()[:12]
    return found


if __name__ == "__main__":
    print(json.dumps(digests(), indent=1))
