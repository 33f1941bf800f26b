"""A model that is ready to answer."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

from jaxft.commands import data_setup, model_setup
from jaxft.config import loading
from jaxft.data.marker import Marker
from jaxft.decoding.constraint import Constraints
from jaxft.decoding.generator import BaseGenerator
from jaxft.errors import UserError, suggest
from jaxft.exports import prompt_settings
from jaxft.hf import peft_folder
from jaxft.hf.hub import find_model
from jaxft.models.base import Weights
from jaxft.runs.folder import RunFolder
from jaxft.sql.execution import QueryResult
from jaxft.system import storage
from jaxft.tasks.base import AsksDatabases, Example, Rules

Prompt = str | Sequence[Mapping[str, Any]]
"""A user's turn, or a conversation of `{"role": ..., "content": ...}` turns."""


def _prompt_settings(model: str, revision: str) -> dict[str, Any]:
    return prompt_settings.read(peft_folder.search(model) or find_model(model, revision).folder)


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
        """If `lazy`, the weights load only at the first prompt, so that a bad prompt is refused at once."""
        self._run, self._checkpoint = RunFolder(storage.locate(run)) if run else None, checkpoint
        # Without a task that knows databases, `ask` takes the shipped one, with any export's settings.
        has_own = self._run and "bird" in self._run.existing_record()["tasks"]
        keys = {**(_prompt_settings(model, keys.get("model.revision", "")) if model else {}), **keys}
        for_sql = {name: keys[name] for name in keys if name.startswith("tasks.bird.") and not has_own}
        self._sql_recipe = loading.load_config("bird", for_sql)[1]
        keys = {name: keys[name] for name in keys if name not in for_sql}
        if self._run:
            self._config, self._adapted = model_setup.open_run(self._run, keys, checks_base=False)
        else:
            self._config, self._adapted = model_setup.open_model(loading.resolve({"model.name": model}, keys))
        self._base, tasks, own_prefixes = self._adapted.base, self._config.tasks, self._adapted.adapter.tasks
        if task and task not in tasks:
            raise UserError(f"{task} is not a task of this run. {suggest(task, tasks)}")
        if len(own_prefixes) > 1 and not task:
            raise UserError(
                "Each task has its own prefix. Choose one with --task or task=: " + ", ".join(own_prefixes)
            )
        self._tasks = [tasks[task]] if task else list(tasks.values())
        self._prefix = self._adapted.prefix_index(task)
        if not lazy:
            self._loaded  # noqa: B018 - a live run may delete the checkpoint later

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
        """For each prompt, its `evaluation.samples` answers. Each call draws new ones."""
        if isinstance(prompts, str):
            raise UserError("sample takes a list of prompts. Put the text in one.")
        return self._sample(prompts)

    def _sample(self, prompts: Sequence[Prompt], rules: Sequence[Rules | None] = ()) -> list[list[str]]:
        encoded, chat = [self._encode(prompt) for prompt in prompts], self._base.example_encoder.chat
        weights, marker = self._loaded
        starts = list(map(self._constraints.start, rules, encoded))
        found = self._generator.sample_within(
            weights, marker.mark(encoded) if marker else encoded, starts, prefix=self._prefix
        )
        return [
            [chat.answer_text(ids, prompt) for ids in samples]
            for prompt, samples in zip(encoded, found, strict=True)
        ]

    def ask(
        self, database: str | os.PathLike[str], question: str, evidence: str = "", *, rows: int = 20
    ) -> QueryResult:
        """Writes SQL for a database and runs it read-only. The result holds its first `rows` rows."""
        task, example = self._question(database, question, evidence)
        (answers,) = self._sample([example.messages], [task.decoding_rules(example)])
        return task.run(example, task.vote(example, answers), rows)

    def prompt(
        self, database: str | os.PathLike[str], question: str, evidence: str = ""
    ) -> list[dict[str, str]]:
        """The messages that `ask` gives the model, with the text of any control token escaped."""
        messages = self._question(database, question, evidence)[1].messages
        return list(self._base.example_encoder.chat.control.escaped(messages))

    def _question(self, database: object, question: str, evidence: str) -> tuple[AsksDatabases, Example]:
        context = self._base.example_encoder.context(self._config.evaluation.max_new_tokens)
        tasks: list[object] = [*self._tasks, *self._sql_recipe.tasks.values()]
        task = next(each for each in tasks if isinstance(each, AsksDatabases))
        return task, task.ask(str(database), question, evidence, context)

    @functools.cached_property
    def _generator(self) -> BaseGenerator:
        return data_setup.make_generator(self._config, self._adapted, self._config.evaluation.max_new_tokens)

    @functools.cached_property
    def _constraints(self) -> Constraints:
        chat, size = self._base.example_encoder.chat, self._adapted.model.spec.vocabulary
        return Constraints(chat, size, self._generator.stop_tokens)

    @functools.cached_property
    def _loaded(self) -> tuple[Weights, Marker | None]:
        """The weights, and where in a prompt their adapter starts to act."""
        if self._run:
            model_setup.check_base(self._run, self._base)
            _, tuned = model_setup.read_checkpoint(self._adapted, self._run, self._checkpoint)
            trainable, adapter = tuned.trainable, tuned.adapter
        else:
            trainable, adapter = self._adapted.initial_trainable(self._config.seed), self._adapted.adapter
        return self._adapted.load_frozen() | trainable, adapter.marker

    @functools.cached_property
    def _is_chat_model(self) -> bool:
        """Whether a text prompt is wrapped as a user's turn. Otherwise it is continued as it is."""
        return bool(
            self._base.tokenizer.chat_template
            or not self._base.architecture.is_causal
            or (self._run and self._run.existing_record()["run"]["terminator"] is not None)
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and not self._is_chat_model:
            ids = self._base.tokenizer.encode(prompt)
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if not turns or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
                raise UserError(
                    f"{prompt!r:.80} is no prompt. Give a list of prompts, each a text or a list of turns."
                )
            (ids,) = self._base.example_encoder.chat.prompts([turns])
        if not 0 < len(ids) <= self._config.model.max_length:
            raise UserError(
                f"The prompt has {len(ids):,} tokens. "
                f"It needs from 1 to model.max_length={self._config.model.max_length}."
            )
        return ids
