"""Time jaxft against TRL and transformers, on the same model, examples, LoRA and precision.

Both must first give one result on a sample, which also picks the peer's fastest setting. Then they take
turns, each in a process of its own. Change jaxft's keys with --config.KEY=VALUE. See docs/results.md.
"""

import argparse
import dataclasses
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from benchmarking import compare, shapes
from benchmarking.work import Work

from jaxft.commands import cli
from jaxft.config import loading
from jaxft.config.keys import Config
from jaxft.data.constant import ConstantStream
from jaxft.data.corpus import Corpus, TokenSequence, write_corpus
from jaxft.data.encode import ExampleEncoder
from jaxft.data.marker import STARTS_FILE, Marked, Marker
from jaxft.data.rows import Packing, choose_tree_size
from jaxft.data.stream import Stream
from jaxft.hf.base_model import BaseModel
from jaxft.hf.hub import find_model
from jaxft.system import terminal
from jaxft.tasks.bird import BirdTask
from jaxft.tasks.text import TextTask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {
    "model.name": MODEL,
    "model.max_length": "2048",
    "model.remat": "dots",
    "train.rows_per_step": "1",
    "evaluation.max_new_tokens": "128",
}
WORKS = {
    "bird": {"model.max_length": "8192", "data.max_examples_per_tree": "auto"},
    "constant": {"model.max_length": "8192", "adapter.starts_at": BirdTask().starts_at()},
    "text": {"model.max_length": "1024"},
    "evaluation": {},
    "memory": {"model.max_length": "8192", "model.remat": "full"},
}
ROWS_IN_A_REAL_STEP = 8  # Those of `bird:full`. A timed step of one row stands for each of them.
# The sample is this many examples, cut to a length. Choosing among batch sizes takes more prompts.
SAMPLE_EXAMPLES, SAMPLE_PROMPTS, SAMPLE_LENGTH = 2, 32, 4096


def random_examples(work: str, length: int, vocabulary: int) -> Iterator[TokenSequence]:
    """BIRD's train set averages about 920 shared tokens, and 65 for each question and each answer."""
    generator, is_text = np.random.default_rng(0), work in ("text", "memory")
    for _ in range(2 if work == "evaluation" else 256 if is_text else 64):
        shared = generator.integers(1, vocabulary, 0 if is_text else generator.integers(300, 1540))
        for _ in range(1 if is_text else 140):
            own = length if is_text else generator.integers(60, 200)
            ids = np.concatenate([shared, generator.integers(1, vocabulary, own)])[-length:]
            yield TokenSequence(ids, np.arange(len(ids)) >= (1 if is_text else len(ids) - own // 2))


def write_real_examples(options: argparse.Namespace, config: Config, folder: Path) -> list[int]:
    """For evaluation those are the prompts, and it returns the stop tokens."""
    base, limits = BaseModel(find_model(config.model.name)), config.evaluation
    encoder = ExampleEncoder(base.tokenizer, config.model.max_length, base.declared_spec.vocabulary)
    is_text = options.work in ("text", "memory")
    task = (
        TextTask(path=options.data)
        if is_text
        else BirdTask(path=options.data, descriptions=options.descriptions)
    )
    if options.work != "evaluation":
        split = encoder.split(task, options.split)
        if config.adapter.starts_at:
            split = Marker.of(config.adapter.starts_at, base.tokenizer).cut(split, options.split)
        shutil.copytree(split.folder, folder, dirs_exist_ok=True)
        return []
    split = encoder.split(task, "validation", max_new_tokens=limits.max_new_tokens, limit=limits.limit)
    examples = split.conversations
    prompts = encoder.chat.prompts([each.messages for each in examples], [each.tools for each in examples])
    write_corpus(folder, (TokenSequence(np.array(ids), np.zeros(len(ids), bool)) for ids in prompts))
    return base.stop_tokens(encoder.chat.terminator)


def at_quantiles(sizes: Sequence[int], count: int) -> list[int]:
    """The places of `count` of the sizes, at evenly spaced quantiles."""
    count = min(count, len(sizes))
    return np.argsort(sizes, kind="stable")[
        ((np.arange(count) + 0.5) / count * len(sizes)).astype(int)
    ].tolist()


def typical_steps(stream: Stream, marked: Marked | None, count: int) -> tuple[list[list[int]], list[int]]:
    """Their examples and numbers. Steps differ widely in what they share, so take evenly spaced quantiles."""
    constant = ConstantStream(stream, marked) if marked else None
    rows = map((constant or stream).rows, range(stream.steps))
    steps = [[index for row in step for tree in row for index in tree] for step in rows]
    tokens = np.array([sum(len(stream.sequences[index].ids) for index in step) for step in steps])
    numbers, length = at_quantiles(tokens.tolist(), count), (constant or stream.packing).row_length
    room = stream.train.rows * length
    terminal.say(
        f"Rows of {length:,} hold {tokens[numbers].mean() / room:.2f} times their length in examples, "
        f"and {tokens.mean() / room:.2f} times over the whole epoch of {len(stream.sequences):,}."
    )
    return [steps[number] for number in numbers], numbers


def peer_examples(options: argparse.Namespace, examples: Corpus, step: list[int]) -> list[list[int]]:
    """One list for a training step. For evaluation, one for each round, of prompts of like length."""
    ordered = sorted(step, key=lambda index: len(examples[index].ids))
    count = min(options.peer_examples or len(step), len(step))
    if options.work != "evaluation":
        return [[ordered[n] for n in at_quantiles(range(len(step)), count)]]
    starts = at_quantiles(range(len(step) - count + 1), options.rounds)
    return [ordered[start : start + count] for start in starts]


def prepare(options: argparse.Namespace, keys: dict[str, str], folder: Path) -> Work:
    config, is_training = loading.resolve({}, keys), options.work != "evaluation"
    for name in ("examples", "sample"):
        (folder / name).mkdir()
    if options.data:
        stop_tokens = write_real_examples(options, config, folder / "examples")
    else:
        shape = shapes.SHAPES[options.random_weights]
        vocabulary, stop_tokens = shape.get("text_config", shape)["vocab_size"], [0]
        made = random_examples(options.work, config.model.max_length, vocabulary)
        write_corpus(
            folder / "examples", itertools.islice(made, None if is_training else config.evaluation.limit)
        )
    if options.random_weights:
        keys["model.name"] = str(shapes.write_random_model(folder / "model", options.random_weights))
    examples = Corpus([folder / "examples"])
    marked = Marked([folder / "examples"]) if config.adapter.starts_at else None
    steps, numbers = [list(range(len(examples)))], [0]
    if is_training:
        packing = Packing.of(config.data, config.row_length)
        if config.data.max_examples_per_tree == "auto":
            size = choose_tree_size(examples, config.row_length, ROWS_IN_A_REAL_STEP)
            terminal.say(f"A step of {ROWS_IN_A_REAL_STEP} rows would have trees of up to {size}.")
            keys["data.max_examples_per_tree"] = str(size)
            packing = dataclasses.replace(packing, tree_size=min(size, packing.tree_size))
        steps, numbers = typical_steps(
            Stream(examples, packing, config.train, config.seed), marked, options.steps
        )
    count = SAMPLE_EXAMPLES if is_training or len(options.peer) == 1 else SAMPLE_PROMPTS
    chosen = list(itertools.islice(itertools.chain(*steps), 1 if options.work == "memory" else count))
    cut = None if marked else SAMPLE_LENGTH
    write_corpus(
        folder / "sample", (TokenSequence._make(a[:cut] for a in examples[index]) for index in chosen)
    )
    if marked:
        np.save(folder / "sample" / STARTS_FILE, marked.starts[chosen])
    for_peer = [some for step in steps for some in peer_examples(options, examples, step)]
    return Work(str(folder), keys, steps, numbers, [] if is_training else stop_tokens, peer_steps=for_peer)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS, default="bird", help="(default: bird)")
    parser.add_argument("--data", help="a BIRD folder or, for text and memory, a text file")
    parser.add_argument(
        "--random-weights",
        choices=shapes.SHAPES,
        metavar="SHAPE",
        nargs="?",
        const="smollm2-135m",
        help=f"download no weights: one of {', '.join(shapes.SHAPES)}. "
        "--data is then read with model.name's tokenizer, and without it the tokens are random too",
    )
    parser.add_argument("--split", choices=("train", "validation"), default="train", help="to train on")
    parser.add_argument("--descriptions", action="store_true", help="put BIRD's into the prompts")
    parser.add_argument(
        "--peer-examples",
        type=int,
        metavar="N",
        help="time the peer on N of a step's examples, at even quantiles of length, and scale its time. "
        "For evaluation, on N other prompts in each round",
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a round (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (default: 3)")
    words = "; ".join(f"{word}: {meaning}" for word, meaning in compare.PEER_WORDS.items())
    parser.add_argument(
        "--peer", nargs="+", default=[], help=f"settings to try, as words joined by +, or `none`. {words}"
    )
    arguments, overrides = loading.split_overrides(arguments)
    options = parser.parse_args(arguments)
    if not (options.data or options.random_weights) or min(options.rounds, options.steps) < 1:
        parser.error("give --data or --random-weights, and at least one round of one step")
    if options.work == "constant" and (options.random_weights or not options.data):
        parser.error("--work constant needs --data, and a model with its tokenizer")
    unknown = {word for setting in options.peer for word in setting.split("+")} - compare.PEER_WORDS.keys()
    if unknown and options.peer != ["none"]:
        parser.error(f"--peer has no word {unknown.pop()}")
    terminal.quiet_libraries()
    keys = COMMON | WORKS[options.work] | overrides
    peers = options.peer or (["trl+checkpointing"] if options.work == "memory" else [])
    with tempfile.TemporaryDirectory() as folder:
        try:
            compare.compare(prepare(options, keys, Path(folder)), peers, options.rounds)
        except compare.SideFailed as failure:
            raise SystemExit(str(failure)) from failure


if __name__ == "__main__":
    cli.run(main)
