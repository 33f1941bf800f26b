"""What the commands say on the terminal about the model, the data and the scores."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxft.config.keys import OptimizerConfig, TrainConfig
from jaxft.data.constant import ConstantStream
from jaxft.data.corpus import Corpus, TokenSequence
from jaxft.data.encode import Split
from jaxft.data.pack import used_tokens
from jaxft.data.rows import Row
from jaxft.data.stream import Mixture, Stream, padded_rows
from jaxft.data.windows import StoredRows
from jaxft.devices import sharding
from jaxft.devices.memory import in_gib
from jaxft.devices.mesh import describe_mesh
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model, in_first_stack
from jaxft.models.kv_cache import state_bytes, token_bytes
from jaxft.models.spec import Runtime, Spec
from jaxft.runs import intervals
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import Scores
from jaxft.runs.verdict import Verdict
from jaxft.system import terminal
from jaxft.tasks import caveats

_ROWS_SAMPLED = 64
_LARGE_SHARD = 2**23
_OPEN, _CLOSE = "[[", "]]"
_LONGEST_RUN = 2000
_LINES_SHOWN = 8
_CHARACTERS_SHOWN = 240
_DROPOUT_KEYS = (
    "attention_dropout",
    "hidden_dropout",
    "resid_pdrop",
    "embd_pdrop",
    "dropout_rate",
    "router_jitter_noise",
)


def describe_runtime(name: str, runtime: Runtime) -> None:
    processes = f", {jax.process_count()} processes" if jax.process_count() > 1 else ""
    terminal.say(f"{name} in {runtime.dtype.name} on {describe_mesh(runtime.mesh)}{processes}")


def describe_parameters(model: Model) -> None:
    sizes = {path: math.prod(parameter.shape) for path, parameter in model.parameters().items()}
    trainable, total = sum(sizes[path] for path in model.abstract_trainable()), sum(sizes.values())
    quantized = sum(sizes[path] for path in model.quantized_paths())
    held = f"; {quantized:,} are held in 4 bits" if quantized else ""
    terminal.say(f"{trainable:,} trainable parameters of {total:,} ({trainable / total:.2%}){held}")


def describe_base(base: BaseModel) -> None:
    rope, stored, config = base.declared_spec.rope, base.stored_spec.rope, base.config
    if base.rope_changed:
        scaling = f"{rope.type}, factor {rope.factor:g}, base {rope.base:g}"
        terminal.say(f"RoPE: {scaling}, for {base.reach:,} tokens")
    if stored.type not in ("default", rope.type):
        terminal.warn(
            f"model.rope.type={rope.type} replaces the {stored.type} scaling that the model was trained with."
        )
    reach = base.reach if base.rope_changed else base.stored_reach
    if config.max_length > reach:
        terminal.warn(
            f"model.max_length={config.max_length} goes past the {reach:,} tokens that the model's RoPE is "
            "made for. Scale it, or expect nonsense there: set model.rope.type, for example to yarn."
        )
    if rates := [name for name in _DROPOUT_KEYS if base.settings.values.get(name)]:
        terminal.warn(
            f"config.json sets {', '.join(rates)}. jaxft exports that, but trains with LoRA's dropout only."
        )
    quantization, never = base.declared_spec.quantization, base.never_quantized
    if quantization and (kept := sorted({*map(in_first_stack, quantization.kept)} - never)):
        terminal.warn(
            f"The checkpoint leaves {', '.join(kept)} unquantised in some layers, so they take their full "
            "memory in all. The original weights with model.quantize=nf4 need less."
        )
    if base.new_tokens:
        terminal.say(f"{len(base.new_tokens)} added token(s), from id {base.new_tokens.start}")


def describe_placement(model: Model, train: TrainConfig | None = None) -> None:
    """Warns of what the mesh wastes: large weights that it replicates, and empty rows."""
    mesh = model.runtime.mesh
    for path, parameter in model.parameters().items():
        size = math.prod(parameter.sharding.shard_shape(parameter.shape))
        for axis, length in zip(parameter.axes, parameter.shape, strict=True):
            if axis and size >= _LARGE_SHARD and length % (count := sharding.shard_count(mesh, axis)):
                keys = " x ".join(f"mesh.{name}" for name in sharding.MESH_AXES[axis])
                terminal.warn(
                    f"{path} is replicated over {keys}={count}, which does not divide its {length:,} "
                    f"({axis}): {size:,} numbers stay on each device."
                )
    if train and (padded := padded_rows(train, sharding.shard_count(mesh, "row"))) != train.rows:
        terminal.warn(
            f"train.rows_per_step={train.rows} does not fill the devices and microbatches, "
            f"so empty rows are computed. train.rows_per_step={padded} takes no longer."
        )


def describe_split(task: str, name: str, split: Split, *, are_pairs: bool = False) -> None:
    count = len(split.corpus()) if name == "train" else len(split.conversations or split.corpus())
    count //= 2 if are_pairs else 1
    terminal.say(f"{task} {name}: {count:,} {'pairs' if are_pairs else 'examples'}")
    for reason, count in split.notes.items():
        if count:
            terminal.say(f"  - {count:,} {reason}")


def show_split(task: str, corpus: Corpus, tokenizer: Any, example: int | None = None) -> None:
    """Shows one example, and the lengths of all. One that is asked for by number is shown whole."""
    if (example or 0) < len(corpus):
        which = "The first example" if example is None else f"Example {example}"
        terminal.say(f"\n{which} of {task}. Trained tokens are between {_OPEN} and {_CLOSE}.\n")
        terminal.say(marked(corpus[example or 0], tokenizer, whole=example is not None))
    counts = np.fromiter(
        ((len(ids), np.count_nonzero(trained)) for ids, trained in corpus), (np.int64, 2), len(corpus)
    )
    rows = [
        [name, *(f"{round(value):,}" for value in (*np.percentile(column, (0, 50, 95, 100)), column.sum()))]
        for name, column in zip(("tokens", "trained tokens"), counts.T, strict=True)
    ]
    terminal.table([task, "least", "median", "95%", "most", "all"], rows)


def marked(sequence: TokenSequence, tokenizer: Any, *, whole: bool = False) -> str:
    text = ""
    for is_trained, run in itertools.groupby(zip(*sequence, strict=True), lambda pair: pair[1]):
        part = tokenizer.decode([int(token) for token, _ in run], clean_up_tokenization_spaces=False)
        if (extra := len(part) - _LONGEST_RUN) > 0 and not whole:
            half = _LONGEST_RUN // 2
            part = f"{part[:half]}\n... {extra:,} characters not shown ...\n{part[-half:]}"
        text += f"{_OPEN}{part}{_CLOSE}" if is_trained else part
    return text


def describe_mixture(names: Sequence[str], mixture: Mixture) -> None:
    if len(names) > 1:
        parts = (
            f"{name} {count / sum(mixture.counts):.1%} (each example {count / size:.3g} times)"
            for name, size, count in zip(names, mixture.sizes, mixture.counts, strict=True)
        )
        terminal.say(f"An epoch's examples: {', '.join(parts)}")


def describe_stream(stream: Stream) -> None:
    rows = stream.epochs[0][:_ROWS_SAMPLED]
    (packed, unshared), room = _token_counts(stream, rows), len(rows) * stream.packing.row_length
    terminal.say(
        f"{stream.steps:,} steps of {stream.train.rows} x {stream.packing.row_length:,} tokens; "
        f"rows are about {packed / room:.0%} full, and sharing saves {unshared / packed:.1f}x"
    )


def describe_constant(constant: ConstantStream, marker: str, spec: Spec, runtime: Runtime) -> None:
    stream, stored = constant.ordinary, constant.stored_tokens()
    rows = [row for done in range(min(constant.steps, _ROWS_SAMPLED)) for row in constant.rows(done)]
    own, (_, unshared) = sum(used_tokens(constant.own, row) for row in rows), _token_counts(stream, rows)
    size = stored * token_bytes(spec, runtime) + len(constant.prefixes) * state_bytes(spec, runtime)
    kept = "keys, values and states" if spec.has_states else "keys and values"
    terminal.say(
        f"LoRA starts at {marker!r}. The {len(constant.prefixes):,} different prefixes before that are "
        f"constant: {stored:,} tokens, with {in_gib(size)} of {kept} in {runtime.dtype.name}."
    )
    terminal.say(
        f"{constant.steps:,} steps of {stream.train.rows} x {constant.row_length:,} tokens follow; "
        f"rows are about {own / len(rows) / constant.row_length:.0%} full, which saves {unshared / own:.1f}x"
    )


def show_epoch(stream: Stream) -> None:
    rows = stream.epochs[0]
    packed, unshared = _token_counts(stream, rows)
    terminal.say(
        f"An epoch is {unshared:,} tokens, and {packed:,} with prefixes shared "
        f"({unshared / packed:.1f}x fewer), in {len(rows):,} rows. "
        f"The run takes {stream.steps:,} steps over {len(stream.epochs):,} epoch(s)."
    )


def _token_counts(stream: Stream, rows: Sequence[Row]) -> tuple[int, int]:
    """The number of tokens in `rows` with prefixes shared, and without."""
    if isinstance(rows, StoredRows):
        return rows.token_counts
    unshared = sum(len(stream.sequences[index].ids) for row in rows for tree in row for index in tree)
    return sum(used_tokens(stream.sequences, row) for row in rows), unshared


def describe_choices(chosen: Mapping[str, object], *, are_kept: bool) -> None:
    if keys := [f"{name}={value}" for name, value in chosen.items() if value is not None]:
        terminal.say(f"{'Keeping' if are_kept else 'Chose'} {', '.join(keys)}")


def describe_warmup(optimizer: OptimizerConfig, steps: int) -> None:
    if optimizer.warmup_steps and steps <= optimizer.warmup_steps:
        terminal.warn(
            f"The run's {steps:,} steps end within optimizer.warmup_steps={optimizer.warmup_steps}, so the "
            f"learning rate reaches only {(steps - 1) / optimizer.warmup_steps:.0%} of its peak. "
            "Leave that key unset, or train for longer."
        )


def headline(scores: Scores) -> str:
    facts = "/examples", "/constrained"
    names = [name for name in scores if name.count("/") == 1 and not name.endswith(facts)]
    return "  ".join(f"{name} {format_number(scores[name])}" for name in names)


def show_scores(columns: Mapping[str, Scores]) -> None:
    names = list(
        dict.fromkeys(name for scores in columns.values() for name in scores if not intervals.is_end(name))
    )
    names.sort(key=lambda name: name.endswith("/examples"))
    if names:
        rows = [
            [name, *(format_score(each.get(name), intervals.stored(each, name)) for each in columns.values())]
            for name in names
        ]
        terminal.table(["", *columns], rows)
    if text := caveats.caveat([*columns.values()][-1]):
        terminal.say(text)


def show_outcome(step: int, scores: Scores, verdict: Verdict | None) -> None:
    """Shows the exported step beside step 0. Bad news comes first, and again where the output ends."""
    after = f"after (step {step})"
    if not verdict:
        show_scores({after: scores})
        if scores:
            terminal.say("There is no verdict, since step 0 was not scored in the same way.")
        return
    if verdict.is_worse:
        terminal.warn(str(verdict))
    for task, pairs in verdict.answers.items():
        is_generated = scores.get(f"{task}/{caveats.GENERATED}", 0) == scores.get(f"{task}/examples")
        kind = "generated, held-out" if is_generated else "held-out"
        for old, new in pairs:
            terminal.say(f"{task}, a {kind} prompt: {_clipped(' '.join(new.prompt.split()))}")
            terminal.table(["before", after], [[_clipped(old.answer), _clipped(new.answer)]], are_texts=True)
    show_scores({"before": verdict.before, after: scores})
    terminal.table(["", "change", "95% interval", ""], verdict.rows())
    if verdict.is_worse:
        terminal.warn(
            f"Step {step} is exported, but it is worse than the model that the run began with. "
            "Try a lower optimizer.learning_rate, or more data."
        )
    else:
        terminal.say(str(verdict))


def _clipped(text: str) -> str:
    """At most a few lines of it. The report has more."""
    start = "\n".join(text.strip().splitlines()[:_LINES_SHOWN])[:_CHARACTERS_SHOWN]
    return start if start == text.strip() else f"{start}…"


def show_outputs(folder: RunFolder) -> None:
    for label, path in (
        ("scores:", folder.results),
        ("answers:", folder.predictions),
        ("report:", folder.report),
    ):
        if path.exists():
            terminal.say(f"{label:<9} {path}")


def format_score(value: Any, interval: intervals.Interval | None, decimals: int = 1) -> str:
    ends = " to ".join(f"{end:.{decimals}f}" for end in interval or ())
    return format_number(value) + (f" ({ends})" if ends else "")


def format_number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    if isinstance(value, int) or not math.isfinite(value):
        return f"{value:,}"
    return f"{value:.3g}" if abs(value) >= 1e9 else f"{value:,.{3 if 0 < abs(value) < 10 else 1}f}"
