"""Finding `adapter.starts_at`, and the steps that hold only what follows it."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import tiny
import tokenizers
import transformers
from activated import MARKER_IDS, Questions, Run
from sequences import random_ids, sequence

from jaxft.data.constant import deal
from jaxft.data.encode import ExampleEncoder
from jaxft.data.marker import Marked, Marker
from jaxft.data.rows import Packing, Planner, choose_tree_size
from jaxft.errors import UserError
from jaxft.tasks import Example, Task, Tokens


@dataclasses.dataclass(kw_only=True)
class Given(Task):
    given: tuple

    def examples(self, split, context):
        return self.given


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return Example([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


def cut(example, text="Q:", tokenizer=None):
    """The notes, and for each sequence its text from the start on and its trained text."""
    tokenizer = tokenizer or tiny.make_tokenizer()
    split = ExampleEncoder(tokenizer, 200, 200).split(Given(given=(example,)), "train")
    split = Marker.of(text, tokenizer).cut(split, "given train")
    parts = [
        (tokenizer.decode(ids[ids >= 0]), tokenizer.decode(ids[trained]))
        for ids, trained in Marked([split.folder])
    ]
    return +split.notes, parts


def test_the_last_marker_in_the_prompt_counts_and_one_in_the_answer_does_not():
    assert cut(chat("Q: a Q: b", "Q: c"))[1] == [("Q: b<end>\n<s>assistant\nQ: c<end>", "Q: c<end>")]
    with pytest.raises(UserError, match="not in the prompt of given train example 0"):
        cut(chat("a", "Q: c"))


def test_each_answer_follows_the_marker_that_a_server_would_find():
    notes, parts = cut(chat("Q: a", "1", "and?", "2", "Q: b", "3"))
    assert [(text[:4], trained) for text, trained in parts] == [("Q: a", "1<end>2<end>"), ("Q: b", "3<end>")]
    assert list(notes.values()) == [1]


def test_plain_text_trains_from_its_marker_on_and_counts_the_rest():
    notes, parts = cut(Tokens([5, 6, 7, *MARKER_IDS, 8]))
    assert parts == [("Q:4", ":4")] and list(notes.values()) == [3]


def with_merge(normalizer=None):
    names = ["<s>", "<end>", *sorted({*"Q: abuser\nassistant_"}), ": ", "_Q"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [(":", " "), ("_", "Q")])
    )
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(names[:2])
    if normalizer:
        backend.normalizer = normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML)


@pytest.mark.parametrize("prompt", ["Q: a", "Q:a Q: b"])
def test_a_marker_that_is_split_otherwise_in_context_is_shown_both_ways(prompt):
    with pytest.raises(UserError, match=r"\['Q', ': '\] there, and \['Q', ':'\] alone"):
        cut(chat(prompt, "b"), tokenizer=with_merge())


def test_a_marker_has_the_tokens_that_it_has_within_a_text():
    tokenizer = with_merge(tokenizers.normalizers.Prepend("_"))
    assert tokenizer.tokenize("Q:") == ["_Q", ":"]
    assert tokenizer.convert_ids_to_tokens(list(Marker.of("Q:", tokenizer).tokens)) == ["Q", ":"]


@pytest.mark.parametrize("seed", range(20))
def test_dealing_keeps_every_item_and_evens_out_the_parts(seed):
    generator = np.random.default_rng(seed)
    costs, count = generator.integers(1, 200, generator.integers(1, 300)), int(generator.integers(1, 12))
    parts = list(deal(range(len(costs)), costs.tolist(), count))
    assert sorted(item for part in parts for item in part) == list(range(len(costs)))
    assert len(parts) == min(count, len(costs)) and all(parts)
    assert max(costs[part].sum() for part in parts) <= costs.sum() / len(parts) + costs.max()


def test_each_epoch_holds_every_example_once_in_steps_that_mix_more_prefixes_than_trees(llama):
    task = Questions(lengths=tuple(range(30, 36)))
    run = Run(llama, task, train__steps=None, train__epochs=2, train__rows_per_step=1)
    constant, firsts = run.constant, run.stream.first_steps

    def examples(stream, done):
        return [index for row in stream.rows(done) for tree in row for index in tree]

    for first, end in itertools.pairwise(firsts):
        used = collections.Counter(index for done in range(first, end) for index in examples(constant, done))
        assert used == collections.Counter(range(60))
    mixed, in_trees = (
        np.mean([len({index % 6 for index in examples(stream, done)}) for done in range(constant.steps)])
        for stream in (constant, run.stream)
    )
    assert mixed > 2 * in_trees


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("prefixes", "rows", "trees"), [(30, 1, 8), (30, 2, 8), (30, 16, 16), (1, 1, 1)])
def test_the_automatic_tree_size_is_the_largest_that_keeps_enough_trees(prefixes, rows, trees):
    sequences = [
        sequence([4 + prefix, *random_ids(99, prefix), *random_ids(20, 100 + number)])
        for prefix in range(prefixes)
        for number in range(300)
    ]

    def trees_in_a_step(size):
        planned = Planner(sequences, Packing(2048, size)).shuffled(np.random.default_rng(0))
        return sum(map(len, planned)) / len(planned) * rows

    size = choose_tree_size(sequences, 2048, rows)
    assert trees_in_a_step(size) >= 0.95 * trees
    assert 100 + 20 * (size + 1) > 2048 * rows / trees
