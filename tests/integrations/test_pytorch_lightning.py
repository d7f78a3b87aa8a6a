"""The Trainer of ``pytorch_lightning``. It is imported on the ranks alone, and there after this package."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy, GradientHealthMonitor, safety_callbacks
from tests.support import lines, parity, ranks, training


def old_module():
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.preempt_at = lines.line(), None

        def training_step(self, batch):
            if self.global_step == self.preempt_at:
                os.kill(os.getpid(), signal.SIGTERM)
            return self.model(batch).square().mean()

        def validation_step(self, batch):
            self.log(f"of rank {self.global_rank}", 1.0 + self.global_rank, sync_dist=True)

        def on_load_checkpoint(self, checkpoint):
            self.loaded = checkpoint["global_step"]

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Old()


def old_trainer(**options):
    import pytorch_lightning as pl

    return ranks.trainer(kind=pl.Trainer, **{"max_epochs": 1, "num_sanity_val_steps": 0} | options)


def clipped_in_one_process():
    model = lines.line()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, batch in enumerate(lines.rows(6).split(2)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = 0.1 * 0.9**step
        optimizer.step()
    return parity.whole_weights(model)


def train_with_both_packages():
    class Own(FSDP2SafeStrategy):
        def setup(self, trainer):
            super().setup(trainer)
            self.was_called = True

    expected, before, own = clipped_in_one_process(), parity.whole_weights(lines.line()), Own()
    for strategy, callbacks in [
        ("fsdp2_safe", GradientHealthMonitor()),
        (own, safety_callbacks()),
        ("ddp", safety_callbacks()),
    ]:
        module = old_module()
        trainer = old_trainer(
            strategy=strategy,
            callbacks=callbacks,
            gradient_clip_val=0.1,
            log_every_n_steps=1,
            use_distributed_sampler=False,
        )
        trainer.fit(module, lines.own_rows(3))
        parity.assert_same_update(before, parity.whole_weights(module.model), expected, 1e-4)
        assert trainer.callback_metrics["grad/norm"] > 0.1
    assert own.was_called
    assert old_trainer(strategy="fsdp2_safe").validate(old_module(), lines.own_rows(), verbose=False) == [
        {"of rank 0": 1, "of rank 1": 2}
    ]
    parity.assert_parity(gradient_clip_val=0.1, callbacks=safety_callbacks())


def test_one_process_trains_with_either_trainer():
    ranks.run(2, train_with_both_packages)


def preempt_and_resume(folder):
    import pytorch_lightning as pl

    def fit(preempt_at=None, **options):
        module = old_module()
        module.preempt_at = preempt_at
        saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last="link")
        trainer = old_trainer(
            strategy=FSDP2SafeStrategy(async_checkpoint=True),
            enable_checkpointing=True,
            callbacks=[saver, *safety_callbacks()],
        )
        trainer.fit(module, DataLoader(lines.rows(12), shuffle=True), **options)
        return module, training.state(trainer)

    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        fit(preempt_at=2)
    module, resumed = fit(ckpt_path="last")
    assert module.loaded == 3
    folder = folder / "unbroken"
    np.testing.assert_equal(resumed, fit()[1])


def test_a_preempted_run_resumes_from_last(tmp_path):
    ranks.run(2, preempt_and_resume, tmp_path)


def build_from_the_command_line_and_the_switch():
    from pytorch_lightning.cli import LightningCLI

    os.environ["LIGHTNING_SAFETY"], sys.argv = "1", ["train.py"]
    given = {
        "accelerator": "cpu",
        "strategy": {"class_path": "lightning_safety.FSDP2SafeStrategy", "init_args": {"cpu_offload": True}},
        "callbacks": [{"class_path": "lightning_safety.Watchdog"}],
    }
    trainer = LightningCLI(type(old_module()), args={"trainer": given}, run=False).trainer
    assert isinstance(trainer.strategy, FSDP2SafeStrategy)
    return [type(callback).__name__ for callback in trainer.callbacks]


def test_the_cli_and_the_switch_know_our_classes(entry_points):
    (names,) = ranks.run(1, with_site, sys.path[0], build_from_the_command_line_and_the_switch)
    assert [names.count(type(callback).__name__) for callback in safety_callbacks()] == [1] * len(safety_callbacks())


def with_site(site, function):
    sys.path.insert(0, site)
    return function()


@pytest.mark.slow
def test_the_old_package_may_be_imported_first_and_keeps_its_logger():
    program = """
import pytorch_lightning as pl
import lightning_safety
from lightning_utilities.core import rank_zero
assert rank_zero.log.name.startswith("pytorch_lightning.")
pl.Trainer(accelerator="cpu", strategy="fsdp2_safe", callbacks=lightning_safety.safety_callbacks())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
