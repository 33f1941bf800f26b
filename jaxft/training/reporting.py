"""The model, data and scores, for people."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxft import sharding, terminal
from jaxft.config import OptimizerConfig, TrainConfig
from jaxft.data.encode import Split
from jaxft.data.pack import pack
from jaxft.data.stream import Mixture, Stream, padded_rows
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model
from jaxft.training.history import Scores

_ROWS_SAMPLED = 64
_LARGE = 2**23
_DROPOUT_KEYS = ("attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop", "dropout_rate")


def describe_base(base: BaseModel) -> None:
    rope, own, config = base.declared_spec.rope, base.stored_spec.rope, base.config
    if base.rope_changed:
        terminal.say(
            f"RoPE: {rope.type}, factor {rope.factor:g}, base {rope.base:g}, for {base.reach:,} tokens"
        )
    if own.type not in ("default", rope.type):
        terminal.warn(
            f"model.rope.type={rope.type} replaces the {own.type} scaling that the model was trained with."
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
    if base.new_tokens:
        terminal.say(f"{len(base.new_tokens)} added token(s), from id {base.new_tokens.start}")


def describe_placement(model: Model, train: TrainConfig | None = None) -> None:
    """Warns of what the mesh wastes."""
    mesh = model.runtime.mesh
    for path, parameter in model.parameters().items():
        size = math.prod(parameter.sharding.shard_shape(parameter.shape))
        for axis, length in zip(parameter.axes, parameter.shape, strict=True):
            if axis and size >= _LARGE and length % (count := sharding.shard_count(mesh, axis)):
                keys = " x ".join(f"mesh.{name}" for name in sharding.MESH_AXES[axis])
                terminal.warn(
                    f"{path} is replicated over {keys}={count}, which does not divide its {length:,} "
                    f"({axis}): {size:,} numbers stay on each device."
                )
    if train and (padded := padded_rows(train, sharding.shard_count(mesh, "row"))) != train.rows_per_step:
        terminal.warn(
            f"train.rows_per_step={train.rows_per_step} does not fill the devices and microbatches, "
            f"so empty rows are computed. train.rows_per_step={padded} takes no longer."
        )


def describe_split(task: str, name: str, split: Split) -> None:
    notes = "".join(f"; {count:,} {reason}" for reason, count in split.notes.items() if count)
    count = len(split.corpus()) if name == "train" else len(split.conversations or split.corpus())
    terminal.say(f"{task} {name}: {count:,} examples{notes}")


def describe_mixture(names: Sequence[str], mixture: Mixture) -> None:
    if len(names) > 1:
        parts = (
            f"{name} {count / sum(mixture.counts):.1%} (each example {count / size:.3g} times)"
            for name, size, count in zip(names, mixture.sizes, mixture.counts, strict=True)
        )
        terminal.say(f"An epoch's examples: {', '.join(parts)}")


def describe_stream(stream: Stream) -> None:
    rows = stream.epochs[0][:_ROWS_SAMPLED]
    batch, ends = pack(stream.sequences, rows, stream.packing.row_length, len(rows))
    packed = int((batch.visible_until > 0).sum())
    unshared = sum(len(stream.sequences[index].ids) for row in ends for index in row)
    terminal.say(
        f"{stream.steps:,} steps of {stream.train.rows_per_step} x {stream.packing.row_length:,} tokens; "
        f"rows are about {packed / batch.tokens.size:.0%} full, and sharing saves {unshared / packed:.1f}x"
    )


def describe_warmup(optimizer: OptimizerConfig, steps: int) -> None:
    if steps <= optimizer.warmup_steps:
        terminal.warn(
            f"The run's {steps:,} step(s) end within optimizer.warmup_steps={optimizer.warmup_steps}, so the "
            f"learning rate reaches only {(steps - 1) / optimizer.warmup_steps:.0%} of its peak. "
            "Shorten the warm-up, or train for longer."
        )


def headline(scores: Scores) -> str:
    main = {name: value for name, value in scores.items() if name.count("/") == 1}
    return "  ".join(
        f"{name} {format_number(value)}" for name, value in main.items() if not name.endswith("/examples")
    )


def show_scores(columns: Mapping[str, Scores]) -> None:
    names = list(dict.fromkeys(name for scores in columns.values() for name in scores))
    names.sort(key=lambda name: name.endswith("/examples"))
    if names:
        rows = [[name, *(format_number(scores.get(name)) for scores in columns.values())] for name in names]
        terminal.table(["", *columns], rows)


def format_number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    if isinstance(value, int) or not math.isfinite(value):
        return f"{value:,}"
    return f"{value:.3g}" if abs(value) >= 1e9 else f"{value:,.{3 if 0 < abs(value) < 10 else 1}f}"
