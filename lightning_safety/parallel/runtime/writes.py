"""Writes to weights that FSDP would undo without a word."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.compat.torch.sharding.dtensor import own_part
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.wrapping import Forward

LOST = (
    "{} was changed in place during a step, where it is a gathered copy, so the change would be lost. Change it "
    "between steps, as in on_train_batch_end, or make it a buffer."
)


def check_none_replaced(module: nn.Module, units: Iterable[nn.Module]) -> None:
    """Call while no weight is gathered."""
    for new in (new for unit in units for new in fsdp.replacements(unit)):
        raise ValueError(
            f"{_name(module.named_parameters(), new)} was replaced after the module was sharded, and FSDP would put "
            "the old one back. Replace parameters in __init__ or configure_model. Later, write to them, as with "
            "parameter.data = values."
        )


class WriteAudit:
    is_on = False  # for the steps that compare the gathered weights with their shards

    def around_block(self, plan: BlockPlan, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        if self.is_on:
            check_none_written(plan.block, plan.block.named_parameters(plan.name))
        return output


@torch.no_grad()
def check_none_written(unit: nn.Module, names: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Compare a unit's gathered weights with its shards. This sees writes of any kind, but waits for the device."""
    for shard, copy in fsdp.copies(unit).items() if fsdp.is_gathered(unit) else ():
        assert isinstance(shard, DTensor)
        # Along the mesh's last dimension, by tensor or by expert parallelism.
        is_split = isinstance(copy, DTensor) or copy.shape != shard.shape
        values = copy.to_local() if isinstance(copy, DTensor) else copy
        mine = own_part(values, shard, range(shard.device_mesh.ndim - is_split))
        kept = shard.to_local().to(mine)
        if mine.numel() and not (torch.equal(mine, kept) or torch.allclose(mine, kept, 0, 0, equal_nan=True)):
            raise RuntimeError(LOST.format(_name(names, shard, copy)))


def _name(names: Iterable[tuple[str, nn.Parameter]], *versions: torch.Tensor) -> str:
    return next((name for name, p in names if any(p is one for one in versions)), "A weight")
