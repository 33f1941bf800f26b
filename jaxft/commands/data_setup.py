"""From a config to its tasks' data, the batches of training, and what generates and scores answers."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxft.adapters.adapted import AdaptedModel
from jaxft.config import Config
from jaxft.data import windows
from jaxft.data.corpus import Corpus, TokenSequence
from jaxft.data.encode import Split, Splits
from jaxft.data.marker import Marker
from jaxft.data.preferences import Pairs, pairs_of
from jaxft.data.recoding import prompts_of
from jaxft.data.rows import TREES_IN_A_STEP, Packing, choose_tree_size
from jaxft.data.stream import Mixture, Stream, epoch_counts
from jaxft.decoding.generator import BaseGenerator
from jaxft.decoding.sampling import Sampling
from jaxft.errors import UserError
from jaxft.evaluation import passkey
from jaxft.evaluation.evaluator import Evaluator, ranking_metric
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model
from jaxft.system import terminal
from jaxft.tasks import Task
from jaxft.tracking import summaries

PREFERENCE_SCORES = "preference/loss", "preference/accuracy"
DATA_RULES = 2
"""A run keeps the rules that it began under. Under 1, control tokens' text is not escaped, and an epoch of
any size is planned whole."""


def read_splits(
    config: Config, base: BaseModel, *names: str, marker: Marker | None = None, rules: int = DATA_RULES
) -> list[Splits]:
    """For each name, the split of that name, tokenised, of each task that has one.

    The train split, which comes first, settles the template for the others and for the export. With a
    `marker`, each sequence is checked for it.
    """
    if not config.tasks:
        raise UserError("The config has no task. Set config.tasks.NAME = task_config(YourTask).")
    encoder, keys = base.example_encoder, config.evaluation
    encoder.chat.control.is_on = rules > 1
    limits: dict[str, Any] = {"max_new_tokens": keys.max_new_tokens, "limit": keys.limit}
    objective, new_tokens = config.train.objective, config.grpo.max_completion_length
    sampled: dict[str, Any] = {"max_new_tokens": new_tokens} if objective == "grpo" else {}
    if objective != "supervised" and "train" in names:
        _check_objective(config, base, marker)

    def read(name: str) -> dict[str, Split]:
        options: dict[str, Any] = (sampled if name == "train" else limits) | {"objective": objective}
        return {task_name: encoder.split(task, name, **options) for task_name, task in config.tasks.items()}

    kept: dict[str, Splits] = {name: {} for name in names}
    for name in names:
        found = read(name)
        while name == "train" and (place := encoder.settle_rewriting(found.values())):
            terminal.say(f"The chat template cannot show {place} as it is, so all like it are rewritten too.")
            found = read(name)
        if name == names[0]:
            encoder.settle_thinking(found.values(), trains=name == "train")
        for task_name, split in found.items():
            task = config.tasks[task_name]
            split = marker.cut(split, f"{task_name} {name}") if marker else split
            if name == "train" and objective != "supervised":
                split = (
                    pairs_of(split, encoder) if objective == "dpo" else prompts_of(split, encoder, new_tokens)
                )
            if split.conversations or split.corpus() or name == "train":
                summaries.describe_split(
                    task_name, name, split, are_pairs=(name, objective) == ("train", "dpo")
                )
                kept[name][task_name] = task, split
            elif name == "validation" and task.validation_path:
                terminal.warn(f"tasks.{task_name}.validation_path={task.validation_path} has no example.")
    return list(kept.values())


def _check_objective(config: Config, base: BaseModel, marker: Marker | None) -> None:
    asked = f"train.objective={config.train.objective}"
    if not base.architecture.is_causal:
        raise UserError(f"{asked} is for decoder-only models. Train T5 with train.objective=supervised.")
    if marker:
        raise UserError(
            f"{asked} needs an adapter that acts on every token. Leave adapter.starts_at out, or start from "
            "a run that ended with adapter.thaw."
        )
    if config.train.objective == "dpo" and "preference" in config.tasks:
        raise UserError("DPO's own scores are named preference/..., so give tasks.preference another name.")
    for name, task in config.tasks.items() if config.train.objective == "grpo" else ():
        if not task.metrics and type(task).reward is Task.reward:
            raise UserError(
                f"{asked} needs a reward, and tasks.{name} has no metric. Switch one on, such as "
                f"exact_match, or define {type(task).__name__}.reward."
            )


def held_out_pairs(config: Config, base: BaseModel, splits: Splits) -> dict[str, Corpus]:
    """Under DPO, those of each task that has any."""
    if config.train.objective != "dpo":
        return {}
    corpora = {name: pairs_of(split, base.example_encoder).corpus() for name, (_, split) in splits.items()}
    return {name: corpus for name, corpus in corpora.items() if corpus}


def choose_metric(config: Config, base: BaseModel, validation: Splits) -> str:
    more = PREFERENCE_SCORES if held_out_pairs(config, base, validation) else ()
    return ranking_metric(config.checkpoint.metric, validation, config.evaluation.passkeys, more)


def shares_prefixes(config: Config, adapted: AdaptedModel) -> bool:
    """Whether examples are packed as prefix trees. A RoPE that varies with length leaves nothing to share."""
    base, longest = adapted.base, config.model.max_length + adapted.adapter.prefix_length
    can_share = base.architecture.is_causal and not base.declared_spec.rope.depends_on_length(longest)
    return can_share and config.data.packing == "tree"


def describe_model(config: Config, adapted: AdaptedModel) -> None:
    summaries.describe_runtime(config.model.name, adapted.runtime)
    summaries.describe_base(adapted.base)
    wants_trees = config.data.packing == "tree" and adapted.base.architecture.is_causal
    if wants_trees and not shares_prefixes(config, adapted):
        terminal.say("This RoPE depends on each example's length, so examples share no prefixes.")


def training_packing(config: Config, adapted: AdaptedModel) -> Packing:
    packing = Packing.of(config.data, config.row_length, can_share=shares_prefixes(config, adapted))
    return dataclasses.replace(packing, trims_targets=not adapted.base.architecture.is_causal)


def evaluation_packing(config: Config, adapted: AdaptedModel) -> Packing:
    """Packing with larger trees and rows, since sharing cannot change a score and no activations are kept."""
    if shares_prefixes(config, adapted):
        return Packing(2 * config.row_length, tree_size=config.row_length)
    return training_packing(config, adapted)


def with_tree_size(config: Config, train: Splits, earlier: Mapping[str, Any] | None = None) -> Config:
    """Replaces `data.max_examples_per_tree=auto`: by the size that the `earlier` run recorded, if any."""
    if config.data.max_examples_per_tree != "auto":
        return config
    if earlier:
        size = earlier["data"]["max_examples_per_tree"]
        terminal.say(f"Keeping data.max_examples_per_tree={size}, with which this run began.")
    else:
        corpus = Corpus([split.folder for _, split in train.values()])
        sequences: Sequence[TokenSequence] = (
            Pairs(corpus, shares=True) if config.train.objective == "dpo" else corpus
        )
        if len(sequences) > windows.LARGE:
            sequences = windows.typical_window(sequences, _key_of(sequences, train))
        size = choose_tree_size(sequences, config.row_length, config.train.rows_per_step)
        if config.train.objective == "grpo":
            size = max(config.grpo.generation_batch_size // config.grpo.num_generations // TREES_IN_A_STEP, 1)
        terminal.say(f"Chose data.max_examples_per_tree={size}")
    return dataclasses.replace(config, data=dataclasses.replace(config.data, max_examples_per_tree=size))


def _key_of(sequences: Sequence[TokenSequence], train: Splits) -> Any:
    """Names the train splits' sequences in the cache."""
    return [
        [split.folder.name for _, split in train.values()],
        isinstance(sequences, Pairs) and [sequences.shares],
    ]


def plan_stream(config: Config, adapted: AdaptedModel, train: Splits, rules: int = DATA_RULES) -> Stream:
    """Plans which examples go into which row of which step."""
    for name, (task, split) in train.items():
        if not split.corpus():
            source = f"tasks.{name}.path={task.path}" if task.path else f"tasks.{name}"
            causes = "; ".join(f"{count:,} {note}" for note, count in split.notes.items() if count)
            raise UserError(
                f"{source} has no training example ({causes or 'it is empty'}). "
                "Check the data, and model.max_length."
            )
    sequences: Sequence[TokenSequence] = Corpus([split.folder for _, split in train.values()])
    sizes = [len(split.corpus()) for _, split in train.values()]
    packing, keys, objective = training_packing(config, adapted), config.train, config.train.objective
    if objective == "dpo":
        sequences = Pairs(sequences, shares_prefixes(config, adapted))
        packing, sizes = sequences.packing(packing), [size // 2 for size in sizes]
    if objective == "grpo":  # To the planner a step's prompts are one row. Real rows wait for the answers.
        prompts = config.grpo.generation_batch_size // config.grpo.num_generations
        packing, keys = (
            Packing(sys.maxsize, packing.tree_size, prompts),
            dataclasses.replace(keys, rows_per_step=1),
        )
    weights = {name: task.weight for name, (task, _) in train.items()}
    counts = epoch_counts(sizes, weights, config.data.temperature)
    mixture = Mixture(sizes, counts, bool(adapted.adapter.tasks))
    seed = config.seed if config.data.shuffle else None
    stream = Stream(sequences, packing, keys, seed, mixture, _key_of(sequences, train) if rules > 1 else None)
    summaries.describe_mixture(list(train), mixture)
    if objective == "grpo":
        terminal.say(f"{stream.steps:,} steps of {prompts} prompts x {config.grpo.num_generations} answers")
    elif not adapted.adapter.marker:
        summaries.describe_stream(stream)
    summaries.describe_warmup(config.optimizer, stream.steps)
    return stream


def make_generator(
    config: Config, adapted: AdaptedModel, limit: int, *, greedy: bool = False, model: Model | None = None
) -> BaseGenerator:
    """A generator of answers of up to `limit` tokens. It follows the `evaluation` keys unless `greedy`."""
    base, keys = adapted.base, config.evaluation
    sampling = Sampling() if greedy else Sampling(keys.temperature, keys.top_p, keys.samples, config.seed)
    packing = dataclasses.replace(evaluation_packing(config, adapted), row_length=config.model.max_length)
    chat = base.example_encoder.chat
    stops = base.stop_tokens(chat.terminator, chat.call_terminator)
    return base.architecture.generator(model or adapted.model, packing, limit, stops, sampling, keys.beams)


def make_evaluator(
    config: Config, adapted: AdaptedModel, splits: Splits, model: Model | None = None
) -> Evaluator:
    """`model` replaces the adapted one, to compile for other devices."""
    keys, max_length, model = config.evaluation, config.model.max_length, model or adapted.model
    return Evaluator(
        model=model,
        splits=splits,
        prefixes={name: adapted.prefix_index(name) for name in splits},
        chat=adapted.base.example_encoder.chat,
        packing=evaluation_packing(config, adapted),
        generator=make_generator(config, adapted, keys.max_new_tokens, model=model),
        max_length=max_length,
        positions=keys.positions,
        passkeys=passkey.make_passkeys(adapted.base.tokenizer, keys.passkeys, max_length),
        passkey_generator=make_generator(config, adapted, passkey.ANSWER_TOKENS, greedy=True, model=model),
    )
