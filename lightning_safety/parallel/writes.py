"""Writes to weights that FSDP would undo without a word."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat import torch_fsdp
from lightning_safety.compat.torch_dtensor import own_part

LOST = (
    "{} was changed in place during a step, where it is a gathered copy, so the change would be lost. Change it "
    "between steps, as in on_train_batch_end, or make it a buffer."
)


def check_none_replaced(module: nn.Module, units: Iterable[nn.Module]) -> None:
    """Call while no weight is gathered."""
    for new in (new for unit in units for new in torch_fsdp.replacements(unit)):
        raise ValueError(
            f"{_name(module, new)} was replaced after the module was sharded, and FSDP would put the old one back. "
            "Replace parameters in __init__ or configure_model; later, write to them, as with parameter.data = values."
        )


@torch.no_grad()
def check_none_written(module: nn.Module, unit: nn.Module) -> None:
    """Compare a unit's gathered weights with its shards. This sees writes of any kind, but waits for the device."""
    for shard, copy in torch_fsdp.copies(unit).items() if torch_fsdp.is_gathered(unit) else ():
        assert isinstance(shard, DTensor)
        is_split = isinstance(copy, DTensor)  # along the mesh's last dimension, by tensor parallelism
        values = copy.to_local() if isinstance(copy, DTensor) else copy
        mine = own_part(values, shard, range(shard.device_mesh.ndim - is_split))
        if mine.numel() and not torch.allclose(mine, shard.to_local().to(mine), 0, 0, equal_nan=True):
            raise RuntimeError(LOST.format(_name(module, shard, copy)))


def _name(module: nn.Module, *versions: torch.Tensor) -> str:
    return next((name for name, p in module.named_parameters() if any(p is one for one in versions)), "A weight")
