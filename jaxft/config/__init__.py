"""A run's settings: the keys and their defaults, and how files and flags set them."""

from jaxft.config.keys import *  # noqa: F403 - config files import `default_config` and `task_config` from here
