"""Checkpoints that earlier releases wrote must keep opening.

``version-1.ckpt`` is ``write`` on two ranks, with torch 2.7 and lightning 2.4. ``released-7d531dd.ckpt`` is
``write_with_callbacks`` on two ranks, run on that commit with torch 2.13 and lightning 2.6. Never write them again: for
a new version of the format, add another.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from lightning_safety import ThroughputMeter, safety_callbacks
from tests.support import ranks, training


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(3.0))

    def training_step(self, batch):
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(steps, batch_size, path=None, callbacks=()):
    trainer = training.trainer(*callbacks, max_steps=steps)
    rows = torch.arange(24.0).view(8, 3).cos()
    trainer.fit(Line(), DataLoader(rows, batch_size), ckpt_path=path)
    return trainer


def write(path):
    fit(2, batch_size=1).save_checkpoint(path)


def write_with_callbacks(path):
    fit(2, batch_size=1, callbacks=safety_callbacks()).save_checkpoint(path)


def resumed_and_unbroken(path):
    return training.state(fit(4, 2, path)), training.state(fit(4, 2))


def test_format_version_1_resumes(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("version-1.ckpt"), tmp_path / "old.ckpt")
    ((resumed, unbroken),) = ranks.run(1, resumed_and_unbroken, path)
    assert resumed.keys() == unbroken.keys() > {"weight", "weight/exp_avg"}
    for name in unbroken:
        np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-5)


def resumed_with_callbacks(path):
    def run(path):
        trainer = fit(4, 1, path, callbacks := safety_callbacks())
        totals = next(callback for callback in callbacks if isinstance(callback, ThroughputMeter)).state_dict()
        return training.state(trainer), totals["samples"]

    return run(path), run(None)


def test_the_first_release_resumes_with_its_optimizer_and_its_callbacks_state(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("released-7d531dd.ckpt"), tmp_path / "old.ckpt")
    (resumed, samples), (unbroken, all_samples) = ranks.run(2, resumed_with_callbacks, path)[0]
    assert samples == all_samples == 8
    assert resumed.keys() == unbroken.keys() > {"weight", "weight/exp_avg"}
    for name in unbroken:
        np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-5)
