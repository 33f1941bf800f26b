"""Tasks for DPO and GRPO that a tiny model learns in a few steps."""

import dataclasses

import echo


@dataclasses.dataclass(kw_only=True)
class Prefers(echo.Echo):
    """The word is chosen, and its start with more letters is rejected. A reward counts vowels."""

    metrics = ()

    def examples(self, split, context):
        for example in super().examples(split, context):
            asked, answer = example.messages
            rejected = [asked, {**answer, "content": answer["content"][:2] + "zz"}]
            yield dataclasses.replace(example, rejected=rejected)

    def reward(self, example, prediction):
        return sum(letter in "aeiouAEIOU" for letter in prediction)
