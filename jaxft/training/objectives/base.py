"""What an objective owns: its examples, their order in steps, its loss and its held-out scores."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from jaxft.adapters.adapted import AdaptedModel
from jaxft.config import chosen
from jaxft.config.keys import Config, DataConfig, TrainConfig
from jaxft.data import windows
from jaxft.data.corpus import Corpus, TokenSequence, longest_length
from jaxft.data.encode import Split, Splits
from jaxft.data.rows import Packing, choose_tree_size
from jaxft.data.stream import Stream
from jaxft.evaluation.evaluator import Scorer
from jaxft.models.base import Weights
from jaxft.runs.history import History
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.training import defaults, settings
from jaxft.training.step import Procedure


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """The methods come in the order of a run. By default, each encoded sequence is one example."""

    config: Config
    adapted: AdaptedModel

    reads_pairs: ClassVar[bool] = False
    """Whether tasks are to give `Example.rejected`. An example is then two sequences of the corpus."""
    keeps_examples: ClassVar[bool] = False
    """Whether it needs the train split's conversations, and not only their tokens."""
    rate_share: ClassVar[float | None] = None
    """A fixed `share_of_rate`. None: that follows the batch."""

    @property
    def new_tokens(self) -> int:
        """The room that a training prompt must leave for a sampled answer."""
        return 0

    @property
    def uses_reference(self) -> bool:
        """Whether the loss needs the weights that the run began with."""
        return False

    def check(self) -> None:  # noqa: B027
        """Refuses a config that it cannot train."""

    def encode(self, split: Split) -> Split:
        """What it trains on, given a split that was encoded to learn its answers."""
        return split

    def sequences(self, train: Splits) -> Sequence[TokenSequence]:
        """One for each example, of the length that it takes in a row."""
        return Corpus([split.folder for _, split in train.values()])

    def cache_key(self, train: Splits) -> Any:
        """Names `sequences` in the cache."""
        return [split.folder.name for _, split in train.values()]

    def with_batch(self, train: Splits, examples: int) -> Self:
        """This objective with the batch that suits the `examples` of all epochs together."""
        config = self.config
        if config.data.max_examples_per_tree == "auto":  # That follows from the rows.
            size = DataConfig.max_examples_per_tree
            config = chosen.with_values(config, {"data.max_examples_per_tree": size})
        sequences = self.sequences(train)
        sample = self._typical(train)
        packing, _ = dataclasses.replace(self, config=config).layout(sequences)
        length = config.data.row_length
        if not length:
            length = defaults.row_length(sample, packing, examples, longest_length(sequences))
            packing = dataclasses.replace(packing, row_length=length or packing.row_length)
        rows = defaults.rows_per_step(sample, packing, examples)
        return self.with_keys({chosen.ROWS: rows, chosen.ROW_LENGTH: length})

    def share_of_rate(self, train: Splits, packing: Packing) -> float:
        """Its learning rate, as a share of supervised training's on a full batch."""
        if self.rate_share:
            return self.rate_share
        examples = defaults.examples_in_a_step(self._typical(train), packing, self.config.train.rows)
        return defaults.share_for_batch(examples)

    def with_keys(self, values: Mapping[str, object]) -> Self:
        return dataclasses.replace(self, config=chosen.with_values(self.config, values))

    def settled(self, train: Splits, began: Mapping[str, Any]) -> Self:
        """This objective with a value for each key that was `auto`.

        A run that goes on keeps the keys that it `began` with, which are given by their dotted names.
        """
        if self.config.data.max_examples_per_tree != "auto":
            return self
        size = began["data.max_examples_per_tree"] if began else self.tree_size(train)
        terminal.say(f"{'Keeping' if began else 'Chose'} data.max_examples_per_tree={size}")
        return self.with_keys({"data.max_examples_per_tree": size})

    def tree_size(self, train: Splits) -> int:
        return choose_tree_size(self._typical(train), self.config.row_length, self.config.train.rows)

    def _typical(self, train: Splits) -> Sequence[TokenSequence]:
        sequences = self.sequences(train)
        is_large = len(sequences) > windows.LARGE
        return windows.typical_window(sequences, self.cache_key(train)) if is_large else sequences

    def layout(self, sequences: Sequence[TokenSequence]) -> tuple[Packing, TrainConfig]:
        """How `sequences` fill rows, and how rows fill steps."""
        return settings.training_packing(self.config, self.adapted), self.config.train

    def describe(self, stream: Stream) -> None:
        summaries.describe_stream(stream)

    def score_names(self, validation: Splits) -> Sequence[str]:
        """The names of its own held-out scores."""
        return ()

    def scorer(self, validation: Splits, reference: Weights) -> Scorer | None:
        """What computes the scores of `score_names`, if there are any."""
        return None

    @abc.abstractmethod
    def procedure(self, train: Splits, stream: Stream, history: History) -> Procedure:
        """How the run takes its steps."""
