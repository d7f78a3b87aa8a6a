"""Modules that reach for their own weights and gradients, against the same module under a stock one-device Trainer."""

from functools import partial

import pytest
import torch
from lightning import LightningModule
from torch import nn

from lightning_safety import GradientHealthMonitor
from tests.support import models, parity, ranks
from tests.support.habits import Base, batches, compare
from tests.support.layouts import SP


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


@pytest.mark.parametrize("kind", [ClearsInTheStep, ClearsInAHook, AveragesATeacher, CopiesATeacher, Toggles])
def test_what_a_step_does_to_its_parameters_reaches_the_real_ones(kind):
    ranks.run(2, compare, kind)


def test_a_block_that_was_frozen_can_be_thawed_under_mixed_precision():
    ranks.run(2, compare, Thaws, 0.15, precision="bf16-mixed")


def double_gradient(weight):
    weight.grad.mul_(2)


class Hooks(Base):
    """Hooks that are not linear and need the whole gradient, from before and after the sharding."""

    def __init__(self):
        super().__init__()
        self.model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient / gradient.norm())
        self.model.model.norm.weight.register_post_accumulate_grad_hook(double_gradient)
        self.handle = self.model.lm_head.weight.register_hook(torch.zeros_like)
        self.model.lm_head.weight.rate = 0.3

    def on_train_start(self):
        self.model.model.layers[1].self_attn.o_proj.weight.register_hook(lambda gradient: gradient.flip(1).sign())

    def on_train_batch_end(self, *_):
        self.handle.remove()

    def configure_optimizers(self):
        return parity.SGD([{"params": p, "lr": getattr(p, "rate", 0.1)} for p in self.parameters()])


class WatchedOnOneRank(Base):
    def on_before_backward(self, _):
        for parameter in self.parameters() if self.global_rank == self.global_step == 0 else ():
            parameter.register_hook(lambda gradient: None)


class AssignsData(Base):
    """97 rows leave the second rank a padded shard."""

    def __init__(self):
        super().__init__()
        self.model = models.model(vocab_size=97)

    def training_step(self, batch):
        kept = [parameter.data for parameter in self.parameters()]
        self.model(**batch)
        for parameter in self.parameters():
            parameter.data = parameter.data * 0.5
        with torch.no_grad():
            target = self.model(batch["input_ids"]).logits
        for parameter, data in zip(self.parameters(), kept, strict=True):
            parameter.data = data
        return (self.model(batch["input_ids"]).logits - target).square().mean()

    def on_before_optimizer_step(self, _):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)

    def on_train_batch_end(self, *_):
        for parameter in self.model.model.layers[0].parameters():
            parameter.data = torch.linspace(-0.2, 0.2, parameter.numel()).view(parameter.shape)


class WritesDataBetweenForwards(Base):
    def training_step(self, batch):
        self.model(**batch)
        for parameter in self.parameters():
            parameter.data.mul_(0.9)
        return self.model(**batch).loss


class KeepsAList(Base):
    def __init__(self):
        super().__init__()
        self.listed = list(self.model.model.norm.parameters())

    def on_before_optimizer_step(self, _):
        nn.utils.clip_grad_norm_(self.listed, 0.01)
        self.listed[0].data = self.listed[0].data + 0.1


class ScalesGradients(Base):
    def configure_callbacks(self):
        return [GradientHealthMonitor()]

    def on_before_optimizer_step(self, _):
        for parameter in self.parameters():
            parameter.grad.data.mul_(10)


def compare_attachments(options):
    compare(Hooks, options=options)
    for kind in (WatchedOnOneRank, AssignsData, WritesDataBetweenForwards, KeepsAList):
        compare(kind, options=options)
    compare(ScalesGradients, options=options, gradient_clip_val=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SP], ids=["dp", "sp"])
def test_what_is_attached_to_a_parameter_or_written_to_it_counts(options):
    ranks.run(2, compare_attachments, options)


class WritesDataByAttribute(Base):
    def training_step(self, batch):
        if self.global_step == 2:
            self.model.lm_head.weight.data.mul_(0.5)
        return self.model(**batch).loss


def clamp_weight(module, _):
    module.weight.data.clamp_(max=0.9)


class WritesInABlock(Base):
    def __init__(self):
        super().__init__()
        norm = self.model.model.layers[1].input_layernorm
        norm.register_forward_pre_hook(clamp_weight)


class Replaces(Base):
    def on_train_batch_end(self, *_):
        self.model.lm_head.weight = nn.Parameter(torch.zeros(96, 32))


class WritesByAttribute(Base):
    def training_step(self, batch):
        with torch.no_grad():
            self.model.lm_head.weight.mul_(0.5)
        return self.model(**batch).loss


REMEDIES = [
    (WritesByAttribute, {}, {}, "model.lm_head.weight was changed in place"),
    (WritesDataByAttribute, {}, {}, "model.lm_head.weight was changed in place"),
    (WritesInABlock, {}, {}, "layers.1.input_layernorm.weight was changed in place"),
    (Replaces, {}, {}, "model.lm_head.weight was replaced"),
    (partial(Thaws, torch.bfloat16), {}, {"precision": "bf16-mixed"}, "dtype=torch.float32"),
]


def fail_in_turn():
    for kind, options, settings, remedy in REMEDIES:
        with pytest.raises((RuntimeError, ValueError), match=remedy):
            parity.trainer(options, **settings).fit(kind(), batches())


def test_what_sharding_rules_out_fails_with_its_remedy():
    ranks.run(2, fail_in_turn)
