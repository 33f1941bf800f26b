"""The losses and gradients of DPO and GRPO against TRL's, and the forward passes that they take."""

import dataclasses
from unittest import mock

import datasets
import jax
import numpy as np
import optax
import peft
import pytest
import tiny
import torch
import trl

from jaxft.config.keys import DpoConfig, GrpoConfig, TrainConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.rows import Packing
from jaxft.data.stream import Stream
from jaxft.exports.peft import export_adapter
from jaxft.training import state
from jaxft.training.objectives.answers import AnswerProcedure, AnswerStep, Shape, log_probs_of
from jaxft.training.objectives.dpo import Dpo, DpoLoss, DpoStep, Pairs, most_answers
from jaxft.training.objectives.grpo import GrpoLoss, rows_of_groups, with_reference
from jaxft.training.objectives.sampled_rows import Shapes
from jaxft.training.step import make_step

END = 2
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


class Both:
    """One model in jaxft and in peft. TRL copies the adapter that it starts with as its reference."""

    def __init__(self, folder, tmp_path):
        self.folder, self.job = tmp_path, tiny.make_job(folder, adapter__targets="all-linear")
        self.reference, self.frozen = tiny.load_weights(self.job)
        noise = np.random.default_rng(2)
        self.trainable = {
            path: value + noise.normal(0, 0.01, value.shape).astype(np.float32)
            for path, value in self.reference.items()
        }
        export_adapter(self.job.tuned(self.reference), tmp_path / "start")
        self.peft = peft.PeftModel.from_pretrained(
            tiny.load_torch(folder), tmp_path / "start", is_trainable=True
        )

    def in_peft(self, trainable):
        (contents,) = self.job.adapted.adapter.to_peft(self.job.model, trainable, "float32").values()
        return {
            name.replace(".weight", ".default.weight"): torch.tensor(a) for name, a in contents.arrays.items()
        }

    def move_peft(self):
        assert not self.peft.load_state_dict(self.in_peft(self.trainable), strict=False).unexpected_keys

    def step(self, loss, shape):
        """By plain gradient descent. Its `log_probs` counts the reference's forward passes."""
        model = self.job.model
        step = make_step(model, optax.identity(), AnswerProcedure(None, loss, 0, 0, None).differentiate)
        log_probs = mock.Mock(wraps=log_probs_of(model, loss.temperature))
        return AnswerStep(shape, step, step.add, self.reference, log_probs)

    def state(self, trainable):
        return state.initial_state(self.job.model, optax.identity(), jax.tree.map(lambda a: a + 0, trainable))

    def change(self, after, rate):
        return jax.tree.map(lambda old, new: (old - new) / rate, self.trainable, after.trainable)

    def assert_gradients(self, found, expected):
        found = self.in_peft(found)
        largest = max(float(each.abs().max()) for each in found.values())
        assert largest > 1e-3
        for name, gradient in found.items():
            np.testing.assert_allclose(gradient, expected[name], atol=1e-4 * min(largest, 1), err_msg=name)

    def gradients(self):
        return {
            name: each.grad.clone() for name, each in self.peft.named_parameters() if each.grad is not None
        }


@pytest.fixture
def both(llama, tmp_path):
    return Both(llama, tmp_path)


def tokens(generator, least, most, kinds=90):
    return generator.integers(4, 4 + kinds, generator.integers(least, most)).tolist()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("shares", [True, False])
def test_dpo_equals_trls(both, shares, monkeypatch):
    """Prompts come twice, and answers of few kinds of tokens begin alike, within a pair and across pairs."""
    generator = np.random.default_rng(0)
    schema = tokens(generator, 10, 11)
    prompts = [schema + tokens(generator, 1, 8) for _ in range(4)] * 2
    triples = [
        (each, [*tokens(generator, 1, 7, 2), END], [*tokens(generator, 7, 9, 2), END]) for each in prompts
    ]
    corpus = [
        TokenSequence(np.array(prompt + answer), np.arange(len(prompt + answer)) >= len(prompt))
        for prompt, *answers in triples
        for answer in answers
    ]
    pairs = Pairs(corpus, shares)
    stream = Stream(pairs, Packing(80, 8 if shares else 1), TrainConfig(epochs=3), seed=0)
    assert stream.steps == 3 and stream.rows(1) != stream.rows(2)
    step = both.step(DpoLoss(0.3), Shape(2, 80, max(map(most_answers, stream.epochs))))
    dpo = DpoStep(pairs, stream, step, [None] * len(corpus))
    rate = np.float32(1)

    # The first step needs no pass of the reference, and leaves what a pass would have found.
    from_start = dataclasses.replace(dpo, known=[None] * len(corpus))
    _, first = from_start(both.state(both.reference), both.frozen, dpo.data(0), rate, 0)
    assert first.loss == pytest.approx(np.log(2)) and first.figures["accuracy"] == 0
    assert step.log_probs.call_count == 0
    # Any other takes one, and then none for the same pairs in other rows.
    for done in (1, 2):
        after, metrics = dpo(both.state(both.trainable), both.frozen, dpo.data(done), rate, done)
        assert step.log_probs.call_count == len(dpo.data(1).batch)
    assert from_start.known == pytest.approx(dpo.known, abs=1e-4)
    gradients = both.change(after, rate)

    trainer = trl.DPOTrainer(
        both.peft,
        args=trl.DPOConfig(both.folder, beta=0.3, **COMMON),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=tiny.make_tokenizer(),
    )
    both.move_peft()
    records = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), each, strict=True)) for each in triples]
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(records))
    loss.backward()
    assert abs(loss.item() - np.log(2)) > 1e-3
    assert metrics.loss == pytest.approx(loss.item(), abs=1e-4)
    logged = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert metrics.figures["accuracy"] == pytest.approx(100 * logged["rewards/accuracies"])
    assert metrics.figures["chosen_reward"] == pytest.approx(logged["rewards/chosen"], abs=1e-4)
    both.assert_gradients(gradients, both.gradients())

    # As the held-out pairs of two tasks, they get TRL's losses one by one.
    monkeypatch.setattr(Dpo, "_held_out", lambda *_: {"one": corpus[:6], "other": corpus[6:12]})
    monkeypatch.setattr(Dpo, "layout", lambda *_: (stream.packing, None))
    data = dataclasses.replace(both.job.config.data, packing="tree" if shares else "none")
    config = dataclasses.replace(both.job.config, dpo=DpoConfig(0.3), data=data)
    scores, each = Dpo(config, both.job.adapted).scorer({}, both.reference)(both.frozen | both.trainable)
    alone = [trainer.compute_loss(trainer.model, trainer.data_collator([one])).item() for one in records[:6]]
    assert each["preference/loss"] == pytest.approx(alone, abs=1e-4)
    assert scores["preference/loss"] == pytest.approx(np.mean(alone), abs=1e-4)
    assert scores["preference/accuracy"] == pytest.approx(100 * np.mean(np.array(alone) < np.log(2)))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"beta": 0.2, "temperature": 0.8, "loss_type": "grpo", "scale_rewards": "batch"},
        {"beta": 0.05, "loss_type": "dr_grpo", "scale_rewards": "none"},
        {"beta": 0.05, "num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03},
    ],
)
def test_grpo_equals_trls(both, keys, monkeypatch):
    """TRL is given the samples, and finds the advantages, the other probabilities and the loss itself."""
    generator, tokenizer = np.random.default_rng(1), tiny.make_tokenizer()
    tokenizer.eos_token = "<end>"
    texts = ["schema, first", "schema, the second", "another"]
    prompts = [tokenizer.encode(text) for text in texts]
    groups = [[[*tokens(generator, 1, 8, 2), END] for _ in range(4)] for _ in prompts]
    groups[0][1], groups[1][0] = groups[0][0], tokens(generator, 9, 10)  # A duplicate, and an unfinished one.
    rewards = generator.choice([0, 0.1, 1], (3, 4)) + np.eye(3, 4)
    if not keys:  # TRL's KL would count a group that jaxft skips.
        rewards[2] = 0.1
    keys = {"num_generations": 4, "generation_batch_size": 12, "max_completion_length": 9} | keys
    keys.setdefault("scale_rewards", "group")
    objective, updates, rate = GrpoLoss(GrpoConfig(**keys)), keys.get("num_iterations", 1), 0.25
    is_short = keys.get("loss_type") == "grpo"  # This case has rows that are far too long for its answers.
    shapes = Shapes(Shape(2, 1024, 5) if is_short else Shape(1, 48, 12), 1, "cpu")
    step = both.step(objective, shapes.largest)
    parts = step.place(rows_of_groups(objective, prompts, groups, rewards, shapes, shares=True))
    assert len(parts) > 1
    if is_short:
        assert [batch.tokens.shape for batch, _ in parts] == [(2, 256), (1, 256)]
        step = dataclasses.replace(step, step=dataclasses.replace(step.step, add=None))
    referred = with_reference(step, both.frozen, parts) if objective.uses_reference else parts
    after, metrics, _ = step(both.state(both.trainable), both.frozen, referred, np.float32(rate), updates)
    gradients = both.change(after, rate)
    assert step.log_probs.call_count == len(parts) * objective.uses_reference
    if updates > 1:  # A run's first step takes the reference from its first update.
        given, taken = (
            step(both.state(both.reference), both.frozen, each, np.float32(rate), updates)[1].figures["kl"]
            for each in (referred, parts)
        )
        assert taken == pytest.approx(given, rel=1e-3) and given > 1e-3

    trainer = trl.GRPOTrainer(
        both.peft,
        lambda completions, **_: rewards.ravel().tolist(),
        trl.GRPOConfig(both.folder, per_device_train_batch_size=12, **keys, **COMMON),
        datasets.Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
    )
    both.move_peft()
    answers = [answer for group in groups for answer in group]
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (answers, None, None))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": text} for text in texts for _ in range(4)])
    losses, moves, optimizer = [], [], torch.optim.SGD(trainer.model.parameters(), rate)
    for _ in range(updates):
        optimizer.zero_grad()
        losses.append(trainer.compute_loss(trainer.model, inputs))
        losses[-1].backward()
        moves.append(both.gradients())
        optimizer.step()
    assert metrics.loss == pytest.approx(sum(losses).item() / updates, abs=1e-4)
    both.assert_gradients(gradients, {name: sum(each[name] for each in moves) for name in moves[0]})
    logged = {name: np.mean(values) for name, values in trainer._metrics["train"].items()}
    shares = {name: value / metrics.figures["tokens"] for name, value in metrics.figures.items()}
    assert shares.get("kl") == pytest.approx(logged.get("kl"), abs=1e-4)
    assert shares["clipped_share"] == pytest.approx(logged["clip_ratio/region_mean"])
    assert (shares["clipped_share"] > 0) == (updates > 1)
