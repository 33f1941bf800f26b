"""A generated harbour log, for trying long-context training without data.

Its entries name ships that arrived thousands of tokens earlier, so a long context helps to predict it.
"""

import random
from pathlib import Path

from jaxft.system import cache, storage

_WORDS = {
    "first": "Amber Brisk Copper Dappled Evening Frosty Gilded Hollow Ivory Jolly Kindly Lantern Misty",
    "second": "Albatross Badger Comet Dolphin Ember Falcon Gannet Heron Juniper Kestrel Lark Marlin Otter",
    "cargo": "timber salt barley wool copper tea slate rope apples lime pepper linen tar glass",
    "weather": "calm foggy bright squally bitter mild overcast",
}
_ENTRIES, _BERTHS = 2400, 80


def sample_file() -> Path:
    generator, words = random.Random(0), {kind: text.split() for kind, text in _WORDS.items()}
    names = [f"{first} {second}" for first in words["first"] for second in words["second"]]
    in_port: dict[str, str] = {}
    lines = []
    for entry in range(_ENTRIES):
        if entry % 12 == 0:
            lines.append(f"\nDay {entry // 12 + 1}. The morning was {generator.choice(words['weather'])}.")
        if generator.random() < len(in_port) / (2 * _BERTHS):
            ship = generator.choice(sorted(in_port))
            lines.append(f"The {ship} sailed again, having landed her {in_port.pop(ship)}.")
        else:
            ship = generator.choice([name for name in names if name not in in_port])
            in_port[ship] = f"{generator.randint(10, 99)} tons of {generator.choice(words['cargo'])}"
            lines.append(f"The {ship} came in with {in_port[ship]}.")
    text = "\n".join(lines).strip() + "\n"
    path = cache.cache_folder("samples") / f"harbour-log-{cache.digest(text)}.txt"
    if not path.exists() or path.read_bytes() != text.encode():
        storage.write_text(path, text)
    return path
