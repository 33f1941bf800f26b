import jax
import numpy as np
import pytest
import tiny
from sequences import random_ids

from jaxft.data.rows import Packing
from jaxft.decoding import generator, slots
from jaxft.decoding.generator import Generator

PREFIX = random_ids(40)
PROMPTS = [*(PREFIX + random_ids(n, n) for n in (0, 1, 7, 7, 30)), [5], random_ids(90, 50)]


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    job = tiny.make_job(tiny.save_model(tmp_path_factory.mktemp("untied")), adapter__kind="none")
    return job, tiny.load_weights(job)[0]


def test_a_prompt_decodes_alike_alone_in_a_ragged_batch_and_in_transformers(untied):
    job, weights = untied
    reference = tiny.load_torch(job.base.source.folder)
    stops = tiny.torch_greedy(reference, PROMPTS[6], 9)[-1:] + tiny.torch_greedy(reference, PROMPTS[5], 1)
    expected = [tiny.torch_greedy(reference, prompt, 20, stops) for prompt in PROMPTS]
    assert {0, 20} < {len(answer) for answer in expected}
    generate = Generator(job.model, Packing(128, 64), 20, stops)
    assert generate(weights, PROMPTS) == expected
    assert [generate(weights, [prompt])[0] for prompt in PROMPTS] == expected
    assert Generator(job.model, Packing(128, 1), 20, stops)(weights, PROMPTS) == expected


def test_finished_slots_are_dropped_without_changing_an_answer(untied, monkeypatch):
    job, weights = untied
    reference, stops, sizes = tiny.load_torch(job.base.source.folder), range(10, 22), []
    prompts = [PREFIX + random_ids(3, number) for number in range(50)]
    step = slots.DecodeLoop._step

    def counting(self, index, own, cache):
        jax.debug.callback(lambda done: sizes.append(done.size), own.done)
        return step(self, index, own, cache)

    monkeypatch.setattr(slots.DecodeLoop, "_step", counting)
    answers = Generator(job.model, Packing(256, 64), 24, stops)(weights, prompts)
    jax.effects_barrier()
    assert answers == [tiny.torch_greedy(reference, prompt, 24, stops) for prompt in prompts]
    assert set(sizes) == {50, 25, 13}


def test_a_shared_prefix_is_prefilled_once(untied, monkeypatch):
    job, weights = untied
    prefilled, pack = [], generator.pack

    def counting(*arguments):
        batch, ends = pack(*arguments)
        prefilled.append(np.count_nonzero(batch.visible_until))
        return batch, ends

    monkeypatch.setattr(generator, "pack", counting)
    answers = Generator(job.model, Packing(128, 64), 1, [])(weights, [[*PREFIX, last] for last in range(10)])
    assert prefilled == [50]
    assert [len(answer) for answer in answers] == [1] * 10
