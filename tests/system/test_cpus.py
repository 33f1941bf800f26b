import os
import threading
import time

import pytest
from echo import Echo

from jaxft.devices import hosts
from jaxft.evaluation.judging import judge
from jaxft.system import cpus


def most_scored_at_once():
    threads = set()

    class Slow(Echo):
        def score(self, example, prediction):
            threads.add(threading.get_ident())
            time.sleep(0.02)
            return super().score(example, prediction)

    examples = list(Echo().examples("train", None))
    judge("slow", Slow(), examples, [["a"]] * len(examples))
    return len(threads)


@pytest.fixture
def large_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(cpus, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)


def test_scoring_keeps_to_the_cpus_that_the_process_may_use(large_machine, monkeypatch):
    assert most_scored_at_once() <= 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert most_scored_at_once() == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
    ],
)
def test_a_containers_quota_counts(large_machine, tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpus.usable_cpus() == expected


def test_processes_on_one_host_split_its_cpus(large_machine, monkeypatch):
    monkeypatch.setattr(hosts, "gather", lambda own: [own] * 2 + [["another host", own[1]]] * 2)
    assert hosts.own_cpus() == 3
