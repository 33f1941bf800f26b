"""From a config to its tasks' data, the batches of training, and what generates and scores answers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxft.adapters.adapted import AdaptedModel
from jaxft.config import Config
from jaxft.data.corpus import Corpus
from jaxft.data.encode import Split, Splits
from jaxft.data.marker import Marker
from jaxft.data.rows import Packing, choose_tree_size
from jaxft.data.stream import Mixture, Stream, epoch_counts
from jaxft.decoding.generator import BaseGenerator
from jaxft.decoding.sampling import Sampling
from jaxft.errors import UserError
from jaxft.evaluation import passkey
from jaxft.evaluation.evaluator import Evaluator
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model
from jaxft.system import terminal
from jaxft.tracking import summaries


def read_splits(config: Config, base: BaseModel, *names: str, marker: Marker | None = None) -> list[Splits]:
    """For each name, the split of that name, tokenised, of each task that has one.

    The train split, which comes first, settles the template for the others and for the export. With a
    `marker`, each sequence is checked for it.
    """
    if not config.tasks:
        raise UserError("The config has no task. Set config.tasks.NAME = task_config(YourTask).")
    encoder, keys = base.example_encoder, config.evaluation
    limits: dict[str, Any] = {"max_new_tokens": keys.max_new_tokens, "limit": keys.limit}

    def read(name: str) -> dict[str, Split]:
        options = {} if name == "train" else limits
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
            if split.conversations or split.corpus() or name == "train":
                summaries.describe_split(task_name, name, split)
                kept[name][task_name] = task, split
            elif name == "validation" and task.validation_path:
                terminal.warn(f"tasks.{task_name}.validation_path={task.validation_path} has no example.")
    return list(kept.values())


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
        size = choose_tree_size(corpus, config.row_length, config.train.rows_per_step)
        terminal.say(f"Chose data.max_examples_per_tree={size}")
    return dataclasses.replace(config, data=dataclasses.replace(config.data, max_examples_per_tree=size))


def plan_stream(config: Config, adapted: AdaptedModel, train: Splits) -> Stream:
    """Plans which examples go into which row of which step."""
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
    counts = epoch_counts(sizes, weights, config.data.temperature)
    mixture = Mixture(sizes, counts, bool(adapted.adapter.tasks))
    seed = config.seed if config.data.shuffle else None
    stream = Stream(corpus, training_packing(config, adapted), config.train, seed, mixture)
    summaries.describe_mixture(list(train), mixture)
    if not adapted.adapter.marker:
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
