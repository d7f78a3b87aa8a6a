"""A module that costs nothing to train, for tests of what the Trainer does around it."""

import os
import warnings
from contextlib import contextmanager

import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from tests.support import parity


def rank():
    return int(os.environ["RANK"])


def line():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


def rows(count=4):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(0))


def own_rows(count=2):
    """A loader with so many batches of one row, which no other rank has."""
    size = int(os.environ["WORLD_SIZE"])
    return DataLoader(rows(count * size)[rank() :: size])


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen = line(), []

    def loss(self, batch):
        return self.model(batch).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return parity.SGD(self.parameters())


def module(**methods):
    """A ``Line`` with these methods in place of its own."""
    return type("Changed", (Line,), methods)()


def trainer(options=None, **settings):
    return parity.trainer(options, **{"num_sanity_val_steps": 0} | settings)


@contextmanager
def warned_of(words):
    """Yields a list, which afterwards holds the warnings that have these words."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in caught if words in str(warning.message)]
