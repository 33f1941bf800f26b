"""Five steps over constant prefixes, and some answers. Tests also run it in a process with more devices."""

import dataclasses

import numpy as np
import tiny
from sequences import random_ids

from jaxft.commands import data_setup
from jaxft.runs.history import History
from jaxft.tasks import Task, Tokens
from jaxft.training import sizing, state
from jaxft.training.objectives import objective_of
from jaxft.training.optimizer import make_optimizer

MARKER = "Q:"
MARKER_IDS = tiny.make_tokenizer().encode(MARKER, add_special_tokens=False)
RATE = 3e-3


@dataclasses.dataclass(kw_only=True)
class Questions(Task):
    """Prefixes of unlike lengths. Some hold the marker too, and one is empty."""

    lengths: tuple[int, ...] = (0, 9, 40, 70)

    def examples(self, split, context):
        for number in range(60):
            length = self.lengths[number % len(self.lengths)]
            prefix = random_ids(length, length) + MARKER_IDS * (length == 40) + [5] * (length > 0)
            prompt = prefix + MARKER_IDS + random_ids(1 + number % 7, number)
            ids = prompt + [4 + token % 40 for token in random_ids(2 + number % 5, number + 100)]
            yield Tokens(ids, np.arange(len(ids)) >= len(prompt))


class Run:
    def __init__(self, folder, task=None, **keys):
        defaults = {"adapter__targets": "all-linear", "train__rows_per_step": 2, "train__steps": 5}
        self.job = job = tiny.make_job(folder, adapter__starts_at=MARKER, **defaults | keys)
        self.marker = job.adapted.adapter.marker
        config = dataclasses.replace(job.config, tasks={"questions": task or Questions()})
        objective = objective_of(config, job.adapted)
        (train,) = data_setup.read_splits(objective, "train")
        self.stream = data_setup.plan_stream(objective, train)
        self.procedure = objective.procedure(train, self.stream, History(""))
        self.constant = self.procedure.stream
        self.trainable, self.frozen = tiny.load_weights(job)

    def train(self):
        """Each step's loss and examples."""
        job, losses, examples = self.job, [], []
        current = state.initial_state(job.model, make_optimizer(job.config.optimizer), self.trainable)
        room = sizing.room_here(job.model)
        self.runner = self.procedure.start(
            *sizing.fit_here(job.config, job.model, self.procedure, room), room, {}
        )
        for done in range(self.stream.steps):
            data = self.runner.data(done)
            current, metrics = self.runner.step(current, self.frozen, data, np.float32(RATE), done)
            losses.append(metrics.loss.item())
            examples.append([self.stream.sequences[index] for index in data.examples])
        self.trainable = current.trainable
        return losses, examples

    @property
    def prompts(self):
        return [ids[~trained].tolist() for ids, trained in map(self.stream.sequences.__getitem__, range(8))]

    def answers(self):
        return self.job.generator(5)(self.frozen | self.trainable, self.marker.mark(self.prompts))
