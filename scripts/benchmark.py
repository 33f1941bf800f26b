"""Time jaxft against TRL and transformers, on the same model, examples, LoRA and precision.

Both must first give one result on a sample, which also picks the peer's fastest setting. Then they take
turns, each in a process of its own. Change jaxft's keys with --config.KEY=VALUE. See docs/performance.md.
"""

import argparse
import itertools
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
from jaxft.data.corpus import TokenSequence, write_corpus
from jaxft.data.encode import ExampleEncoder
from jaxft.data.rows import Packing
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
    "bird": {"model.max_length": "8192", "data.max_examples_per_tree": "32"},
    "text": {"model.max_length": "1024"},
    "evaluation": {},
    "memory": {"model.max_length": "8192", "model.remat": "full"},
}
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


def real_examples(
    work: str, path: str, config: Config, base: BaseModel
) -> tuple[list[TokenSequence], list[int]]:
    """With the stop tokens. For evaluation, the prompts."""
    encoder = ExampleEncoder(base.tokenizer, config.model.max_length, base.declared_spec.vocabulary)
    task = TextTask(path=path) if work in ("text", "memory") else BirdTask(path=path)
    if work != "evaluation":
        return list(encoder.split(task, "train").corpus()), []
    limits = config.evaluation
    split = encoder.split(task, "validation", max_new_tokens=limits.max_new_tokens, limit=limits.limit)
    examples = split.conversations
    prompts = encoder.chat.prompts([each.messages for each in examples], [each.tools for each in examples])
    sequences = [TokenSequence(np.array(ids), np.zeros(len(ids), bool)) for ids in prompts]
    return sequences, base.stop_tokens(encoder.chat.terminator)


def typical_steps(stream: Stream, count: int) -> tuple[list[list[int]], list[int]]:
    """Their examples and numbers. Steps differ widely in what they share, so take evenly spaced quantiles."""
    steps = [[i for row in stream.rows(done) for tree in row for i in tree] for done in range(stream.steps)]
    tokens = np.array([sum(len(stream.sequences[index].ids) for index in step) for step in steps])
    quantiles = (np.arange(count) + 0.5) / count
    numbers = np.argsort(tokens, kind="stable")[(quantiles * len(steps)).astype(int)].tolist()
    room = stream.train.rows_per_step * stream.packing.row_length
    terminal.say(
        f"Rows hold {tokens[numbers].mean() / room:.2f} times their length in examples, "
        f"and {tokens.mean() / room:.2f} times over the whole epoch."
    )
    return [steps[number] for number in numbers], numbers


def prepare(options: argparse.Namespace, keys: dict[str, str], folder: Path) -> Work:
    config, is_training = loading.resolve({}, keys), options.work != "evaluation"
    if options.data:
        base = BaseModel(find_model(config.model.name))
        examples, stop_tokens = real_examples(options.work, options.data, config, base)
    else:
        vocabulary = shapes.SHAPES[options.random_weights]["vocab_size"]
        examples, stop_tokens = list(random_examples(options.work, config.model.max_length, vocabulary)), [0]
        examples = examples if is_training else examples[: config.evaluation.limit]
    if options.random_weights:
        keys["model.name"] = str(shapes.write_random_model(folder / "model", options.random_weights))
    steps, numbers = [list(range(len(examples)))], [0]
    if is_training:
        packing = Packing.of(config.data, config.row_length)
        steps, numbers = typical_steps(Stream(examples, packing, config.train, config.seed), options.steps)
    chosen = itertools.islice(
        itertools.chain(*steps), SAMPLE_EXAMPLES if is_training or len(options.peer) == 1 else SAMPLE_PROMPTS
    )
    sample = [TokenSequence._make(array[:SAMPLE_LENGTH] for array in examples[index]) for index in chosen]
    for name, sequences in (
        ("examples", examples),
        ("sample", sample[:1] if options.work == "memory" else sample),
    ):
        (folder / name).mkdir()
        write_corpus(folder / name, sequences)
    return Work(str(folder), keys, steps, numbers, [] if is_training else stop_tokens)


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
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a round (default: 3)")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes (default: 2)")
    words = "; ".join(f"{word}: {meaning}" for word, meaning in compare.PEER_WORDS.items())
    parser.add_argument(
        "--peer", nargs="+", default=[], help=f"settings to try, as words joined by +, or `none`. {words}"
    )
    arguments, overrides = loading.split_overrides(arguments)
    options = parser.parse_args(arguments)
    if not (options.data or options.random_weights) or min(options.rounds, options.steps) < 1:
        parser.error("give --data or --random-weights, and at least one round of one step")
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
