"""How runs or evaluations differ: in their keys, their scores, and the questions that they get right."""

import pkgutil
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxft.config.keys import Config, field_defaults
from jaxft.config.loading import flatten, to_json
from jaxft.errors import UserError
from jaxft.runs import intervals
from jaxft.runs.folder import RunFolder
from jaxft.runs.metrics_log import Line, read_lines
from jaxft.system import storage

_NO_KEYS = ("run.", "format_version", "output_dir")


class Scored:
    """The folder of a finished run, or of an evaluation."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, RunFolder(storage.locate(name))
        with storage.reaching(self._folder.path):
            results = storage.read_json(self._folder.results) if self._folder.results.exists() else None
            settings = flatten(self._folder.settings())
        if not (isinstance(results, dict) and "step" in results):
            raise UserError(
                f"{name} has no results.json. Give the folder of a finished run, or of an evaluation."
            )
        self.step = results["step"]
        self.keys = {key: value for key, value in settings.items() if not key.startswith(_NO_KEYS)}
        self.scores = {
            key: value
            for key, value in results.items()
            if key.count("/") == 1 and not key.startswith(("train/", "export/"))
        }

    def answers(self, task: str) -> dict[tuple[str, int], Line]:
        """By what was asked, so that another order or `evaluation.limit` pairs the same questions."""
        seen, found = Counter[str](), {}
        for line in read_lines(self._folder.predictions / f"{task}-{self.step}.jsonl"):
            # Not by database, which has another name as a dump or a copy.
            fields = ("question",) if "question" in line else ("prompt", "reference")
            seen[asked := repr([line.get(field) for field in fields])] += 1
            found[asked, seen[asked]] = line
        return found


def compare(runs: Sequence[Scored]) -> dict[str, Any]:
    """Each list has an entry for each run. Changes are from the first run."""
    recorded = [run for run in runs if run.keys]
    # A key that an earlier release lacked was at its default there.
    defaults = {name: value for run in recorded for name, value in _defaults(run.keys).items()}
    for run in recorded:
        tasks_of_run = tuple(name.removesuffix("task") for name in run.keys if name.endswith(".task"))
        run.keys |= {
            name: value
            for name, value in defaults.items()
            if name not in run.keys and (not name.startswith("tasks.") or name.startswith(tasks_of_run))
        }
    names = dict.fromkeys(name for run in recorded for name in run.keys if not name.startswith(_NO_KEYS))
    keys = {
        name: [run.keys.get(name) for run in runs]
        for name in names
        if any(run.keys.get(name) != recorded[0].keys.get(name) for run in recorded)
    }
    scores, tasks = {}, dict[str, list[dict[tuple[str, int], Line]]]()
    for name in dict.fromkeys(name for run in runs for name in run.scores):
        task, _, metric = name.partition("/")
        answers = tasks[task] = tasks.get(task) or [run.answers(task) for run in runs]
        own = [
            {asked: line for asked, line in each.items() if isinstance(line.get(metric), int | float)}
            for each in answers
        ]
        scores[name] = [
            {
                "value": run.scores.get(name),
                "interval": intervals.of_mean([line[metric] for line in lines.values()]) if lines else None,
                "change": _change(own[0], lines, metric) if place else None,
            }
            for place, (run, lines) in enumerate(zip(runs, own, strict=True))
        ]
    return {
        "runs": [run.name for run in runs],
        "steps": [run.step for run in runs],
        "keys": keys,
        "scores": scores,
    }


def _defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Of the config, and of its shipped tasks. A user's is not imported, which would run its code."""
    found = flatten(to_json(Config()))
    for name, value in keys.items():
        if name.endswith(".task") and re.fullmatch(r"jaxft\.tasks\.\w+:\w+", str(value)):
            found |= flatten(field_defaults(pkgutil.resolve_name(value)), name.removesuffix("task"))
    return found


def _change(first: dict[Any, Line], other: dict[Any, Line], metric: str) -> dict[str, Any] | None:
    if not (shared := [asked for asked in first if asked in other]):
        return None
    before, after = ([lines[asked][metric] for asked in shared] for lines in (first, other))

    def moved(sign: int) -> list[dict[str, Any]]:
        lines = (
            other[asked]
            for asked, old, new in zip(shared, before, after, strict=True)
            if sign * (new - old) > 0
        )
        return [
            {
                "question": each.get("question") or each.get("prompt") or each.get("reference"),
                "prediction": each["prediction"],
            }
            for each in lines
        ]

    return {
        "questions": len(shared),
        "mean": statistics.fmean(after) - statistics.fmean(before),
        "interval": intervals.of_change(before, after),
        "gained": moved(1),
        "lost": moved(-1),
    }
