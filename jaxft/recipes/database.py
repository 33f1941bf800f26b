"""Teaches Granite 4.0 350M your own database, from questions that jaxft writes and any of your own.

jaxft train --config database --config.tasks.bird.database=shop.sqlite
    Needs no questions. The database may also be a DuckDB file or a PostgreSQL URL.

jaxft train --config database --config.tasks.bird.path=shop
    A folder with a table of your questions and their SQLite file. They are trained with more weight, and
    some are held out to validate on.

jaxft train --config database --config.tasks.bird.database=shop.sqlite --config.adapter.load_from=RUN
    Goes on from a run. If that was on the same database, it writes more of what that run got wrong.
"""

from ml_collections import ConfigDict

from jaxft.config import default_config, task_config
from jaxft.errors import UserError
from jaxft.recipes.bird import use_granite
from jaxft.tasks.bird import BirdTask


def get_config(variant: str = "") -> ConfigDict:
    if variant:
        raise UserError(f"The database recipe has no variant {variant!r}. Leave it out.")
    config = default_config()
    config.tasks.bird = task_config(BirdTask, written="auto")
    use_granite(config)
    config.model.max_length = 4096  # A schema of 3,500 tokens is shown whole.
    config.data.max_examples_per_tree = 256  # There is one schema, and one copy of it serves a whole row.
    config.optimizer.learning_rate = 5e-4  # docs/results.md has the scores of this rate.
    config.evaluation.limit = 100
    return config
