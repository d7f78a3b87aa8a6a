"""A small run with everything that a resume has to get right: dropout, shuffling, Adam, a schedule and a callback."""

import os

import torch
from lightning import Callback, LightningModule
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy
from tests.support import models, ranks


class Module(LightningModule):
    def __init__(self, family="llama", seed=0, **changes):
        super().__init__()
        self.model = models.model(family, seed=seed, **changes)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())
        return self.model(**batch).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class LossSum(Callback):
    total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.total += outputs["loss"].item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def trainer(*callbacks, layout=None, **options):
    defaults = {"enable_checkpointing": any(hasattr(callback, "dirpath") for callback in callbacks)}
    strategy = FSDP2SafeStrategy(**{"verify": False} | (layout or {}))
    return ranks.trainer(strategy=strategy, callbacks=list(callbacks), **defaults | options)


def loader(count=12, batch_size=1, **options):
    return DataLoader(models.rows(count), batch_size=batch_size, shuffle=True, **options)


def whole(tensor):
    """As a NumPy array, which can be sent back from a rank."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().cpu().double().numpy()


def state(trainer):
    """All weights, optimizer state and learning rates, whole and by name."""
    module = trainer.lightning_module
    found = {name: whole(tensor) for name, tensor in module.state_dict().items()}
    for optimizer in trainer.optimizers:
        found["lr"] = whole(torch.tensor([group["lr"] for group in optimizer.param_groups], dtype=torch.float64))
        for name, parameter in module.named_parameters():
            found |= {f"{name}/{key}": whole(value) for key, value in optimizer.state.get(parameter, {}).items()}
    return found


def differences(one, other):
    """The names of what is not equal bit for bit."""
    names = sorted(one.keys() | other.keys())
    return [
        name for name in names if name not in one or name not in other or one[name].tobytes() != other[name].tobytes()
    ]


def rank():
    return int(os.environ["RANK"])
