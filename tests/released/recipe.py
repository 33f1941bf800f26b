"""The config of the stored runs. Like them, it must keep working unchanged."""

from jaxft.config import default_config, task_config
from jaxft.tasks.sft import SftTask


def get_config():
    config = default_config()
    config.model.name = "model"
    config.model.max_length = 64
    config.adapter.rank = 4
    config.tasks.words = task_config(SftTask, path="words.jsonl", holdout=0.25, exact_match=True)
    config.optimizer.learning_rate = 1e-2
    config.optimizer.schedule = "constant"
    config.train.rows_per_step = 2
    config.train.steps = 4
    config.evaluation.every = 4
    config.evaluation.max_new_tokens = 6
    return config
