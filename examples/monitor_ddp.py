"""The callbacks on a plain model under Lightning's own ``ddp``, with three faults planted for them to find.

    python monitor_ddp.py

Rank 1 leaks host memory, one of its batches holds a NaN, and one has wild targets. The metrics go to a CSV file under
``lightning_logs/``.
"""

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_safety import GradientHealthMonitor, safety_callbacks


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))
        self.forgotten: list[torch.Tensor] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        if self.global_rank == 1:
            self.forgotten.append(torch.ones(2**20))  # 4 MiB a step
            inputs = inputs * {50: torch.nan}.get(self.global_step, 1)
            targets = targets * {90: 100}.get(self.global_step, 1)
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    L.seed_everything(0, verbose=False)
    inputs = torch.randn(120 * 2 * 256, 32)
    data = TensorDataset(inputs, inputs[:, :4].sum(1, keepdim=True).sin())
    trainer = L.Trainer(
        strategy="ddp",
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        log_every_n_steps=1,
        logger=CSVLogger("."),
        callbacks=safety_callbacks(GradientHealthMonitor(skip_spikes=True)),
    )
    trainer.fit(Regressor(), DataLoader(data, batch_size=256))


if __name__ == "__main__":
    main()
