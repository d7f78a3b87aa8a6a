"""A script as a user would write it, for real launchers: ``job.py ROOT STRATEGY FAULT RANK``."""

import math
import os
import sys
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar

from lightning_safety import Watchdog, safety_callbacks
from tests.callbacks import planted
from tests.support.monitored import Regression


def main(root, strategy, fault, rank):
    def disturb(module, _):
        if (module.global_step, module.global_rank) == (5, int(rank)):
            getattr(planted, fault)()
        return math.nan if module.global_step == 3 else None

    torch.set_num_threads(1)
    saver = ModelCheckpoint(f"{root}/saved", "{step}", every_n_train_steps=2)
    callbacks = [*safety_callbacks(Watchdog(8)), saver, TQDMProgressBar()]
    options = {"logger": False, "max_epochs": 1, "log_every_n_steps": 1, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, default_root_dir=root, callbacks=callbacks, **options
    )
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == os.environ.get("RANK") == "1":
        time.sleep(3)  # so that rank 0 looks for this rank's address while the store still has the old one
    try:
        trainer.fit(Regression(20, disturb))
    except SystemExit:
        if trainer.is_global_zero:
            time.sleep(7)  # as a logger's upload takes; Lightning's launcher looks at its ranks every 5 s
            print("uploaded")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
