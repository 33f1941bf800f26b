"""The losses and gradients of DPO and GRPO against TRL's."""

import datasets
import jax
import numpy as np
import optax
import peft
import pytest
import tiny
import torch
import trl

from jaxft.config.keys import GrpoConfig
from jaxft.data.answers import Shape, microbatches
from jaxft.data.corpus import TokenSequence
from jaxft.data.preferences import Pairs, most_answers
from jaxft.data.rows import Packing, Planner
from jaxft.exports.peft import export_adapter
from jaxft.training import state
from jaxft.training.answer_step import AnswerStep, make_microbatch
from jaxft.training.objectives.dpo import Dpo
from jaxft.training.objectives.grpo import Grpo
from jaxft.training.rollouts import rows_of_groups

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

    def step(self, objective, parts, rate, updates=1):
        """By plain gradient descent. Returns the metrics, and the weights' change over the rate."""
        model, optimizer = self.job.model, optax.identity()
        step = AnswerStep(model, optimizer, make_microbatch(model, objective), self.reference)
        start = state.initial_state(model, optimizer, jax.tree.map(lambda a: a + 0, self.trainable))
        after, metrics = step(start, self.frozen, parts, np.float32(rate), updates)
        return metrics, jax.tree.map(lambda old, new: (old - new) / rate, self.trainable, after.trainable)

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


@pytest.mark.parametrize("shares", [True, False])
def test_dpo_equals_trls(both, shares):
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
    rows = Planner(pairs, Packing(80, 8 if shares else 1)).shuffled(generator)
    parts = microbatches(
        corpus, [*map(pairs.unfolded, rows)], Shape(2, 80, most_answers(rows)), 1 / len(pairs)
    )
    metrics, gradients = both.step(Dpo(0.3), parts, 1.0)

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
    objective, updates, rate = Grpo(GrpoConfig(**keys)), keys.get("num_iterations", 1), 0.25
    parts = rows_of_groups(objective, prompts, groups, rewards, Shape(1, 48, 12), shares=True)
    assert len(parts) > 1
    metrics, gradients = both.step(objective, parts, rate, updates)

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
