"""A small classifier that really learns, with faults that can be planted in its run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_safety.compat.torch.sharding.dtensor import local
from tests.support import monitored

WIDTH, CLASSES = 16, 8


def batches(count, rows=32, task=0, seed=0, noise=0.0):
    """``task`` chooses the rule behind the labels, and ``noise`` is the share of them that are drawn at random."""
    rule = torch.randn(WIDTH, CLASSES, generator=torch.Generator().manual_seed(task))
    generator = torch.Generator().manual_seed(1000 + seed)
    inputs = torch.randn(count, rows, WIDTH, generator=generator)
    random = torch.randint(CLASSES, (count, rows), generator=generator)
    labels = torch.where(torch.rand(count, rows, generator=generator) < noise, random, (inputs @ rule).argmax(-1))
    return [{"x": x, "y": y} for x, y in zip(inputs, labels, strict=True)]


class Block(nn.Module):
    def __init__(self, dropout, batch_norm):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Identity()
        self.up, self.drop, self.down = nn.Linear(WIDTH, 32), nn.Dropout(dropout), nn.Linear(32, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(self.norm(hidden)).relu()))


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


class Learner(L.LightningModule):
    """Each rank takes its share of the rows of each of ``data``."""

    def __init__(self, data, optimizer=adam, schedule=None, dropout=0.0, batch_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(dropout, batch_norm) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.data, self.optimizer, self.schedule, self.seen = data, optimizer, schedule, []

    def loss(self, batch):
        hidden = batch["x"]
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy(self.head(hidden).float(), batch["y"])

    def training_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        self.log("loss", loss := self.loss(batch))
        return loss

    def train_dataloader(self):
        rank, size = self.global_rank, self.trainer.world_size
        return DataLoader([{key: rows[rank::size] for key, rows in b.items()} for b in self.data], batch_size=None)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        if self.schedule is None:
            return optimizer
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule), "interval": "step"}
        ]


@dataclass(eq=False)
class Plant(L.Callback):
    """Calls ``fault(trainer)`` on the last rank, or on all, before the batches with these indices."""

    fault: Callable
    at: tuple
    everywhere: bool = True

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in self.at and (self.everywhere or trainer.global_rank == trainer.world_size - 1):
            with torch.no_grad():
                self.fault(trainer)


def trained(trainer):
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return [local(weight) for group in groups for weight in group["params"] if weight.requires_grad]


def scramble(trainer):
    for weight in trained(trainer):
        weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel())))


def spoil(trainer):
    trained(trainer)[0].view(-1)[:1] = math.nan


def inflate(trainer):
    """Finite weights, on which every loss overflows."""
    for weight in trained(trainer):
        weight.mul_(1e20)


def held_out_loss(weights, **options):
    module = Learner([], **options).eval()
    module.load_state_dict(weights)
    return module.loss(batches(1, rows=1024, seed=99)[0]).item()


def fit(module, callbacks, layout="one_device", ckpt_path=None, **options):
    options.setdefault("enable_checkpointing", any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in callbacks))
    trainer = monitored.trainer(layout, callbacks, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def history(rollback):
    return [(entry["step"], entry["to_step"]) for entry in rollback.state_dict()["rollbacks"]]


def without(data, stretches, accumulation=1):
    """The batches that a run has learnt from, given its ``history``."""
    undone = {step for last, first in stretches for step in range(first, last + 1)}
    return [batch for index, batch in enumerate(data) if index // accumulation not in undone]
