"""A run so small that dozens fit into one launch."""

import math

import torch
from lightning import Callback, LightningModule
from torch.utils.data import DataLoader

from tests.support import ranks, training


class Counter(LightningModule):
    """It calls ``event(module)`` after step ``at``. Its mask and its bounds hold infinity by design."""

    def __init__(self, at=None, event=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.bounds = torch.nn.Parameter(torch.tensor([-math.inf, math.inf]), requires_grad=False)
        self.register_buffer("mask", torch.zeros(2))
        self.at, self.event = at, event

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, batch):
        self.mask[0] = -math.inf
        self.log("score", -float(self.global_step))
        return self.weight.sum()

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        if self.global_step + 1 == self.at:  # the step is counted once this returns
            self.event(self)

    def configure_optimizers(self):
        return torch.optim.Adam([self.weight], 0.1)


def trainer(*callbacks: Callback, strategy=None, **options):
    if strategy is None:
        return training.trainer(*callbacks, **options)
    keeps = any(hasattr(callback, "dirpath") for callback in callbacks)
    return ranks.trainer(strategy=strategy, callbacks=list(callbacks), enable_checkpointing=keeps, **options)


def fit(trainer, module=None, path="last"):
    """The step at which the run started."""
    trainer.fit(module := module or Counter(), DataLoader(torch.zeros(80, 1)), ckpt_path=path)
    return module.first_step
