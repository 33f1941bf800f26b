"""A model that is ready to answer."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from jaxft import settings, storage
from jaxft.decoding.generator import BaseGenerator
from jaxft.errors import UserError, suggest
from jaxft.job import Job
from jaxft.models.base import Weights
from jaxft.tasks.bird import BirdTask, QueryResult
from jaxft.training import state
from jaxft.training.run_folder import RunFolder

Prompt = str | Sequence[Mapping[str, Any]]
"""A user's turn, or a conversation of `{"role": ..., "content": ...}` turns."""


class LoadedModel:
    """What `jaxft.api.load` returns. Decoding follows the `evaluation` keys."""

    def __init__(
        self,
        model: str | None,
        run: str | None,
        checkpoint: str,
        task: str | None,
        keys: Mapping[str, Any],
        *,
        lazy: bool = False,
    ) -> None:
        """If `lazy`, the weights wait for the first prompt, so that a bad one is refused at once."""
        self._run, self._checkpoint = RunFolder(storage.locate(run)) if run else None, checkpoint
        self._job = job = (
            Job.from_run(self._run, keys) if self._run else Job(settings.resolve({"model.name": model}, keys))
        )
        tasks = job.config.tasks
        if task and task not in tasks:
            raise UserError(f"{task} is not a task of this run. {suggest(task, tasks)}")
        if len(job.prefix_names) > 1 and not task:
            raise UserError(
                "Each task has its own prefix. Choose one with --task or task=: "
                + ", ".join(job.prefix_names)
            )
        chosen = [tasks[task]] if task else tasks.values()
        self._sql_task = next((each for each in chosen if isinstance(each, BirdTask)), BirdTask())
        self._prefix = job.prefix_index(task)
        if not lazy:
            self._weights  # noqa: B018 - a live run may delete the checkpoint later

    @overload
    def generate(self, prompts: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Sequence[Prompt]) -> list[str]: ...
    def generate(self, prompts: str | Sequence[Prompt]) -> str | list[str]:
        """The answer to one text, or to each of a list of prompts, which share their common prefixes."""
        if isinstance(prompts, str):
            return self.generate([prompts])[0]
        return [answers[0] for answers in self.sample(prompts)]

    def sample(self, prompts: Sequence[Prompt]) -> list[list[str]]:
        """For each prompt, its `evaluation.samples` answers."""
        if isinstance(prompts, str):
            raise UserError("sample takes a list of prompts. Put the text in one.")
        encoded, tokenizer = [self._encode(prompt) for prompt in prompts], self._job.base.tokenizer
        return [
            [tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in samples]
            for samples in self._generator.sample(self._weights, encoded, prefix=self._prefix)
        ]

    def ask(
        self, database: str | os.PathLike[str], question: str, evidence: str = "", *, rows: int = 20
    ) -> QueryResult:
        """Writes SQL for a SQLite file and runs it read-only. The result holds its first `rows` rows."""
        task, context = self._sql_task, self._job.encoder.context(self._job.config.evaluation.max_new_tokens)
        example = task.ask(Path(database), question, evidence, context)
        (answers,) = self.sample([example.messages])
        return task.run(example, task.vote(example, answers), rows)

    @functools.cached_property
    def _generator(self) -> BaseGenerator:
        return self._job.generator(self._job.config.evaluation.max_new_tokens)

    @functools.cached_property
    def _weights(self) -> Weights:
        job = self._job
        trainable = (
            job.read_checkpoint(self._run, self._checkpoint)[1].trainable
            if self._run
            else job.initial_trainable()
        )
        return state.load_frozen(job.base, job.model) | trainable

    @property
    def _takes_turns(self) -> bool:
        """Otherwise a text is continued as it is."""
        job = self._job
        return bool(
            job.base.tokenizer.chat_template
            or job.base.declared_spec.encoder_layers
            or (job.record and job.record["terminator"] is not None)
            or any((folder / "chat_template.jinja").exists() for folder in job.tuning.folders)
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        job = self._job
        if isinstance(prompt, str) and not self._takes_turns:
            ids = job.base.tokenizer.encode(prompt)
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if not turns or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
                raise UserError(
                    f"{prompt!r:.80} is no prompt. Give a list of prompts, each a text or a list of turns."
                )
            (ids,) = job.encoder.chat.prompts([turns])
        if not 0 < len(ids) <= job.config.model.max_length:
            raise UserError(
                f"The prompt has {len(ids):,} tokens. "
                f"It needs from 1 to model.max_length={job.config.model.max_length}."
            )
        return ids
