"""What each host runs: ``job.py SETTINGS``, where the settings are JSON."""

import json
import os
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_safety import FSDP2SafeStrategy, Watchdog, safety_callbacks

BATCH, STEPS = 6, 4


class Block(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Task(L.LightningModule):
    """It needs no transformers, whose import would take longer than all the rest."""

    def __init__(self, shared=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.shared = torch.nn.Sequential(Block(8, 8), Block(8, 8), torch.nn.Linear(8, 1)), shared

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if self.shared:
            (self.shared / f"training{self.global_rank}").touch()
            time.sleep(0.1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def rows(epoch):
    generator = torch.Generator().manual_seed(epoch)
    return torch.randn(BATCH * STEPS, 8, generator=generator), torch.randn(BATCH * STEPS, 1, generator=generator)


def main(scratch, shared, strategy="fsdp2_safe", epochs=1, resume=False, timeout=None, group_timeout=1800, came=None):
    rank, nodes, shared = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(shared)
    (shared / f"imported{rank}").touch()
    while len(list(shared.glob("imported*"))) < (came or nodes):  # a busy machine must not use up the short timeouts
        time.sleep(0.1)
    if strategy == "ddp":  # it stands in for NCCL, which finds its own way; the callbacks' gloo must too
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        torch.distributed.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=nodes,
        strategy=DDPStrategy() if strategy == "ddp" else FSDP2SafeStrategy(timeout=group_timeout),
        callbacks=safety_callbacks(Watchdog(timeout)),
        default_root_dir=scratch,
        max_epochs=epochs,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    module = Task(shared if epochs == -1 else None)
    share = TensorDataset(*(tensor[rank::nodes] for tensor in rows(epoch=int(resume))))
    trainer.fit(module, DataLoader(share, BATCH // nodes), ckpt_path=shared / "run.ckpt" if resume else None)
    trainer.save_checkpoint(shared / "run.ckpt")
    weights = {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in module.named_parameters()}
    torch.save({name: weight.detach() for name, weight in weights.items()}, Path(scratch, "weights.pt"))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
