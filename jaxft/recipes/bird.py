"""LoRA for text-to-SQL on BIRD, scored by executing the SQL.

python -m jaxft.train --config configs/bird.py
    SmolLM2-135M-Instruct on the embedded sample. Any CPU; docs/tutorial.md walks through it.

jaxft download-bird data/bird
python -m jaxft.train --config configs/bird.py:small
    Granite 4.0 350M on BIRD, for a laptop or a free GPU.

python -m jaxft.train --config configs/bird.py:grpo --config.adapter.load_from=runs/bird-HASH
    An example of GRPO: goes on from a run of `small`, with rewards from executing its own answers. It has
    not been shown to raise that run's score: see docs/results.md.

python -m jaxft.train --config configs/bird.py:full
python -m jaxft.evaluate --run runs/bird-HASH --split test
    Qwen2.5-Coder-7B-Instruct on all of BIRD, for an 80 GB GPU or a TPU slice. Checkpoints are chosen on
    held-out train databases; the last command scores the chosen one on dev. It has not been run.

python -m jaxft.train --config configs/bird.py:24gb
    The same for one GPU of 24 GB, with the base in 4 bits (QLoRA).

python -m jaxft.train --config configs/bird.py:fast
    As `full`, but each schema is computed only once. That can cost quality, and the adapter cannot be
    merged: see docs/sharing.md.
"""

from ml_collections import ConfigDict

from jaxft.config import default_config, task_config
from jaxft.errors import UserError
from jaxft.tasks.bird import BirdTask


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    config.tasks.bird = task_config(BirdTask)
    if variant == "":
        config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config.model.remat = "dots"
        config.data.max_examples_per_tree = 16  # The sample has few databases to mix, and validates on them.
        config.optimizer.learning_rate = 3e-3  # The tutorial's figures are of this rate and batch.
        config.optimizer.schedule = "linear"
        config.train.rows_per_step = 1
        config.evaluation.max_new_tokens = 128
        config.checkpoint.every = 10
    elif variant in ("small", "grpo"):
        _small(config)
        if variant == "grpo":
            _with_grpo(config)
    elif variant in ("full", "24gb", "fast"):
        config.model.name = "Qwen/Qwen2.5-Coder-7B-Instruct"
        config.model.max_length = 8192
        if variant == "24gb":
            config.model.quantize = "nf4"
        if variant == "fast":
            config.adapter.starts_at = "auto"
        config.data.max_examples_per_tree = "auto"
        config.tasks.bird.path = "data/bird"
        config.tasks.bird.descriptions = True
        config.tasks.bird.holdout_databases = 5
        config.adapter.targets = "all-linear"
        config.train.rows_per_step = 8  # Room for 8 trees with long schemas: see docs/sharing.md.
        config.train.epochs = 3
        config.evaluation.every = 25
        config.evaluation.max_new_tokens = 384
        config.checkpoint.every = 25
    else:
        raise UserError(
            f"The bird recipe has no variant {variant!r}. "
            "Leave it out, or use small, grpo, full, fast or 24gb."
        )
    return config


def use_granite(config: ConfigDict) -> None:
    """The model, prompt and form of answer that `small` shares with the `database` recipe."""
    config.model.name = "ibm-granite/granite-4.0-350m"
    config.tasks.bird.matched_values = 4
    config.tasks.bird.table_names = True
    config.tasks.bird.one_spelling = True
    config.adapter.targets = "all-linear"
    config.optimizer.schedule = "linear"
    config.evaluation.max_new_tokens = 192
    config.checkpoint.every = 25


def _small(config: ConfigDict) -> None:
    use_granite(config)
    config.tasks.bird.path = "data/bird"
    config.tasks.bird.matched_names = 8
    config.tasks.bird.holdout_databases = 1
    config.tasks.bird.constrain = True  # Its scores rest on it, so a model that cannot have it is refused.
    config.data.max_examples_per_tree = 16


def _with_grpo(config: ConfigDict) -> None:
    config.train.objective = "grpo"
    config.grpo.temperature = 0.8
    config.grpo.scale_rewards = "none"  # Scaled by its group, a query that merely runs counts as a right one.
    config.grpo.beta = 0.001
    config.grpo.max_completion_length = 128
    config.data.max_examples_per_tree = 4
    config.optimizer.learning_rate = 1e-4  # docs/results.md has the scores of these settings.
    config.optimizer.schedule = "constant"
    config.optimizer.warmup_steps = 0
    config.train.rows_per_step = 1
    config.evaluation.every = 25
