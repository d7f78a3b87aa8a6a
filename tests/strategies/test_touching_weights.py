"""Modules that reach for their own weights and gradients, against the same module under a stock one-device Trainer."""

from functools import partial

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import default_collate
from transformers.optimization import Adafactor

from tests.support import models, parity, ranks
from tests.support.layouts import TP


def batches():
    return parity.loader([default_collate(models.rows(2, seed=seed)) for seed in range(3)])


class Base(parity.Task):
    def __init__(self):
        super().__init__(models.model())


class ClearsInTheStep(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for parameter in self.parameters():
            parameter.grad = None
        self.manual_backward(self.model(**batch).loss)
        self.optimizers().step()


class ClearsInAHook(Base):
    def optimizer_zero_grad(self, *_):
        self.zero_grad()


class AveragesATeacher(Base):
    def __init__(self):
        super().__init__()
        self.teacher = models.model(seed=1).requires_grad_(False)

    def training_step(self, batch):
        logits = self.model(batch["input_ids"]).logits
        with torch.no_grad():
            for average, parameter in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                average.lerp_(parameter, 0.5)
        return (logits - self.teacher(batch["input_ids"]).logits).square().mean()


class CopiesATeacher(AveragesATeacher):
    def training_step(self, batch):
        if self.global_step == 1:
            self.teacher.load_state_dict(self.model.state_dict())
        return (self.model(batch["input_ids"]).logits - self.teacher(batch["input_ids"]).logits + 1).square().mean()


class Toggles(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Embedding(96, 4), nn.Linear(4, 2)

    def training_step(self, batch):
        for target, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            self.manual_backward((self.critic(self.maker(batch["input_ids"])) - target).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return parity.SGD(self.maker.parameters()), parity.SGD(self.critic.parameters())


class Thaws(Base):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.model.to(dtype).model.layers[0].requires_grad_(False)

    def on_train_batch_start(self, _, index):
        if index == 1:
            self.requires_grad_(True)

    def configure_optimizers(self):
        return parity.SGD(self.parameters())


def compare(kind, tolerance=1e-3, **settings):
    ours, plain = kind(), kind()
    before = parity.whole_weights(plain)
    parity.trainer(**settings).fit(ours, batches())
    alone = {"accelerator": "cpu", "devices": 1, "plugins": [LightningEnvironment()]}
    Trainer(**alone, max_epochs=1, barebones=True).fit(plain, batches())
    parity.assert_same_update(before, parity.whole_weights(ours), parity.whole_weights(plain), tolerance)


@pytest.mark.parametrize("kind", [ClearsInTheStep, ClearsInAHook, AveragesATeacher, CopiesATeacher, Toggles])
def test_what_a_step_does_to_its_parameters_reaches_the_real_ones(kind):
    ranks.run(2, compare, kind)


def test_a_block_that_was_frozen_can_be_thawed_under_mixed_precision():
    ranks.run(2, compare, Thaws, 0.15, precision="bf16-mixed")


class WritesByAttribute(Base):
    def training_step(self, batch):
        with torch.no_grad():
            self.model.lm_head.weight.mul_(0.5)
        return self.model(**batch).loss


class Penalizes(Base):
    def training_step(self, batch):
        return self.model(**batch).loss + sum(parameter.square().sum() for parameter in self.parameters())


class ReadsNorms(Base):
    def on_before_optimizer_step(self, _):
        grad_norm(self, 2)


class Clips(Base):
    def on_before_optimizer_step(self, _):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


class Factors(Base):
    def __init__(self, optimizer):
        super().__init__()
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


REMEDIES = [
    (WritesByAttribute, {}, {}, "model.lm_head.weight was changed in place"),
    (Penalizes, {}, {}, "weight_decay"),
    (ReadsNorms, {}, {}, "GradientHealthMonitor"),
    (Clips, TP, {}, "self.clip_gradients"),
    (partial(Factors, torch.optim.Adafactor), {}, {}, "such as AdamW"),
    (partial(Factors, Adafactor), {}, {}, "such as AdamW"),
    (partial(Thaws, torch.bfloat16), {}, {"precision": "bf16-mixed"}, "dtype=torch.float32"),
]


def fail_in_turn():
    for kind, options, settings, remedy in REMEDIES:
        with pytest.raises((RuntimeError, ValueError), match=remedy):
            parity.trainer(options, **settings).fit(kind(), batches())


def test_what_sharding_rules_out_fails_with_its_remedy():
    ranks.run(2, fail_in_turn)
