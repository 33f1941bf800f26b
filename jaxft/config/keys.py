"""The config schema. Recipes edit `default_config()`; the rest of jaxft reads the checked `Config`."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, get_args

from jaxft.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

USUAL_ROWS = 8
"""The rows in a step where no data decides them."""


def key(default: Any, meaning: str, **limits: float) -> Any:
    """Declares a config key. `limits` may hold `minimum`, `above` and `below`."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, **limits})


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    type: Literal["", "none", "linear", "dynamic", "yarn", "llama3", "longrope"] = key(
        "",
        "The RoPE scaling that reaches `model.max_length`. Empty: the checkpoint's own settings.",
    )
    factor: float | None = key(
        None, "The scaling factor. Unset: `model.max_length` / the original length.", above=1
    )
    base: float | None = key(None, "Replaces `rope_theta`.", above=1)
    long_factor: tuple[float, ...] = key((), "For `longrope`: by how much to slow each frequency.", above=0)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    name: str = key("", "A Hugging Face Hub id, or the folder of a model, an adapter or an earlier run.")
    revision: str = key("", "A branch, tag or commit on the Hub. A run keeps the commit it started with.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", "The precision of computation and of frozen weights. `auto` suits the device and the model."
    )
    quantize: Literal["none", "nf4"] = key(
        "none", "`nf4` holds the frozen weights in 4 bits (QLoRA). An NF4 checkpoint always stays in 4 bits."
    )
    max_length: int = key(2048, "The longest example, in tokens.", minimum=2)
    attention: Literal["auto", "xla", "native_cpu", "mosaic_gpu", "pallas_gpu", "pallas_tpu"] = key(
        "auto",
        "The attention backend. `auto` takes the platform's kernel if it passes a check, else `xla`.",
    )
    remat: Literal["auto", "full", "dots", "none"] = key(
        "auto",
        "Activation checkpointing. `full` keeps only attention's output, `dots` also keeps matrix products,"
        " and `none` keeps everything. `auto`: the fastest that fits, which on a CPU means in half of the"
        " memory.",
    )
    unroll: Literal["auto", "always", "never"] = key(
        "auto",
        "Whether frozen layers are compiled one by one, which runs faster but compiles for longer."
        " `auto`: on one CPU device, unless the model is tiny.",
    )
    rope: RopeConfig = RopeConfig()
    pad_token: str = key("", "A pad token for the exported tokenizer. Training needs none.")
    special_tokens: tuple[str, ...] = key(
        (), "Tokens to add, or existing special tokens that the data means as tokens, not as text."
    )
    characters: str = key("", "Characters to add to a vocabulary that lacks them, such as `<` for T5.")
    new_rows: Literal["mean", "zero"] = key("mean", "How the embeddings of added tokens are initialised.")
    thinking: Literal["auto", "on", "off"] = key(
        "auto",
        "Whether the model reasons before it answers. `auto`: as the data does. `off` drops reasoning.",
    )
    chat_template: str = key("", "A Jinja file to use, and to export, in place of the model's own template.")

    @property
    def changes_tokenizer(self) -> bool:
        return bool(self.pad_token or self.special_tokens or self.characters)


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    kind: Literal["lora", "prefix", "none"] = key("lora", "`none` is full fine-tuning.")
    rank: int = key(16, "LoRA's rank.", minimum=1)
    expert_rank: int | None = key(
        None, "LoRA's rank in each expert, with the same alpha / rank. Unset: `rank`.", minimum=1
    )
    alpha: float = key(32.0, "LoRA's update is scaled by alpha / rank.", above=0)
    by_layer: tuple[str, ...] = key(
        (),
        "Other ranks and alphas for some of `targets`, each as `PATTERN=RANK` or `PATTERN=RANK:ALPHA`. "
        "Rank 0 leaves a layer out.",
    )
    dora: bool = key(False, "DoRA: also trains the norm of each output's weights.")
    dropout: float = key(0.05, "Dropout on LoRA's input.", minimum=0, below=1)
    targets: tuple[str, ...] = key(
        (),
        "Layers by their Hugging Face names, or `all-linear` for all but the head. "
        "Empty: peft's default for the family (`q_proj,v_proj` for Llama).",
    )
    modules_to_save: tuple[str, ...] = key((), "Layers to train in full beside LoRA, such as `lm_head`.")
    prefix_length: int = key(20, "Tokens in a tuned prefix.", minimum=1)
    prefix_hidden: int = key(0, "The width of an MLP that the prefix is trained through. 0: none.", minimum=0)
    load_from: str = key(
        "", "A PEFT folder or a run to start from. Its kind, ranks and targets replace the config's."
    )
    starts_at: str = key(
        "",
        "Activated LoRA: the adapter acts only from the last occurrence of this text in the prompt. `auto`:"
        " the task's own text.",
    )


@dataclasses.dataclass(frozen=True)
class DataConfig:
    row_length: int | None = key(
        None,
        "Tokens in a row. Unset: `model.max_length`, or [fewer](#the-batch) if `train.rows_per_step`"
        " is unset too.",
        minimum=2,
    )
    packing: Literal["tree", "flat", "none"] = key(
        "tree",
        "`tree` packs examples into rows and shares their prefixes, `flat` only packs them, and `none` "
        "gives each example its own row.",
    )
    max_examples_per_tree: int | Literal["auto"] = key(
        8,
        "How many examples may share one copy of a prefix. `auto`: the most that leaves 8 trees in a step.",
        minimum=1,
    )
    shuffle: bool = key(True, "Shuffle each epoch. False keeps the task's order.")
    temperature: float = key(
        1.0,
        "With several tasks: 1 mixes them by their sizes, and higher values repeat the smaller ones.",
        minimum=1,
    )


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor", "sgd"] = key("adamw", "The optimizer.")
    learning_rate: float | None = key(
        None,
        "The peak learning rate. Unset: [chosen for the job](#the-learning-rate).",
        minimum=0,
        below=1e38,
    )
    schedule: Literal["constant", "linear", "cosine"] = key(
        "cosine", "After warm-up, the learning rate stays constant or decays to 0 at the last step."
    )
    warmup_steps: int | None = key(
        None, "Steps over which the rate rises from 0. Unset: [a tenth](#the-warm-up).", minimum=0
    )
    weight_decay: float = key(0.0, "Decoupled decay, on matrices only.", minimum=0)
    clip_norm: float = key(1.0, "The largest global gradient norm. 0: off.", minimum=0)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int | None = key(None, "Optimizer steps. When set, it wins over `epochs`.", minimum=1)
    epochs: int = key(1, "Passes over the training examples.", minimum=1)
    rows_per_step: int | None = key(
        None,
        "The batch size: rows in one optimizer step, over all devices. "
        "Unset: [chosen for the data](#the-batch).",
        minimum=1,
    )
    microbatches: int | None = key(
        None,
        "Gradient accumulation: the number of parts that a step is split into. Unset: chosen to fit.",
        minimum=1,
    )
    prefix_memory: float | None = key(
        None,
        "GiB on each device for the prefixes of `adapter.starts_at`. "
        "Unset: a quarter of what the weights leave.",
        minimum=0,
    )
    log_every: int = key(1, "Steps between training lines in `metrics.jsonl`.", minimum=1)
    # Each is a file in training/objectives/. Its own keys, if any, are the section of its name in `Config`.
    objective: Literal["supervised", "dpo", "grpo"] = key(
        "supervised", "Train on the data's answers, on preference pairs, or on the task's reward."
    )
    balance: float = key(
        0.0,
        "The weight of a loss that spreads tokens evenly over the experts (`router_aux_loss_coef`).",
        minimum=0,
    )

    @property
    def rows(self) -> int:
        return self.rows_per_step or USUAL_ROWS

    @property
    def parts(self) -> int:
        return self.microbatches or 1


@dataclasses.dataclass(frozen=True)
class DpoConfig:
    beta: float = key(0.1, "Higher values keep the model closer to the reference model.", above=0)


@dataclasses.dataclass(frozen=True)
class GrpoConfig:
    num_generations: int = key(8, "Answers to sample for each prompt.", minimum=2)
    generation_batch_size: int = key(64, "Answers in a step, over all its prompts and devices.", minimum=2)
    max_completion_length: int = key(256, "The longest sampled answer.", minimum=1)
    temperature: float = key(1.0, "The sampling temperature. The trained probabilities use it too.", above=0)
    top_p: float = key(1.0, "Sample among the likeliest tokens that hold this much probability.", above=0)
    beta: float = key(0.0, "The weight of the KL divergence from the starting model. 0 skips it.", minimum=0)
    epsilon: float = key(
        0.2, "The clipping range: how far a token's probability may move on one batch of answers.", minimum=0
    )
    epsilon_high: float | None = key(
        None, "How far a token's probability may rise on one batch of answers. Unset: `epsilon`.", minimum=0
    )
    num_iterations: int = key(1, "Updates in a step, on the same answers.", minimum=1)
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = key(
        "dapo",
        "`dapo` averages over all tokens of the step, `grpo` over each answer and then over the answers, "
        "and `dr_grpo` divides by the largest possible number of tokens.",
    )
    scale_rewards: Literal["auto", "group", "batch", "none"] = key(
        "auto",
        "Divide advantages by the standard deviation of the group's or the batch's rewards. `auto`: `none` "
        "for text-to-SQL, and otherwise `group`, as in TRL.",
    )

    def __post_init__(self) -> None:
        if self.top_p > 1:
            raise UserError(f"grpo.top_p={self.top_p} must be at most 1.")
        if self.generation_batch_size % self.num_generations:
            raise UserError(
                f"grpo.generation_batch_size={self.generation_batch_size} must be a multiple of "
                f"grpo.num_generations={self.num_generations}."
            )


@dataclasses.dataclass(frozen=True)
class EvaluationConfig:
    every: int = key(0, "Steps between evaluations. 0: only before and after training.", minimum=0)
    limit: int | None = key(None, "Examples per task, drawn once with a fixed seed. Unset: all.", minimum=1)
    max_new_tokens: int = key(256, "The longest generated answer.", minimum=1)
    temperature: float = key(0.0, "Sample answers at this temperature. 0: greedy.", minimum=0)
    top_p: float = key(1.0, "Sample among the likeliest tokens that hold this much probability.", above=0)
    samples: int = key(1, "Answers to sample for each prompt. The task votes among them.", minimum=1)
    beams: int = key(1, "The width of beam search, for T5.", minimum=1)
    shown: int = key(3, "Prompts of each task whose answers before and after training are shown.", minimum=0)
    positions: tuple[int, ...] = key((), "Also report perplexity between these positions.", minimum=1)
    passkeys: int = key(0, "Passkey-retrieval prompts of `model.max_length` tokens to score.", minimum=0)

    def __post_init__(self) -> None:
        if self.top_p > 1:
            raise UserError(f"evaluation.top_p={self.top_p} must be at most 1.")
        if not self.temperature and (self.samples > 1 or self.top_p < 1):
            raise UserError(
                "evaluation.samples and top_p need an evaluation.temperature above 0, such as 0.7."
            )
        if self.temperature and self.beams > 1:
            raise UserError("Beam search does not sample. Set evaluation.beams or temperature, not both.")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int = key(
        100, "Steps between checkpoints. Evaluated steps are saved too. 0: only those.", minimum=0
    )
    keep_latest: int = key(1, "How many of the latest checkpoints to keep.", minimum=1)
    keep_best: int = key(1, "How many of the best checkpoints to keep.", minimum=1)
    metric: str = key(
        "",
        "The `TASK/METRIC` that ranks checkpoints. Empty: the task's first metric, or else its loss; for "
        "several tasks, the mean of those.",
    )
    patience: int = key(5, "Stop after this many evaluations without a better score. 0: off.", minimum=0)
    resume_from: str = key("", "`best`, a step or a checkpoint folder to go on from, instead of the latest.")


@dataclasses.dataclass(frozen=True)
class TrackingConfig:
    tensorboard: bool = key(True, "Write TensorBoard events to `tensorboard/` in the run folder.")
    profile_steps: int = key(
        0,
        "Write a JAX trace of this many steps, after the first, to `profile/` in the run folder.",
        minimum=0,
    )
    wandb_project: str = key("", "Log to this Weights & Biases project. Empty: off.")
    wandb_name: str = key("", "The run's name there. Empty: that of the run folder.")
    wandb_group: str = key("", "The run's group there.")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    data: int = key(1, "Devices that split the rows and each hold all weights.", minimum=-1)
    fsdp: int = key(
        -1,
        "Devices that split the rows and the weights. On any axis, -1 means all remaining devices.",
        minimum=-1,
    )
    tensor: int = key(1, "Devices that split heads, the MLP and the vocabulary.", minimum=-1)
    context: int = key(1, "Devices that split the tokens of a row, and the weights.", minimum=-1)


@dataclasses.dataclass(frozen=True)
class Config:
    output_dir: str = key("", "The run folder, which may be a `gs://` path. Empty: `runs/RECIPE-HASH`.")
    overwrite: bool = key(False, "Start again, deleting what jaxft wrote in the run folder and nothing else.")
    seed: int = key(0, "Seeds the data order, the adapter and dropout.", minimum=0, below=2**31)
    deterministic: bool = key(False, "Use repeatable, slower GPU operations.")
    model: ModelConfig = ModelConfig()
    adapter: AdapterConfig = AdapterConfig()
    tasks: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    mesh: MeshConfig = MeshConfig()
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()

    @property
    def row_length(self) -> int:
        return self.data.row_length or self.model.max_length

    @property
    def held_out_row_length(self) -> int:
        """Training's rows need only hold its own examples, and a held-out one may be longer."""
        return max(self.row_length, self.model.max_length)


OBJECTIVE_SECTIONS = [
    name for name in get_args(TrainConfig.__annotations__["objective"]) if hasattr(Config, name)
]


def default_config() -> "ConfigDict":
    """Every key at its default. It is locked, so that a misspelt key fails on the line that sets it."""
    config = _to_config_dict(dataclasses.asdict(Config())).lock()
    config.tasks.unlock()
    return config


def task_config(task: type, **options: Any) -> "ConfigDict":
    """The value for `config.tasks.NAME`: a `Task` subclass and its options."""
    section = _to_config_dict({"task": task, **field_defaults(task)}).lock()
    for name, value in options.items():
        section[name] = value
    return section


def field_defaults(schema: type) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(schema):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        defaults[field.name] = None if value is dataclasses.MISSING else value
    return defaults


def _to_config_dict(values: dict[str, Any]) -> "ConfigDict":
    from ml_collections import ConfigDict  # Here, so that the step can be built on machines that lack it.

    # Types are checked against the schema later, with better messages than ConfigDict's.
    nested = {name: _to_config_dict(v) if isinstance(v, dict) else v for name, v in values.items()}
    return ConfigDict(nested, type_safe=False)
