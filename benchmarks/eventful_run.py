"""Trains a tiny mixture of experts through a spike, a NaN, a divergence and a crash, and writes the run's report.

python -m benchmarks.eventful_run FOLDER
"""

import sys
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import MixtralConfig, MixtralForCausalLM

from lightning_safety import Rollback, safety_callbacks
from lightning_safety.cli.commands import run_command

STEPS, SPIKE, NAN, DIVERGENCE, CRASH = 400, 110, 150, 220, 330


class Troubled(L.LightningModule):
    def __init__(self, crashes: bool) -> None:
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
        config = MixtralConfig(vocab_size=256, num_hidden_layers=4, router_aux_loss_coef=0.1, **sizes)
        self.model = MixtralForCausalLM(config)
        self.crashes = crashes

    def on_train_batch_start(self, batch: torch.Tensor, batch_idx: int) -> None:
        if batch_idx == CRASH and self.crashes:
            raise OSError("The data's disk has gone away.")
        if batch_idx == DIVERGENCE:
            self.model.lm_head.weight.data.normal_(0, 0.5)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        if batch_idx == SPIKE:
            batch = torch.full_like(batch, 255)
        loss = self.model(batch, labels=batch, output_router_logits=True).loss
        return loss * torch.nan if batch_idx == NAN else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main(folder: Path) -> None:
    L.seed_everything(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = text[: len(text) // 48 * 48].view(-1, 48)
    loader = DataLoader(rows[torch.randperm(len(rows))], batch_size=8)
    for crashes in (True, False):
        saver = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=50, save_last=True)
        trainer = L.Trainer(
            default_root_dir=folder,
            callbacks=[*safety_callbacks(Rollback(every_n_steps=25)), saver],
            max_steps=STEPS,
            gradient_clip_val=1.0,
            log_every_n_steps=5,
            logger=False,
            devices=1,
        )
        with suppress(OSError):
            trainer.fit(Troubled(crashes), loader, ckpt_path=None if crashes else "last")
    run_command(["report", str(folder)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
