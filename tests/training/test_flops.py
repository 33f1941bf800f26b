import jax
import pytest
import tiny
import tiny_t5
import torch
from sequences import VOCABULARY, random_ids, sequence
from torch.utils.flop_counter import FlopCounterMode

from jaxft.config.keys import TrainConfig
from jaxft.data.rows import Packing
from jaxft.data.stream import Stream
from jaxft.training import throughput
from jaxft.training.throughput import step_flops


def ours(folder, sequence):
    data = Stream([sequence], Packing(128, 1), TrainConfig(), None).step_data(0, 1)
    return step_flops(tiny.make_job(folder, adapter__kind="none").model, data.batch)


def torchs(model, **inputs):
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}).loss.backward()
    return counter.get_total_flops()


def test_a_decoders_count_is_torchs_without_masked_pairs_and_the_last_logits(llama):
    ids = random_ids(50)
    masked_pairs, last_logits = 12 * (50 * 49 // 2) * 32 * 2, 6 * VOCABULARY * 32
    expected = torchs(tiny.load_torch(llama), input_ids=ids, labels=ids) - masked_pairs - last_logits
    assert ours(llama, sequence(ids)) == pytest.approx(expected, rel=1e-3)


def test_t5s_count_is_torchs_without_masked_pairs(tmp_path):
    folder, ((source, answer),) = tiny_t5.save_model(tmp_path, "1.1"), tiny_t5.pairs((39, 9))
    expected = torchs(tiny_t5.load_torch(folder), input_ids=source, labels=answer) - 12 * 45 * 48 * 2
    assert ours(folder, tiny_t5.sequence(source, answer)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "own", [{0, 1, 2, 3}, {0, 1}], ids=["hosts split the tensors", "hosts split the rows"]
)
def test_utilisation_on_several_hosts_counts_each_row_once(llama, monkeypatch, own):
    sequences = [sequence(random_ids(length, length)) for length in (120, 110, 20)]
    stream = Stream(sequences, Packing(128, 1, 1), TrainConfig(rows_per_step=4), None)
    model = tiny.make_job(llama, adapter__kind="none").model
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(throughput, "peak_flops", lambda *_: 100.0)
    meter = throughput.Throughput(model)
    meter.add(stream.step_data(0, 4, own), 1.0)
    monkeypatch.undo()
    assert meter.read()["model_flops_utilisation"] == pytest.approx(
        sum(ours(llama, each) for each in sequences)
    )
