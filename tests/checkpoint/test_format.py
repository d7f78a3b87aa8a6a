"""Checkpoints that earlier releases wrote must keep opening.

``version-1.ckpt`` is ``write`` on two ranks, with torch 2.7 and lightning 2.4. Never write it again: for a new
version of the format, add another.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from tests.support import ranks, training


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(3.0))

    def training_step(self, batch):
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(steps, batch_size, path=None):
    trainer = training.trainer(max_steps=steps)
    rows = torch.arange(24.0).view(8, 3).cos()
    trainer.fit(Line(), DataLoader(rows, batch_size), ckpt_path=path)
    return trainer


def write(path):
    fit(2, batch_size=1).save_checkpoint(path)


def resumed_and_unbroken(path):
    return training.state(fit(4, 2, path)), training.state(fit(4, 2))


def test_format_version_1_resumes(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("version-1.ckpt"), tmp_path / "old.ckpt")
    ((resumed, unbroken),) = ranks.run(1, resumed_and_unbroken, path)
    assert resumed.keys() == unbroken.keys() > {"weight", "weight/exp_avg"}
    for name in unbroken:
        np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-5)
