"""What a user reads from a sharded tensor, or writes to a part of it, against the same code on plain tensors."""

import copy

import pytest
import torch
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import clip_grad_norm_

from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.support import models, parity, ranks
from tests.support.habits import Base, batches, compare
from tests.support.layouts import TP

WRITES = """
w.data[30].zero_()
w[3].data.zero_()
w.data[:20].mul_(2)
w.data[20:][1:3, :4].add_(1)
w.data[-4:] = w.data[:-4].mean(0, keepdim=True)
w.data[30] = 0.0
w.data[5:25] += 1
w.data[ids] = 0
w.data[ids] *= 2
w.data[w.data > 0] = 0.5
w.data[:, :4].zero_()
w.data.T[:, 5:20] = 1
with torch.no_grad(): w[:20] = plain[:20]
with torch.no_grad(): nn.init.constant_(w[10:20], 3)
with torch.no_grad(): torch.add(plain[:20], 1, out=w[:20])
with torch.inference_mode(): w[7].fill_(2)
w.data.narrow(0, 10, 12).fill_(1)
w.data.select(0, 17).fill_(2)
w.data.chunk(3)[1].neg_()
w.data.split(7)[2].copy_(plain[:7])
w.data.index_fill_(0, ids, 4)
w.data.index_copy_(0, ids, plain[:3])
first, last = w.data[:3], w.data[-3:]; first.zero_(); w.data.add_(1); last.mul_(2)
rows = w.data[:3]; w.data.add_(1); w.data[-3:] = rows
kept = copy.deepcopy(w.data[:3]); kept.zero_()
w.data.mul_(plain[:, :1] > 0)
w.data.masked_fill_(plain > 0, 0)
w.data.copy_(plain)
w.data.add_(w.data[0].clone())
w.data = (plain > 0) * w.data + plain
w.data = plain - w.data
"""
READS = """
w.norm().item()
float(w.detach().sum())
float(f"{w.data.abs().max():.6f}")
float(f"{w.data.mean()}")
int((w > 0).sum())
bool((w == w.data.max().item()).any())
bool(w.norm() > 0.9 * plain.norm())
w.data.sum(0).tolist()
w.tolist()
w[30, 1].item()
w[ids].norm().item()
nn.utils.get_total_norm([w, plain], "inf").item()
"""


def run_lines(options):
    module = parity.Task(models.model(vocab_size=97))  # which leaves the second rank a padded shard
    parity.trainer(options).fit(module, batches())
    for sharded in (module.model.lm_head.weight, module.model.model.layers[0].mlp.down_proj.weight):
        plain = torch.randn(sharded.shape, generator=torch.Generator().manual_seed(0)).to(sharded.device)
        ids = torch.tensor([3, 30, 31], device=sharded.device)
        names = {"torch": torch, "nn": nn, "copy": copy, "plain": plain, "ids": ids}
        draws = ["torch.manual_seed(0); nn.init.normal_(w)"] * sharded.is_cpu
        for line in WRITES.strip().splitlines() + draws:
            sharded.data, whole = plain.cos(), nn.Parameter(plain.cos())
            for weight in (sharded, whole):
                exec(line, names | {"w": weight})
            torch.testing.assert_close(sharded.full_tensor(), whole, msg=line)
        for line in READS.strip().splitlines():
            got, expected = (eval(line, names | {"w": weight}) for weight in (sharded, whole))
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, msg=line)
    with pytest.raises(RuntimeError, match="outside the step"):
        sharded[:3].sum().backward()
    with pytest.warns(UserWarning, match="a write to it would be lost"):
        torch.narrow(module.model.lm_head.weight.data, 0, 0, 3)


class TrainsAddedTokens(Base):
    def training_step(self, batch):
        self.model(**batch)
        weight = next(self.parameters())
        weight.data[40:60].mul_(0.5)
        return self.model(**batch).loss / weight.norm().item()

    def on_before_optimizer_step(self, _):
        self.model.lm_head.weight.grad[:60] = 0
        self.model.lm_head.weight.grad.data[90].zero_()
        for parameter in self.parameters():
            if torch.norm(parameter.grad) > 0.01:
                parameter.grad.mul_(0.01 / parameter.grad.norm().item())


class ClipsWithAScalar(Base):
    """FSDP cannot shard a parameter without dimensions, so it stays a plain tensor."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def training_step(self, batch):
        return (self.model(batch["input_ids"]).logits * self.temperature - 1).square().mean()

    def on_before_optimizer_step(self, _):
        self.model.lm_head.weight.grad.div_(grad_norm(self, 2)["grad_2.0_norm_total"])
        norm = clip_grad_norm_(self.parameters(), 0.1, error_if_nonfinite=True)
        if self.global_rank == 0:
            assert norm.item() > 0.1


class LogsANorm(Base):
    def on_before_optimizer_step(self, _):
        gradient = self.model.lm_head.weight.grad
        self.log("norm", torch.norm(gradient), prog_bar=True)
        if self.global_rank == 0:
            self.shown = self.trainer.progress_bar_metrics["norm"]
        self.expected = gradient.full_tensor().norm().item()


class ReadsAlone(Base):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            self.read(self.model.lm_head.weight.norm())


def use_sharded_tensors(options):
    run_lines(options)
    compare(TrainsAddedTokens, options=options)
    compare(ClipsWithAScalar, options=options)
    if options:
        return
    parity.trainer(options).fit(module := LogsANorm(), batches())
    assert module.global_rank or module.shown == pytest.approx(module.expected)
    for read in (lambda norm: norm.item(), lambda norm: norm > 1):
        with pytest.raises(RanksOutOfStep, match="out of step" if module.global_rank else "reads or indexes"):
            parity.trainer(options).fit(ReadsAlone(read), batches())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, TP], ids=["dp", "tp"])
def test_sharded_tensors_act_as_whole_ones(options):
    ranks.run(2, use_sharded_tensors, options)
