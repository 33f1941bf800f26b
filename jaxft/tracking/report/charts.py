"""Curves as SVG images. They hold numbers only: the page writes, and escapes, every name."""

import base64
import dataclasses
import io
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxft.runs.metrics_log import Line, measures

Points = list[tuple[float, float]]

_COLOURS = ("#2f7ed8", "#e07b1a", "#1f9e6e", "#c9457f", "#8762d1", "#a08a1e", "#1aa3b8", "#d1453b")
_MOST_POINTS = 400
_MOST_MARKERS = 30
_MOST_SCORE_CHARTS = 24
# Title and unit.
_TRAINING = {
    "train/gradient_norm": ("Gradient norm", 1),
    "train/learning_rate": ("Learning rate", 1),
    "train/examples_per_second": ("Examples per second", 1),
    "train/tokens_per_second": ("Tokens per second", 1),
    "train/model_flops_utilisation": ("Model FLOPs utilisation (%)", 1),
    "train/peak_memory_bytes": ("Peak memory (GiB)", 2**30),
}
# One grey suits both a light and a dark page.
_STYLE = {
    "svg.hashsalt": "jaxft",
    "font.size": 9,
    "axes.grid": True,
    "axes.edgecolor": "#858b94",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "axes.grid.axis": "y",
    "grid.color": "#858b94",
    "grid.alpha": 0.25,
    "xtick.color": "#777d87",
    "ytick.color": "#777d87",
    "ytick.left": False,
}


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    colours: Mapping[str, str]
    """Each curve's colour, by its name."""
    image: str
    """The SVG, as a data URL."""


def make_charts(lines: Sequence[Line], exported: int) -> list[Chart]:
    """Charts of the losses, of each score with all the tasks that have it, then of the training metrics."""
    curves: dict[str, Points] = {}
    for line in lines:
        for name, value in measures(line).items():
            curves.setdefault(name, []).append((line["step"], value))
    groups: dict[str, dict[str, Points]] = {"loss": {}}
    for name in sorted(curves, key=lambda name: name != "train/loss"):
        metric = name.partition("/")[2]
        if metric == "loss" or not (
            name.startswith("train/") or "/" in metric or metric in ("examples", "constrained")
        ):
            groups.setdefault(metric, {})[name] = curves[name]
    titled = [(_title(metric), group) for metric, group in groups.items() if group]
    titled = titled[:_MOST_SCORE_CHARTS] + [
        (title, {name: [(step, value / unit) for step, value in curves[name]]})
        for name, (title, unit) in _TRAINING.items()
        if name in curves
    ]
    return [_draw(title, group, exported) for title, group in titled]


def _title(metric: str) -> str:
    words = metric.replace("_", " ").replace(" f1", " F1")
    return words[:1].upper() + words[1:]


def thin(points: Points) -> np.ndarray:
    """Averages neighbours, to [at most _MOST_POINTS, 2]. A stretch with no finite value leaves a gap."""
    table = np.ma.masked_invalid(np.array(points, float))
    size = math.ceil(len(table) / _MOST_POINTS)
    if size > 1:
        table = np.ma.stack([table[first : first + size].mean(0) for first in range(0, len(table), size)])
    return table.filled(np.nan)


def _draw(title: str, curves: Mapping[str, Points], exported: int) -> Chart:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It announces building its cache of fonts.
    from matplotlib import figure, style, ticker

    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(curves)}
    image = io.BytesIO()
    with style.context(["default", _STYLE]):
        canvas = figure.Figure(figsize=(3.8, 2.2))
        axes = canvas.add_axes((0.15, 0.12, 0.81, 0.8))
        axes.axvline(exported, color="#858b94", linestyle=":", linewidth=1)
        for name, points in curves.items():
            marker = "o" if len(points) <= _MOST_MARKERS else ""
            axes.plot(*thin(points).T, color=colours[name], linewidth=1.3, marker=marker, markersize=3.5)
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        canvas.savefig(image, format="svg", transparent=True, metadata={"Date": None})
    return Chart(title, colours, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())
