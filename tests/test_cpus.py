import os
import threading
import time

import pytest
from echo import Echo

from jaxft import hosts
from jaxft.training.judging import judge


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
def large_machine(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)


def test_scoring_keeps_to_the_cpus_that_the_process_may_use(large_machine, monkeypatch):
    assert most_scored_at_once() <= 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert most_scored_at_once() == 1


def test_processes_on_one_host_split_its_cpus(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    monkeypatch.setattr(hosts, "gather", lambda own: [own] * 4 + [["another host", own[1]]] * 4)
    assert hosts.own_cpus() == 3
