"""Builds the parts that a config describes, each on first use. Shared by the commands."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import jax

from jaxft import compile_cache, hosts, mesh, precision, settings, sharding, terminal, tuning
from jaxft.adapters.lora import Lora
from jaxft.attention.check import Heads
from jaxft.attention.dispatch import xla_kernel
from jaxft.attention.selection import choose_kernel
from jaxft.config import Config
from jaxft.data.corpus import Corpus
from jaxft.data.encode import Encoder, Split
from jaxft.data.mixing import epoch_counts
from jaxft.data.plan import Packing
from jaxft.data.stream import Mixture, Stream
from jaxft.decoding.generator import BaseGenerator, Generator
from jaxft.decoding.sampling import Sampling
from jaxft.decoding.seq2seq import Seq2SeqGenerator
from jaxft.errors import UserError, suggest
from jaxft.hf import tensors
from jaxft.hf.base_model import BaseModel
from jaxft.hf.hub import find_model
from jaxft.hf.tuned import Tuned
from jaxft.models.base import Model, Weights
from jaxft.models.spec import Runtime
from jaxft.targets import GPU_MEMORY_SHARE
from jaxft.tasks import Task
from jaxft.training import checkpoints, passkey, reporting, state
from jaxft.training.evaluation import Evaluator, mean_names
from jaxft.training.run_folder import RunFolder

Splits = dict[str, tuple[Task, Split]]


class Job:
    def __init__(self, config: Config, record: dict[str, Any] | None = None) -> None:
        """`record` is the `run` section of an existing run's `config.json`, whose base model is then kept."""
        config, self.record = tuning.with_adapters_base(config), record
        configure_jax(config.deterministic)
        for task in config.tasks.values():
            if notice := task.notice():
                terminal.say(notice)
        name, revision = config.model.name, config.model.revision
        if record and record["base_model"] == name:
            revision = revision or record["base_revision"] or ""
        self.config, self.base = config, BaseModel(find_model(name, revision), config.model)
        if not self.base.declared_spec.encoder_layers and config.evaluation.beams > 1:
            raise UserError("evaluation.beams is for T5. For a decoder, use evaluation.samples.")
        if self.base.declared_spec.encoder_layers and config.evaluation.passkeys:
            raise UserError("evaluation.passkeys is for decoders, and this model is a T5.")
        prefixes = {name: task.prefix for name, task in config.tasks.items()}
        self.tuning = tuning.Tuning(self.base, self.runtime, config.adapter, prefixes)
        if record and not any(prefixes.values()):
            self.tuning.prefix_names = record.get("prefixes", [])
        self.config = dataclasses.replace(config, adapter=self.tuning.config)

    @classmethod
    def from_run(cls, folder: RunFolder, overrides: Mapping[str, Any], *, with_tasks: bool = True) -> "Job":
        """Opens a run on this machine's devices, whatever it was trained on."""
        values = folder.existing_record()
        record = values.pop("run")
        for name in ("format_version", "mesh", *(() if with_tasks else ("tasks",))):
            del values[name]
        # Without tasks the model is never run, and xla is the backend that needs no check.
        values["model"] |= {"name": record["base_model"], "attention": "auto" if with_tasks else "xla"}
        values["adapter"]["load_from"] = ""  # The checkpoints have taken its place.
        for task in values.get("tasks", {}).values():
            task["prefix"] = ""
        if values["model"]["rope"]["type"] not in ("", "none") and "model.max_length" in overrides:
            values["model"]["rope"]["factor"] = record.get("rope_factor")  # It would follow the new length.
        for name in overrides:
            if name.startswith("adapter.") or (name.startswith("tasks.") and name.endswith(".prefix")):
                raise UserError(
                    f"{name} cannot change for a run's checkpoint. Use --config instead of --run."
                )
        job = cls(settings.resolve(values, overrides), record)
        job.check_base(folder)
        return job

    @functools.cached_property
    def base_fingerprint(self) -> str:
        return tensors.fingerprint(self.base.tensors)

    def check_base(self, folder: RunFolder) -> None:
        if self.record and self.record["base_fingerprint"] != self.base_fingerprint:
            raise UserError(
                f"{folder.path} was trained from {self.record['base_model']}, and the weights now in "
                f"{self.base.source.name} are different ones. Set model.name to the original weights."
            )

    @property
    def extents(self) -> mesh.Extents:
        spec = self.base.declared_spec
        return mesh.Extents(spec.width, spec.heads, spec.mlp_width, self.config.row_length)

    def heads(self, dtype: Any) -> Heads:
        spec = self.base.declared_spec
        return Heads(spec.heads // spec.key_value_heads, spec.head_size, dtype, spec.window)

    def attention(self, name: str) -> str:
        """The backend to ask for. T5 uses no kernel."""
        if not self.base.declared_spec.encoder_layers:
            return name
        if name not in ("auto", "xla"):
            raise UserError(f"model.attention={name} cannot add T5's position bias. Set it to auto.")
        return "xla"

    @functools.cached_property
    def runtime(self) -> Runtime:
        devices, model = mesh.make_mesh(self.config.mesh, self.extents, jax.devices()), self.config.model
        platform = sharding.platform(devices)
        dtype = precision.choose_dtype(model.dtype, jax.local_devices()[0], self.base.unsafe_dtypes)
        kernel = choose_kernel(self.attention(model.attention), jax.local_devices()[0], self.heads(dtype))
        if len(set(hosts.gather(repr(kernel)))) > 1:  # All hosts must run one program.
            terminal.warn("Attention: the kernel failed its check on another host, so all use xla.")
            kernel = xla_kernel(platform)
        return Runtime(devices, dtype, kernel, model.remat)

    @property
    def lora(self) -> Lora | None:
        return self.tuning.lora

    @property
    def prefix_names(self) -> list[str]:
        return list(self.tuning.prefix_names)

    def prefix_index(self, task: str | None) -> int:
        return self.prefix_names.index(task) if task and self.prefix_names else 0

    @functools.cached_property
    def model(self) -> Model:
        model = self.tuning.model(self.base.spec, self.runtime)
        self.base.check_tensors(model)
        return model

    def initial_trainable(self) -> Weights:
        return state.initial_trainable(
            self.base, self.model, self.config.seed, self.tuning.loaded(self.model)
        )

    @functools.cached_property
    def encoder(self) -> Encoder:
        spec = self.base.declared_spec
        start_token = spec.start_token if spec.encoder_layers else None
        return Encoder(self.base.tokenizer, self.config.model.max_length, spec.vocabulary, start_token)

    def splits(self, name: str) -> Splits:
        """The tasks that have this split."""
        config, splits = self.config, {}
        if not config.tasks:
            raise UserError("The config has no task. Set config.tasks.NAME = task_config(YourTask).")
        limits: dict[str, Any] = {
            "max_new_tokens": config.evaluation.max_new_tokens,
            "limit": config.evaluation.limit,
        }
        for task_name, task in config.tasks.items():
            split = self.encoder.split(task, name, **({} if name == "train" else limits))
            if split.conversations or split.corpus() or name == "train":
                reporting.describe_split(task_name, name, split)
                splits[task_name] = task, split
            elif name == "validation" and task.validation_path:
                terminal.warn(f"tasks.{task_name}.validation_path={task.validation_path} has no example.")
        return splits

    @functools.cached_property
    def shares_prefixes(self) -> bool:
        """Where RoPE depends on an example's length, a prefix has no one value to share."""
        spec, longest = self.base.declared_spec, self.config.model.max_length + self.tuning.prefix_length
        return self.config.data.packing == "tree" and not (
            spec.rope.depends_on_length(longest) or spec.encoder_layers
        )

    @functools.cached_property
    def packing(self) -> Packing:
        packing = Packing.of(self.config.data, self.config.row_length, can_share=self.shares_prefixes)
        return dataclasses.replace(packing, trims_targets=bool(self.base.declared_spec.encoder_layers))

    @property
    def evaluation_packing(self) -> Packing:
        """Sharing cannot change a score and no activations are kept, so trees and rows can be larger."""
        length = self.config.row_length
        return Packing(2 * length, tree_size=length) if self.shares_prefixes else self.packing

    def stream(self, train: Splits) -> Stream:
        config = self.config
        for name, (task, split) in train.items():
            if not split.corpus():
                source = f"tasks.{name}.path={task.path}" if task.path else f"tasks.{name}"
                causes = "; ".join(f"{count:,} {note}" for note, count in split.notes.items() if count)
                raise UserError(
                    f"{source} has no training example ({causes or 'it is empty'}). "
                    "Check the data, and model.max_length."
                )
        corpus = Corpus([split.folder for _, split in train.values()])
        sizes = [len(split.corpus()) for _, split in train.values()]
        weights = {name: task.weight for name, (task, _) in train.items()}
        mixture = Mixture(
            sizes, epoch_counts(sizes, weights, config.data.temperature), bool(self.prefix_names)
        )
        stream = Stream(
            corpus, self.packing, config.train, config.seed if config.data.shuffle else None, mixture
        )
        reporting.describe_mixture(list(train), mixture)
        reporting.describe_stream(stream)
        reporting.describe_warmup(config.optimizer, stream.steps)
        return stream

    def checkpoint_metric(self, validation: Splits) -> str:
        """Empty if nothing is evaluated."""
        scored = {name: task for name, (task, split) in validation.items() if split.is_scored}
        metric, produced = self.config.checkpoint.metric, mean_names(list(scored.values()))
        for name, task in scored.items():
            own = (*task.metrics, "loss") if task.metrics else ("loss", "perplexity")
            produced += [f"{name}/{each}" for each in own]
        produced += ["passkey/accuracy"] if self.config.evaluation.passkeys else []
        if metric and metric not in produced:
            fix = suggest(metric, produced) if produced else "No task has a validation split."
            raise UserError(f"checkpoint.metric={metric} is not produced by any task. {fix}")
        if not produced:
            terminal.warn(
                "No task has a validation split, so nothing is scored and the last step is exported."
            )
        return metric or next(iter(produced), "")

    def generator(self, max_new_tokens: int, *, greedy: bool = False) -> BaseGenerator:
        config, stops = self.config.evaluation, self.base.stop_tokens(self.encoder.chat.terminator)
        sampling = (
            Sampling()
            if greedy
            else Sampling(config.temperature, config.top_p, config.samples, self.config.seed)
        )
        if self.model.spec.encoder_layers:
            return Seq2SeqGenerator(self.model, max_new_tokens, stops, sampling, config.beams)
        return Generator(self.model, self.evaluation_packing, max_new_tokens, stops, sampling)

    def evaluator(self, splits: Splits) -> Evaluator:
        config, max_length = self.config.evaluation, self.config.model.max_length
        return Evaluator(
            model=self.model,
            splits=splits,
            prefixes={name: self.prefix_index(name) for name in splits},
            chat=self.encoder.chat,
            packing=self.evaluation_packing,
            generator=self.generator(config.max_new_tokens),
            max_length=max_length,
            positions=config.positions,
            passkeys=passkey.make_passkeys(self.base.tokenizer, config.passkeys, max_length),
            passkey_generator=self.generator(passkey.ANSWER_TOKENS, greedy=True),
        )

    def read_checkpoint(self, folder: RunFolder, choice: str) -> tuple[int, Tuned]:
        step, record = checkpoints.choose_step(folder.checkpoints, choice), folder.existing_record()
        path = folder.checkpoints / str(step)
        sections = ("seed", "model", "adapter", "data", "optimizer", "train")
        return step, dataclasses.replace(
            self.tuned(checkpoints.read_trainable(path, state.abstract_trainable(self.model))),
            terminator=record["run"]["terminator"],
            chat_template=record["run"]["chat_template"],
            scores=checkpoints.read_history(path).scores.get(step, {}),
            provenance={
                "Data": record["tasks"],
                "Settings": {"step": step} | {name: record[name] for name in sections},
            },
        )

    def tuned(self, trainable: Weights) -> Tuned:
        return Tuned(self.base, self.model, self.lora, trainable, prefix_names=self.prefix_names)

    def describe(self) -> None:
        devices = mesh.describe(self.runtime.mesh) + f", {jax.process_count()} processes" * (
            jax.process_count() > 1
        )
        terminal.say(f"{self.config.model.name} in {self.runtime.dtype.name} on {devices}")
        reporting.describe_base(self.base)
        if (
            self.config.data.packing == "tree"
            and not self.shares_prefixes
            and self.base.declared_spec.rope.size
        ):
            terminal.say("This RoPE depends on each example's length, so examples share no prefixes.")


def configure_jax(deterministic: bool) -> None:
    flag = "--xla_gpu_deterministic_ops=true"
    if deterministic and flag not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses the two spellings together.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    hosts.silence_others()
    compile_cache.start()
