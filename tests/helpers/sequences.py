"""Random token sequences."""

import numpy as np

from jaxft.config.keys import TrainConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.rows import Packing
from jaxft.data.stream import Stream
from jaxft.training.objectives.supervised import SupervisedProcedure

VOCABULARY = 112


def sequence(ids, trained_from=1):
    return TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) >= trained_from)


def random_ids(length, seed=0):
    return np.random.default_rng(seed).integers(4, VOCABULARY, length).tolist()


def random_family(generator, count, longest=24, alphabet=VOCABULARY):
    """Sequences that branch off each other anywhere, among them duplicates and prefixes of one another."""
    sequences = []
    for _ in range(count):
        parent = sequences[generator.integers(len(sequences))].ids.tolist() if sequences else []
        ids = parent[: generator.integers(len(parent) + 1)] if generator.random() < 0.8 else parent
        extra = generator.integers(longest - len(ids) + 1) if generator.random() < 0.8 else 0
        ids = ids + generator.integers(0, alphabet, max(extra, 2 - len(ids))).tolist()
        sequences.append(sequence(ids, generator.integers(1, len(ids))))
    return sequences


def supervised_procedure(row_length, target_length=None):
    stream = Stream([sequence([4, 5])], Packing(row_length, 1), TrainConfig(), seed=None)
    stream.target_length = target_length or row_length
    return SupervisedProcedure(stream)
