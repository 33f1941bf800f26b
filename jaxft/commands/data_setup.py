"""From a config to its tasks' data, the steps of training, and what scores a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands.task_setup import settle_tasks
from jaxft.config import chosen
from jaxft.config.keys import Config
from jaxft.data.corpus import longest_length
from jaxft.data.encode import Split, Splits
from jaxft.data.rules import ESCAPING_RULES
from jaxft.data.stream import Mixture, Stream, epoch_counts
from jaxft.errors import UserError
from jaxft.evaluation import passkey
from jaxft.evaluation.evaluator import Evaluator, Scorer, ranking_metric
from jaxft.hf.tensors import usual_size
from jaxft.models.base import Model
from jaxft.system import terminal
from jaxft.tasks import Task
from jaxft.tracking import summaries
from jaxft.training import defaults
from jaxft.training.objectives import objective_of
from jaxft.training.objectives.base import Objective
from jaxft.training.settings import evaluation_packing, make_generator, shares_prefixes

_SHOWN_TOKENS = 128


@dataclasses.dataclass(frozen=True)
class Job:
    """What is trained on what, in which order, and how it is scored. It holds no weights."""

    config: Config
    """With a value for each key that the data settles."""
    adapted: AdaptedModel
    objective: Objective
    train: Splits
    validation: Splits
    metric: str
    """The score that ranks checkpoints. Empty if nothing is evaluated."""
    stream: Stream


def plan_job(
    config: Config, adapted: AdaptedModel, began: Mapping[str, Any], *, reads_weights: bool = True
) -> Job:
    """`began` has the keys that the run began with, by their dotted names, and is empty for a new run."""
    unset = chosen.unset(config)
    config = chosen.with_values(config, {name: began[name] for name in unset if began})
    objective = objective_of(settle_tasks(config, adapted, began), adapted)
    objective.check()
    train, validation = read_splits(objective, "train", "validation")
    _check_short_rows(objective, train)
    if not config.train.rows_per_step:
        objective = objective.with_batch(train, config.train.epochs * sum(_mixture(objective, train).counts))
    objective = objective.settled(train, began)
    own_scores = objective.score_names(validation)
    metric = ranking_metric(config.checkpoint.metric, validation, config.evaluation.passkeys, own_scores)
    stream = plan_stream(objective, train)
    if objective.config.optimizer.learning_rate is None:
        objective = objective.with_keys({chosen.RATE: _rate_by_rule(objective, train, stream, reads_weights)})
    if objective.config.optimizer.warmup_steps is None:
        objective = objective.with_keys({chosen.WARMUP: defaults.warmup_steps(stream.steps)})
    config = objective.config
    summaries.describe_choices({name: chosen.values(config)[name] for name in unset}, are_kept=bool(began))
    if chosen.RATE in unset and not reads_weights and defaults.follows_weights(config.adapter):
        terminal.say(
            "The weights are not downloaded. If they are unusually large, training raises that rate."
        )
    summaries.describe_warmup(config.optimizer, stream.steps)
    return Job(config, adapted, objective, train, validation, metric, stream)


def _rate_by_rule(objective: Objective, train: Splits, stream: Stream, reads_weights: bool) -> float:
    base = objective.adapted.base
    weight_size = usual_size(base.tensors) if reads_weights else 0
    share = objective.share_of_rate(train, stream.packing)
    return defaults.learning_rate(base.declared_spec.width, weight_size, objective.config.adapter, share)


def read_splits(objective: Objective, *names: str) -> list[Splits]:
    """For each name, the split of that name, tokenised, of each task that has one.

    The train split, which comes first, settles the template for the others and for the export. Under
    `adapter.starts_at`, each sequence is checked for that text.
    """
    config = objective.config
    if not config.tasks:
        raise UserError("The config has no task. Set config.tasks.NAME = task_config(YourTask).")
    marker = objective.adapted.adapter.marker
    encoder = objective.adapted.base.example_encoder

    def read(task: Task, name: str) -> Split:
        return encoder.split(
            task,
            name,
            max_new_tokens=objective.new_tokens if name == "train" else config.evaluation.max_new_tokens,
            limit=None if name == "train" else config.evaluation.limit,
            reads_pairs=objective.reads_pairs,
            keeps_examples=objective.keeps_examples,
        )

    kept: dict[str, Splits] = {name: {} for name in names}
    for name in names:
        is_train = name == "train"
        found = [read(task, name) for task in config.tasks.values()]
        while is_train and (place := encoder.settle_rewriting(found)):
            terminal.say(f"The chat template cannot show {place} as it is, so all like it are rewritten too.")
            found = [read(task, name) for task in config.tasks.values()]
        if name == names[0]:
            encoder.settle_thinking(found, trains=is_train)
        for (task_name, task), split in zip(config.tasks.items(), found, strict=True):
            split = marker.cut(split, f"{task_name} {name}") if marker else split
            split = objective.encode(split) if is_train else split
            if split.conversations or split.corpus() or is_train:
                summaries.describe_split(task_name, name, split, are_pairs=is_train and objective.reads_pairs)
                kept[name][task_name] = task, split
            elif name == "validation" and task.validation_path:
                terminal.warn(f"tasks.{task_name}.validation_path={task.validation_path} has no example.")
    return list(kept.values())


def describe_model(config: Config, adapted: AdaptedModel) -> None:
    summaries.describe_runtime(config.model.name, adapted.runtime)
    summaries.describe_base(adapted.base)
    wants_trees = config.data.packing == "tree" and adapted.base.architecture.is_causal
    if wants_trees and not shares_prefixes(config, adapted):
        terminal.say("This RoPE depends on each example's length, so examples share no prefixes.")


def plan_stream(objective: Objective, train: Splits) -> Stream:
    """Plans which examples go into which row of which step."""
    config = objective.config
    mixture = _mixture(objective, train)
    sequences = objective.sequences(train)
    seed = config.seed if config.data.shuffle else None
    key = objective.cache_key(train) if objective.adapted.base.rules >= ESCAPING_RULES else None
    stream = Stream(sequences, *objective.layout(sequences), seed, mixture, key)
    summaries.describe_mixture(list(train), mixture)
    objective.describe(stream)
    return stream


def _mixture(objective: Objective, train: Splits) -> Mixture:
    """Refuses a task without examples."""
    for name, (task, split) in train.items():
        if not split.corpus():
            source = f"tasks.{name}.path={task.path}" if task.path else f"tasks.{name}"
            causes = "; ".join(f"{count:,} {note}" for note, count in split.notes.items() if count)
            raise UserError(
                f"{source} has no training example ({causes or 'it is empty'}). "
                "Check the data, and model.max_length."
            )
    config = objective.config
    sizes = [len(objective.sequences({name: each})) for name, each in train.items()]
    weights = {name: task.weight for name, (task, _) in train.items()}
    counts = epoch_counts(sizes, weights, config.data.temperature)
    return Mixture(sizes, counts, bool(objective.adapted.adapter.tasks))


def _check_short_rows(objective: Objective, train: Splits) -> None:
    config = objective.config
    if config.row_length >= config.model.max_length:
        return
    longest = max((longest_length(split.corpus()) for _, split in train.values()), default=0)
    if longest > config.row_length:
        raise UserError(
            f"data.row_length={config.row_length} cannot hold the longest training example, of "
            f"{longest:,} tokens. Raise it, or lower model.max_length to drop such examples."
        )


def make_evaluator(
    config: Config,
    adapted: AdaptedModel,
    splits: Splits,
    more_scores: Scorer | None = None,
    model: Model | None = None,
    scoring: str = "",
) -> Evaluator:
    """`model` replaces the adapted one, to compile for other devices."""
    keys = config.evaluation
    max_length = config.model.max_length
    model = model or adapted.model
    brief = make_generator(config, adapted, min(keys.max_new_tokens, _SHOWN_TOKENS), greedy=True, model=model)
    return Evaluator(
        model=model,
        splits=splits,
        prefixes={name: adapted.prefix_index(name) for name in splits},
        chat=adapted.base.example_encoder.chat,
        tokenisation=adapted.base.example_encoder.identity,
        packing=evaluation_packing(config, adapted),
        generator=make_generator(config, adapted, keys.max_new_tokens, model=model),
        max_length=max_length,
        positions=keys.positions,
        passkeys=passkey.make_passkeys(adapted.base.tokenizer, keys.passkeys, max_length),
        passkey_generator=make_generator(config, adapted, passkey.ANSWER_TOKENS, greedy=True, model=model),
        shown=keys.shown,
        shown_generator=dataclasses.replace(brief, most_slots=max(keys.shown, 4)),
        scoring=scoring,
        more_scores=more_scores,
    )
