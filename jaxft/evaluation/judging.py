"""From generated answers to predictions, their scores and their files."""

import concurrent.futures
import functools
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxft.devices import hosts
from jaxft.runs import intervals
from jaxft.runs.history import Scores
from jaxft.system import storage, terminal
from jaxft.tasks import Example, Score, Task

_RIGHT = "right_samples"


class Verdict(NamedTuple):
    prediction: str
    samples: Sequence[str]
    score: Score | None
    """None for an example without a reference."""


def judge(
    name: str, task: Task, examples: Sequence[Example], answers: Sequence[Sequence[str]]
) -> list[Verdict]:
    """Picks and scores each example's prediction. The hosts share the examples, so each is scored once."""

    def judge_one(example: Example, samples: Sequence[str]) -> list[Any]:
        prediction = task.vote(example, samples) if len(samples) > 1 else samples[0]
        if not (example.is_answered and task.metrics):
            return [prediction]
        score = task.score(example, prediction)
        details = dict(score.details)
        if len(samples) > 1:
            first = {
                text: task.score(example, text).values[task.metrics[0]] for text in {*samples} - {prediction}
            }
            first[prediction] = score.values[task.metrics[0]]
            if intervals.is_binary(first.values()):
                details[_RIGHT] = sum(bool(first[text]) for text in samples)
        return [prediction, {key: float(value) for key, value in score.values.items()}, details]

    host, host_count, own = jax.process_index(), jax.process_count(), []
    with (
        terminal.progress(f"{name}: scoring", len(examples[host::host_count])) as advance,
        concurrent.futures.ThreadPoolExecutor(min(hosts.own_cpus(), 16)) as pool,
    ):
        for result in pool.map(judge_one, examples[host::host_count], answers[host::host_count]):
            own.append(result)
            advance(1)
    shares, verdicts = hosts.gather(own), []
    for index, samples in enumerate(answers):
        prediction, *score = shares[index % host_count][index // host_count]
        verdicts.append(Verdict(prediction, samples, Score(*score) if score else None))
    return verdicts


def summarize(task: Task, examples: Sequence[Example], verdicts: Sequence[Verdict]) -> Scores:
    scored = [example for example, verdict in zip(examples, verdicts, strict=True) if verdict.score]
    scores, counts = (
        [each.score for each in verdicts if each.score],
        [len(e.samples) for e in verdicts if e.score],
    )
    if not scores:
        return {}
    summary, metric = dict(task.summarize(scored, scores)), task.metrics[0]
    # A task may summarise in its own way, to which this interval would not belong.
    if intervals.is_binary(values := [each.values[metric] for each in scores]) and math.isclose(
        summary.get(metric, math.nan), statistics.fmean(values)
    ):
        summary |= zip(intervals.names(metric), intervals.wilson(values), strict=True)
        rights = [
            e.details.get(_RIGHT, int(v > 0) if n == 1 else None)
            for e, v, n in zip(scores, values, counts, strict=True)
        ]
        if (most := max(counts)) > 1 and None not in rights:
            for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
                summary[f"pass@{k}"] = statistics.fmean(
                    map(functools.partial(intervals.pass_at, k), counts, rights)
                )
    return {metric: value if type(value) is int else float(value) for metric, value in summary.items()}


def write_predictions(
    place: storage.Place, stem: str, task: Task, examples: Sequence[Example], verdicts: Sequence[Verdict]
) -> None:
    text = ""
    for example, (prediction, samples, score) in zip(examples, verdicts, strict=True):
        line = {**example.info, "reference": example.messages[-1]["content"] if example.is_answered else None}
        line |= {"prediction": prediction} | ({"samples": samples} if len(samples) > 1 else {})
        line |= {**score.values, **score.details} if score else {}
        text += json.dumps(line, ensure_ascii=False, default=str) + "\n"
    with storage.local_folder(place) as folder:
        storage.write_text(folder / f"{stem}.jsonl", text)
        task.write_predictions(folder / stem, examples, [verdict.prediction for verdict in verdicts])
