"""Penalties over ``parameters()`` and functions of all gradients, against one plain process on the whole batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.utils.data import default_collate

from tests.support import models, parity, ranks
from tests.support.habits import Base, batches, compare
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

SPELLINGS = """
sum(p.square().sum() for p in weights)
sum(torch.sum(torch.abs(p)) for p in weights)
sum(p.norm(1) + torch.norm(p) ** 2 + torch.linalg.vector_norm(p, 3) + torch.linalg.norm(p) for p in weights)
torch.stack([p.norm() for p in weights]).norm() * 30
sum(100 * (p**2).mean() + 100 * torch.mean(p.abs()) for p in weights)
sum((p - start).pow(2).sum() + (start - p).norm() for p, start in zip(weights, starts))
sum((start.abs() * torch.sub(p, start * 2) ** 2).sum() for p, start in zip(weights, starts))
sum(F.mse_loss(p, -start, reduction="sum") + 50 * F.l1_loss(-start, p) for p, start in zip(weights, starts))
sum(torch.dist(p, -start) for p, start in zip(weights, starts))
torch.cat([p.view(-1) for p in weights]).norm(1)
sum(p.norm(dim=-1).sum() + (p @ p.T).square().sum() / 9 + p[:1].sum() + p.abs().max() for p in weights if p.ndim == 2)
sum((p / p.norm()).abs().sum() + getattr(p, "full_tensor", p.clone)().cos().sum() for p in weights)
""".strip().splitlines()


def build():
    """With uneven shards, an empty one, and a parameter that is not sharded. Only a penalty reaches the last two."""
    model = models.model(vocab_size=97, num_hidden_layers=1)
    model.row, model.gain = nn.Parameter(torch.linspace(1, 2, 6)[None]), nn.Parameter(torch.tensor(2.0))
    return model


STARTS = [parameter.detach() for parameter in build().parameters()]


def penalty(model, spelling):
    weights = list(model.parameters())
    starts = [start.to(weight.device) for start, weight in zip(STARTS, weights, strict=True)]
    return 0.01 * eval(spelling, {"torch": torch, "F": F, "weights": weights, "starts": starts})


def added(spelling, model, batch):
    return parity.model_loss(model, batch) + penalty(model, spelling)


def before_own_loss(model, batch):
    total = torch.zeros((), device=batch["labels"].device)
    for weight in model.parameters():
        total += weight.square().sum()
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return 0.01 * total + F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def check_penalties(options, spellings):
    check = partial(parity.assert_parity, options | {"verify": False}, build=build, accumulate_grad_batches=2)
    for spelling in spellings:
        check(step=partial(added, spelling))
    check(step=before_own_loss)
    check(step=lambda model, _: penalty(model, SPELLINGS[0]))


def test_a_penalty_counts_once_with_accumulation_and_uneven_labels():
    ranks.run(2, check_penalties, {}, SPELLINGS[1:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [(2, CP | OFFLOAD | RECOMPUTE), (4, SP), (4, {"replicate_size": 2})],
    ids=["cp, offload", "dp x sp", "hsdp"],
)
def test_every_layout(size, options):
    ranks.run(size, check_penalties, options, SPELLINGS[5:6])


def check_spellings(options):
    rows = models.rows(2 * parity.data_ranks(options)[1])
    for spelling in SPELLINGS:
        parity.assert_parity(options | {"verify": False}, build=build, rows=rows, step=partial(added, spelling))


@pytest.mark.slow
def test_every_spelling():
    ranks.run(4, check_spellings, TP)


def on_the_head(model, batch):
    return parity.model_loss(model, batch) + 0.01 * model.lm_head.weight.square().sum()


def with_a_mean_over_rows(model, batch):
    output = model(**batch, use_cache=False)
    return output.loss + output.logits[:, 0].square().mean()


def only_the_block():
    model = models.model(num_hidden_layers=1).requires_grad_(False)
    model.model.layers.requires_grad_(True)
    return model


def check_gathered_copies():
    options = {"verify": False, "reshard_after_forward": False}
    check = partial(parity.assert_parity, options, build=build, rows=models.rows(8), accumulate_grad_batches=2)
    for spelling in SPELLINGS:
        check(step=partial(added, spelling))
    check(step=on_the_head)
    check(step=with_a_mean_over_rows, build=only_the_block, mean_of_means=True)
    parity.assert_parity(options | TP, build=build, step=before_own_loss)
    with pytest.raises(ValueError, match="before the forward"):
        parity.assert_parity(options | TP, build=build, step=partial(added, SPELLINGS[0]))


@pytest.mark.slow
def test_a_penalty_on_weights_that_are_still_gathered_keeps_the_weighting_by_token():
    ranks.run(2, check_gathered_copies)


def cast_afterwards():
    losses = []

    def step(model, batch):
        losses.append(added(SPELLINGS[0], model, batch))
        return losses[-1]

    module = parity.Task(build(), step)
    parity.trainer({"verify": False}).fit(module, parity.loader([default_collate(models.rows(2))]))
    expected = {name: weight.bfloat16() for name, weight in parity.whole_weights(module).items()}
    torch.testing.assert_close(parity.whole_weights(module.to(torch.bfloat16)), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_can_be_cast_while_a_loss_with_a_penalty_is_kept():
    ranks.run(2, cast_afterwards)


class StaysNearItsStart(Base):
    def on_fit_start(self):
        self.starts = [parameter.detach().clone() for parameter in self.parameters()]

    def distance(self):
        return sum((p - start).square().sum() for p, start in zip(self.parameters(), self.starts, strict=True))

    def training_step(self, batch):
        self.log("distance", distance := self.distance())
        with torch.no_grad():  # as in validation
            assert self.distance().item() == pytest.approx(distance.item())
        return self.model(**batch).loss + 3 * distance


class ByHand(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        weights = list(self.parameters())
        size = sum(weight.square().sum() for weight in weights) / 100
        self.manual_backward(self.model(**batch).loss + size, retain_graph=True)
        size.backward(inputs=weights[:3])
        (gradient,) = torch.autograd.grad(weights[4].abs().sum() / 100, weights[4])
        weights[4].grad += gradient
        self.optimizers().step()
        self.zero_grad()


class UsesAllGradients(Base):
    def __init__(self):
        super().__init__()
        self.model = build()

    def training_step(self, batch):
        return added(SPELLINGS[0], self.model, batch)

    def on_before_optimizer_step(self, _):
        gradients = [parameter.grad for parameter in self.parameters()]
        for order in (1, 2, "inf"):
            self.log_dict(norms := grad_norm(self, order), sync_dist=order == 2)
            total = norms[f"grad_{float(order)}_norm_total"]
            assert get_total_norm(gradients, order).item() == pytest.approx(total.item(), rel=1e-4)
            self.model.lm_head.weight.grad.mul_(1 + 1 / (1 + total))
        clip_grad_value_(self.parameters(), 0.05, foreach=True)
        clip_grad_norm_(self.parameters(), 0.04, "inf", foreach=True)
        clip_grad_norm_(self.parameters(), 0.5)


def compare_habits(options, *kinds):
    for kind in kinds:
        compare(kind, options=options | {"verify": False})


def test_a_penalty_clipping_and_norms_span_the_meshes_of_tensor_parallelism():
    ranks.run(2, compare_habits, TP, UsesAllGradients)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "options"), [(2, OFFLOAD), (4, TP)], ids=["offload", "dp x tp"])
def test_own_backward_passes_clipping_and_norms(size, options):
    ranks.run(size, compare_habits, options, StaysNearItsStart, ByHand, UsesAllGradients)


class ComputesTooEarly(Base):
    def on_train_batch_start(self, *_):
        self.size = self.model.lm_head.weight.norm()

    def training_step(self, batch):
        return self.model(**batch).loss + self.size


class MeetsItsOwnRank(Base):
    def training_step(self, batch):
        weight = next(self.parameters())
        mine = torch.full(weight.shape, float(self.global_rank), device=weight.device)
        return self.model(**batch).loss + (weight * mine).sum()


def differ_between_ranks():
    """Rank 1 alone adds the penalty, and twice: under DDP that is the update of all ranks adding it once."""

    def step(model, batch):
        size = penalty(model, SPELLINGS[0])
        return (
            parity.model_loss(model, batch) + 2 * size if parity.data_ranks({})[0] else parity.model_loss(model, batch)
        )

    module, plain, batch = parity.Task(build(), step), build(), default_collate(models.rows(kind="full"))
    parity.trainer().fit(module, parity.loader([batch]))
    before = parity.whole_weights(plain)
    added(SPELLINGS[0], plain, batch).backward()
    parity.SGD(plain.parameters()).step()
    parity.assert_same_update(before, parity.whole_weights(module.model), parity.whole_weights(plain), 1e-3)

    for kind, remedy in [(ComputesTooEarly, "in training_step"), (MeetsItsOwnRank, "full_tensor")]:
        with pytest.raises((RuntimeError, ValueError), match=remedy):
            parity.trainer().fit(kind(), batches())


def test_ranks_may_differ_in_a_penalty_s_use_but_not_in_its_operands():
    ranks.run(2, differ_between_ranks)
