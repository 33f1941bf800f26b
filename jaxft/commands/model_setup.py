"""From a config, or from a run's folder, to the model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxft.adapters import make_adapter
from jaxft.adapters.activation import with_own_marker
from jaxft.adapters.adapted import AdaptedModel
from jaxft.adapters.base import Adapter
from jaxft.attention import backends
from jaxft.attention.check import Heads
from jaxft.attention.dispatch import xla_kernel
from jaxft.attention.flash import LARGEST_HEAD
from jaxft.config import loading
from jaxft.config.keys import OBJECTIVE_SECTIONS, Config
from jaxft.data.encode import Splits
from jaxft.data.marker import Marker
from jaxft.data.rules import ESCAPING_RULES
from jaxft.devices import mesh, precision, startup, unrolling
from jaxft.errors import UserError
from jaxft.exports import prompt_settings
from jaxft.exports.tuned import Tuned
from jaxft.families.base import ModelSettings
from jaxft.hf import peft_folder
from jaxft.hf.base_model import Amendments, BaseModel
from jaxft.hf.hub import find_model
from jaxft.hf.vocabulary import has_tokenizer, is_untrained
from jaxft.models.base import Weights
from jaxft.models.spec import Runtime, Spec
from jaxft.runs import checkpoints, generated
from jaxft.runs.folder import RunFolder
from jaxft.runs.record import Origin, RunRecord
from jaxft.runs.verdict import Verdict
from jaxft.system import terminal
from jaxft.training.objectives.base import Objective

_EXAMPLES_SEARCHED = 10_000


def open_model(
    config: Config, run: Origin | None = None, *, reopens: bool = False
) -> tuple[Config, AdaptedModel]:
    """Opens the model that a config names, without loading its weights.

    The config comes back with the base and the shape of any adapter that it loads.
    `run` is from an earlier run's record, whose revision of the base is then kept. If it
    `reopens` that run, the tokenizer and the template are the recorded ones too.
    """
    config = _with_adapters_base(config)
    startup.start_jax(config.deterministic)
    for notice in filter(None, (task.notice() for task in config.tasks.values())):
        terminal.say(notice)
    name, revision = config.model.name, config.model.revision
    if run and run.base_model == name:
        revision = revision or run.base_revision or ""
    source, prefixes = find_model(name, revision), {name: task.prefix for name, task in config.tasks.items()}
    amendments = Amendments()
    if run and reopens:
        amendments = Amendments(run.chat_template, run.tokenizer, run.vocabulary)
    elif folder := _first_adapter(config.adapter.load_from, prefixes):
        amendments = peft_folder.amendments(folder, source, adds_tokens=config.model.changes_tokenizer)
        saved = {*config.adapter.modules_to_save, *peft_folder.saved_modules(folder, source, amendments)}
        adapter_keys = dataclasses.replace(config.adapter, modules_to_save=tuple(sorted(saved)))
        config = dataclasses.replace(config, adapter=adapter_keys)
    base = BaseModel(source, config.model, amendments, config.adapter.modules_to_save)
    if run:  # Whatever a run was trained under, a prompt's text ends no turn.
        base.follow_rules(max(run.data_rules, ESCAPING_RULES))
    base.architecture.check_evaluation(config.evaluation.beams, config.evaluation.passkeys)
    runtime = make_runtime(config, base)
    plain = base.architecture.model(base.declared_spec, runtime)
    adapter_keys = with_own_marker(config.adapter, base, config.tasks)
    adapter = make_adapter(adapter_keys, base, plain, prefixes, run.prefixes if run else ())
    _check_balance(config, base, adapter)
    if run and reopens:
        adapter.base_tokens = run.trained_rows
        adapter.marker = adapter.marker and Marker(base.tokenizer, tuple(run.marker))
    return dataclasses.replace(config, adapter=adapter.config), AdaptedModel(base, adapter, runtime)


def open_to_train(config: Config, earlier: RunRecord | None) -> tuple[Config, AdaptedModel]:
    """Opens the model of a new run, or of the `earlier` one, which no longer needs `adapter.load_from`."""
    start = config.adapter.load_from
    if not (earlier and start and start == earlier.config.adapter.load_from):
        return open_model(config, earlier.run if earlier else None)
    if peft_folder.search(start):
        opened = open_model(config, earlier.run)
        if not _has_padded_experts(earlier, opened[1]):
            return opened
    else:
        terminal.say(f"adapter.load_from={start} is gone, so the run goes on from its own checkpoint.")
    asked = config.adapter
    keys = dataclasses.replace(
        earlier.config.adapter,  # For the kind and the shape, which the loaded adapter gave.
        load_from="",
        dropout=asked.dropout,
        starts_at=asked.starts_at or earlier.config.adapter.starts_at,
        modules_to_save=tuple(sorted({*asked.modules_to_save, *earlier.config.adapter.modules_to_save})),
    )
    config, adapted = open_model(dataclasses.replace(config, adapter=keys), earlier.run, reopens=True)
    return dataclasses.replace(config, adapter=dataclasses.replace(config.adapter, load_from=start)), adapted


def _has_padded_experts(earlier: RunRecord, adapted: AdaptedModel) -> bool:
    """Whether the run began before `adapter.by_layer`, and so filled up its experts' ranks to the largest."""
    adapter = adapted.adapter
    if earlier.config.adapter.by_layer or not adapter.config.by_layer:
        return False
    is_same = earlier.run.start_digest in (None, peft_folder.digest(adapter.folders))
    return is_same and adapted.base.declared_spec.has_experts


def open_run(
    folder: RunFolder, overrides: Mapping[str, Any], *, with_tasks: bool = True, checks_base: bool = True
) -> tuple[Config, AdaptedModel]:
    """Opens a run on this machine's devices, whatever it was trained on. `check_base` fetches weights."""
    record = folder.existing_record()
    run = record.run
    values = record.config_json()
    del values["mesh"]
    # Without tasks the model is never run, and xla is the backend that needs no check.
    values["model"] |= {"name": run.base_model, "attention": "auto" if with_tasks else "xla"}
    values["model"]["chat_template"] = ""  # The record holds its text.
    values["adapter"]["load_from"] = ""  # The checkpoints have taken its place.
    values["tasks"] = {name: task | {"prefix": ""} for name, task in record.tasks.items() if with_tasks}
    if record.config.model.rope.type not in ("", "none") and "model.max_length" in overrides:
        values["model"]["rope"]["factor"] = run.rope_factor  # It would follow the new length.
    for name in overrides:
        if name.startswith("adapter.") or (name.startswith("tasks.") and name.endswith(".prefix")):
            raise UserError(f"{name} cannot change for a run's checkpoint. Use --config instead of --run.")
    if run.tokenizer and isinstance(folder.adapter, Path) and has_tokenizer(folder.adapter):
        run = dataclasses.replace(run, tokenizer=str(folder.adapter))  # A copy, which outlives the original.
    config, adapted = open_model(loading.resolve(values, overrides), run, reopens=True)
    if checks_base:
        check_base(folder, adapted.base)
    return config, adapted


def check_base(folder: RunFolder, base: BaseModel) -> None:
    run = folder.existing_record().run
    if run.base_fingerprint != base.fingerprint:
        raise UserError(
            f"{folder.path} was trained from {run.base_model}, and the weights now in "
            f"{base.source.name} are different ones. Set model.name to the original weights."
        )


def make_runtime(config: Config, base: BaseModel, described: Sequence[Any] = ()) -> Runtime:
    """The mesh, precision and attention kernel for this job's devices, or for `described` ones."""
    spec, device = base.declared_spec, (described or jax.local_devices())[0]
    devices = _make_mesh(config, spec, described or jax.devices())
    dtype = precision.choose_dtype(config.model.dtype, device, base.unsafe_dtypes)
    name = base.architecture.attention_backend(config.model.attention)
    choose = backends.planned_kernel if described else backends.choose_kernel
    heads = _heads_by_size(spec, dtype)
    kernels = {}
    for size, each in heads.items():
        is_exception = size > LARGEST_HEAD >= min(heads)  # A kernel that was asked for serves the others.
        kernels[size] = choose("auto" if is_exception and name != "xla" else name, device, each)
    kernel = kernels.pop(spec.head_size, xla_kernel(device.platform))
    runtime = Runtime(devices, dtype, kernel, config.model.remat, tuple(kernels.items()))
    if spec.quantization or spec.encoder_layers:  # 4-bit matrices and T5's layers stay in their stacks.
        return runtime
    parameters = base.architecture.model(spec, runtime).parameters().values()
    in_layers = sum(math.prod(each.shape) for each in parameters if each.is_layer_matrix)
    return dataclasses.replace(runtime, unrolls=unrolling.unrolls(config.model.unroll, devices, in_layers))


def check_mesh(config: Config, adapted: AdaptedModel) -> None:
    """Refuses a mesh that does not divide the rows, whose length is chosen after the model is opened."""
    _make_mesh(config, adapted.base.declared_spec, jax.devices())


def _make_mesh(config: Config, spec: Spec, devices: Sequence[Any]) -> jax.sharding.Mesh:
    length = math.gcd(config.row_length, config.held_out_row_length)
    return mesh.make_mesh(config.mesh, mesh.Extents(spec.width, spec.heads, spec.mlp_width, length), devices)


def _heads_by_size(spec: Spec, dtype: Any) -> dict[int, Heads]:
    heads: dict[int, Heads] = {}
    for stack in (stack for stack in spec.stacks.values() if not stack.spec.delta):
        size, per_group = stack.spec.head_size, spec.heads // stack.spec.key_value_heads
        windows = tuple(dict.fromkeys((heads[size].windows if size in heads else ()) + stack.windows))
        heads[size] = Heads(per_group, size, dtype, windows, spec.attention_scale, spec.attention_cap)
    return heads


def _check_balance(config: Config, base: BaseModel, adapter: Adapter) -> None:
    asked = f"train.balance={config.train.balance}"
    if not config.train.balance:
        if base.settings.values.get("output_router_logits") and base.declared_spec.has_experts:
            terminal.warn("config.json asks for the experts' balancing loss. To add it, set train.balance.")
    elif not base.declared_spec.has_experts:
        raise UserError(f"{asked} is for models with experts, and {base.source.name} has none.")
    elif adapter.marker:
        raise UserError(f"{asked} needs an adapter that acts on every token. Leave adapter.starts_at out.")


def read_checkpoint(adapted: AdaptedModel, folder: RunFolder, choice: str) -> tuple[int, Tuned]:
    """The step that `choice` means (best, latest or a number), and its weights, ready to export."""
    step, record = checkpoints.choose_step(folder.checkpoints, choice), folder.existing_record()
    path = folder.checkpoints / str(step)
    history, adapter = checkpoints.read_history(path), adapted.adapter
    sections: tuple[str, ...] = ("seed", "model", "adapter", "data", "optimizer", "train")
    sections += tuple({*OBJECTIVE_SECTIONS} & {record.config.train.objective})
    values = record.config_json()
    written = generated.counts(folder)
    return step, Tuned(
        adapted.base,
        adapted.model,
        adapter.without_marker() if history.is_thawed(record.run.thaws) else adapter,
        checkpoints.read_trainable(path, adapted.model.abstract_trainable()),
        terminators=[record.run.terminator, record.run.call_terminator],
        chat_template=record.run.chat_template,
        scores=history.scores.get(step, {}),
        provenance={
            "Data": record.tasks,
            **({"Generated examples": written} if written else {}),
            "Settings": {"step": step} | {name: values[name] for name in sections},
        },
        prompt_settings=prompt_settings.of_run(values),
    )


def with_verdict(tuned: Tuned, verdict: Verdict | None) -> Tuned:
    """Adds the verdict, for the model card."""
    return dataclasses.replace(tuned, verdict=str(verdict), changes=verdict.rows()) if verdict else tuned


def load_reference(objective: Objective, run: RunFolder | None) -> Weights:
    """The weights that a new run starts from, or that `run` did. Empty if the objective needs none."""
    if not objective.uses_reference:
        return {}
    if run:
        return checkpoints.read_reference(run.checkpoints, objective.adapted.model.abstract_trainable())
    return objective.adapted.initial_trainable(objective.config.seed)


def train_untrained_rows(adapted: AdaptedModel, train: Splits, earlier: Origin | None) -> None:
    """Lets the model learn the added tokens that the data has it write, and that pretraining never did.

    Those are usually a base model's end of turn, without which it would never stop. `earlier` is from the
    record of a run to go on from, whose checkpoints settle which rows train.
    """
    base, adapter, used = adapted.base, adapted.adapter, set()
    for _, split in train.values():
        corpus = split.corpus()
        for index in range(0, len(corpus), 1 + len(corpus) // _EXAMPLES_SEARCHED):
            used.update(corpus[index].ids[corpus[index].trained].tolist())
    suspects = sorted(used & base.tokenizer.added_tokens_decoder.keys() - {*adapter.tokens})
    base.check_tensors(adapted.build(base.spec, adapted.runtime))
    untrained = [token for token in suspects if is_untrained(base.table("head"), base.tokenizer, token)]
    can_learn = adapter.train_rows(untrained) if untrained else True
    if earlier is not None and {*adapter.base_tokens} != {*earlier.trained_rows}:
        adapter.base_tokens = earlier.trained_rows
        can_learn = {*untrained} <= {*adapter.base_tokens}
    names = " ".join(base.tokenizer.convert_ids_to_tokens(untrained))
    if not can_learn:
        terminal.warn(
            f"{base.source.name} was never trained to write {names}, and this run cannot teach it, so its "
            "answers may never stop. Start a new run, with ordinary LoRA on the layers alone, "
            "or on an instruct model."
        )
    elif untrained and adapter.base_tokens:
        terminal.say(f"The model was never trained to write {names}, so those rows train too.")


def _first_adapter(load_from: str, prefixes: Mapping[str, str]) -> Path | None:
    """The PEFT folder whose tokenizer counts. One that is missing is reported when the adapter is made."""
    named = [(load_from, ""), *((path, task) for task, path in prefixes.items())]
    return next((peft_folder.search(path, task) for path, task in named if path), None)


def _with_adapters_base(config: Config) -> Config:
    """Rewrites a `model.name` that holds only an adapter as that adapter on its base model."""
    name, root = config.model.name, Path(config.model.name).expanduser()
    is_model_folder = (root / "config.json").exists() and not (root / "checkpoints").is_dir()
    if (root / "export").is_dir() or is_model_folder or not (folder := peft_folder.search(name)):
        return config
    if config.adapter.load_from:
        raise UserError(f"model.name={name} is an adapter, and adapter.load_from names a second. Use one.")
    settings = ModelSettings.read(folder / peft_folder.CONFIG_FILE)
    base, revision = settings.get("base_model_name_or_path", str), settings.get("revision", str, "")
    keys = {} if config.model.changes_tokenizer else peft_folder.token_keys(folder)
    keys |= {"quantize": "nf4"} if (folder / peft_folder.QUANTIZATION_FILE).exists() else {}
    return dataclasses.replace(
        config,
        model=dataclasses.replace(config.model, name=base, revision=revision, **keys),
        adapter=dataclasses.replace(config.adapter, load_from=str(folder)),
    )
