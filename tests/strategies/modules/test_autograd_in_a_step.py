"""Steps that run autograd by themselves, or build their loss from hooks."""

import pytest
import torch
from torch.autograd import grad

from tests.support import models, parity, ranks
from tests.support.habits import Base, batches, compare
from tests.support.layouts import CP, RECOMPUTE, SP, TP


class Adversarial(Base):
    def embedded(self, batch):
        return self.model.get_input_embeddings()(batch["input_ids"])

    def loss(self, batch, embedded):
        return self.model(inputs_embeds=embedded, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

    def training_step(self, batch):
        embedded = self.embedded(batch)
        clean = self.loss(batch, embedded)
        (slope,) = grad(clean, embedded, retain_graph=True)
        probe = (embedded + slope / slope.norm()).detach().requires_grad_()
        (slope,) = grad(self.loss(batch, probe), probe)
        return clean + self.loss(batch, embedded + slope / slope.norm())


class ReadsAnInputsGradient(Adversarial):
    """Calls ``backward`` itself, and twice for one optimizer step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        noise = torch.zeros(*batch["input_ids"].shape, 32, device=self.device, requires_grad=True)
        self.loss(batch, self.embedded(batch) + noise).backward()
        self.loss(batch, self.embedded(batch) + noise.grad / noise.grad.norm()).backward()
        self.optimizers().step()


class AttacksAFrozenModel(Adversarial):
    def __init__(self):
        super().__init__()
        self.frozen = models.model(seed=1).requires_grad_(False)

    def training_step(self, batch):
        probe = self.embedded(batch).detach().requires_grad_()
        self.frozen(inputs_embeds=probe, labels=batch["labels"]).loss.backward()
        return self.loss(batch, self.embedded(batch) + probe.grad / probe.grad.norm())


class BalancesByTheLastLayer(Base):
    def training_step(self, batch):
        output = self.model(**batch)
        (slope,) = grad(output.loss, self.model.lm_head.weight, retain_graph=True)
        return output.loss / slope.norm()


class SetsGradients(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        chosen = list(self.model.model.layers.parameters())
        for parameter, gradient in zip(chosen, grad(self.model(**batch).loss, chosen), strict=True):
            parameter.grad = -gradient
        self.model(**batch).loss.backward(inputs=list(self.model.model.norm.parameters()))
        self.optimizers().step()
        self.optimizers().zero_grad()


class PenalizesTheSlope(Adversarial):
    def __init__(self):
        super().__init__()
        self.model = models.model(attn_implementation="eager")

    def training_step(self, batch):
        embedded = self.embedded(batch)
        (slope,) = grad(self.loss(batch, embedded), embedded, create_graph=True)
        return slope.square().sum() + self.model(**batch).loss


class DiffersByRank(Adversarial):
    def training_step(self, batch):
        return super().training_step(batch) if self.global_rank else self.model(**batch).loss


def check(options):
    for kind in (Adversarial, ReadsAnInputsGradient, AttacksAFrozenModel, BalancesByTheLastLayer, SetsGradients):
        compare(kind, options=options)
    if options:
        with pytest.raises(ValueError, match=r"create_graph=True.*without tensor_parallel_size"):
            parity.trainer(options).fit(PenalizesTheSlope(), batches())
    else:
        compare(PenalizesTheSlope)
        with pytest.raises(RuntimeError, match=r"only rank 1 took torch\.autograd\.grad"):
            parity.trainer().fit(DiffersByRank(), batches())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SP | RECOMPUTE, CP | {"fused_loss": True}], ids=["dp", "sp", "cp"])
def test_autograd_in_a_step_gives_what_it_does_in_one_process(options):
    ranks.run(2, check, options | {"verify": False} if options else options)


class LearnsFromAHook(Base):
    def __init__(self, name):
        super().__init__()
        self.model.get_submodule(name).register_forward_hook(self.keep)

    def keep(self, _, __, output):
        self.kept = output

    def training_step(self, batch):
        return self.model(**batch).loss + self.kept[:, 0].square().mean()


def check_hooks():
    compare(lambda: LearnsFromAHook("model.layers.0.mlp"), options=TP)  # which sees whole tensors
    for options, name in ((CP, "model.layers.0.mlp"), (TP, "model.layers.0.mlp.up_proj")):
        module = LearnsFromAHook(name)
        with pytest.raises(ValueError, match=f"different losses.*the hook on model.{name}"):
            parity.trainer(options).fit(module, batches())
        assert module.global_step == 0


def test_a_loss_from_a_hook_that_sees_a_part_is_refused():
    first, _ = outcomes = ranks.launch(2, check_hooks)
    assert [outcome.error for outcome in outcomes] == [None, None], first.output
    assert first.output.count("may see only this rank's part") == 2
