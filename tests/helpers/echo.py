"""A task that a tiny model learns in a few steps."""

import dataclasses

import numpy as np

from jaxft.tasks import Example, Score, Task


@dataclasses.dataclass(kw_only=True)
class Echo(Task):
    """Repeat a word."""

    count: int = 12
    held_out: int = 4
    metrics = ("exact",)

    def examples(self, split, context):
        for number in {"train": range(self.count), "validation": range(100, 100 + self.held_out)}.get(
            split, ()
        ):
            word = "".join(np.random.default_rng(number).choice(list("abc"), 1 + number % 5))
            turns = [("user", f"Say this word once more: {word}"), ("assistant", word)]
            yield Example([{"role": role, "content": text} for role, text in turns], {"number": number})

    def score(self, example, prediction):
        return Score({"exact": 100.0 * (prediction == example.messages[-1]["content"])})
