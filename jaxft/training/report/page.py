"""Fills the page from a run folder's files."""

import dataclasses
import datetime
import re
from typing import Any

from jaxft import hosts, storage, terminal
from jaxft.training.metrics_log import Line, measures, read_lines
from jaxft.training.report.answers import Answers
from jaxft.training.report.charts import make_charts
from jaxft.training.reporting import format_number
from jaxft.training.run_folder import RunFolder

_MOST_CHARACTERS = 1500
# Control characters, halves of surrogate pairs, and the marks that reverse the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    scores: dict[str, tuple[float | None, float | None]]
    """Before and after, by metric."""
    answers: Answers


def write_report(folder: RunFolder, exported: int) -> None:
    """A failure costs only the report."""
    if not hosts.is_first():
        return
    try:
        folder.report.unlink(missing_ok=True)
        storage.write_text(folder.report, render(folder, exported))
    except Exception as error:
        terminal.warn(f"Could not write {folder.report} ({type(error).__name__}: {error}).")


def render(folder: RunFolder, exported: int) -> str:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": format_number, "clip": _clip}
    lines = folder.metrics.lines()
    last = lines[-1] if lines else {"step": exported, "seconds": 0}
    return pages.get_template("page.html").render(
        name=storage.absolute(folder.path).name,
        record=folder.existing_record(),
        exported=exported,
        steps=last["step"],
        duration=datetime.timedelta(seconds=round(last["seconds"])),
        charts=make_charts(lines, exported),
        sections=_sections(folder, lines, exported),
    )


def _sections(folder: RunFolder, lines: list[Line], exported: int) -> list[Section]:
    scored = {line["step"]: measures(line) for line in lines if "train/loss" not in line}
    before, after = scored.get(0, {}), scored.get(exported, {})
    tasks: dict[str, dict[str, tuple[float | None, float | None]]] = {}
    for name in after | before:
        task, _, metric = name.partition("/")
        absent = 0 if metric.startswith("failures/") else None  # A rare failure is listed only if it occurs.
        old, new = (scores.get(name, absent) if scores else None for scores in (before, after))
        tasks.setdefault(task, {})[metric] = old, new

    def predictions(task: str, step: int) -> list[Line]:
        return read_lines(folder.predictions / f"{task}-{step}.jsonl") if step in scored else []

    sections = []
    for task, scores in tasks.items():
        answers = Answers(predictions(task, 0), predictions(task, exported), scores)
        tabled = {
            f"{metric}/{group.name}"
            for breakdown in answers.breakdowns()
            for group in breakdown.groups
            for metric in group.means
        }
        names = sorted((name for name in scores if name not in tabled), key=lambda name: name == "examples")
        sections.append(Section(task, {name: scores[name] for name in names}, answers))
    return sections


def _clip(value: Any, most: int = _MOST_CHARACTERS) -> str:
    text = str(value)
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def _printable(value: Any) -> Any:
    return _UNPRINTABLE.sub("\ufffd", value) if type(value) is str else value
