"""A small run with a fault planted on one rank."""

import ctypes
import os
import signal
import time

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from lightning_safety.diagnosis.sources import diagnose
from tests.support import models, ranks

TEXT = "the patient was discharged on Tuesday"


def stall():
    time.sleep(100)


def pause():
    time.sleep(3)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def segfault():
    ctypes.string_at(0)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(100)


def fail():
    raise KeyError("planted")


class Planted(LightningModule, Dataset):
    """Calls ``fault`` at ``phase``, after two steps, on the rank ``at``."""

    def __init__(self, fault, phase, at):
        super().__init__()
        self.model, self.rows = models.model(), models.rows(24, kind="full")
        self.fault, self.phase, self.at = fault, phase, at

    def reach(self, phase):
        if (phase, self.global_rank, self.global_step) == (self.phase, self.at, 2):
            self.fault()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reach("loader")
        return self.rows[index] | {"text": TEXT}

    def training_step(self, batch, index):
        self.reach("step")
        return self.model(input_ids=batch["input_ids"], labels=batch["labels"]).loss

    def on_save_checkpoint(self, checkpoint):
        self.reach("save")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(folder, callbacks, fault=None, phase="step", at=1, **options):
    module = Planted(fault, phase if fault else None, at)
    if phase == "save":
        callbacks, options = (
            [*callbacks, ModelCheckpoint(every_n_train_steps=2)],
            options | {"enable_checkpointing": True},
        )
    ranks.trainer(default_root_dir=folder, callbacks=callbacks, max_steps=4, **options).fit(module, DataLoader(module))


def verdict(folder):
    return [(finding.cause, finding.ranks) for finding in diagnose([folder], print)]


def evidence(folder):
    return diagnose([folder], print)[0].evidence
