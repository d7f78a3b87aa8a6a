"""Weight averaging. torch averages integers through fp32 and truncates them, which would garble packed weights."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.parallel.four_bit.packed import packed_in, tensors_of


@torch.no_grad()
def sparing_packed(update: Callable[..., None], average: nn.Module, model: nn.Module, *args: Any) -> None:
    """Call ``update(average, model, ...)``, but leave ``average`` with the very codes and scales of ``model``."""
    update(average, model, *args)
    for mine, theirs in zip(filter(packed_in, average.modules()), filter(packed_in, model.modules()), strict=True):
        for name in packed_in(mine):
            for target, source in zip(tensors_of(mine, name), tensors_of(theirs, name), strict=True):
                local(target).copy_(local(source))


@cache
def spare_from_averaged_models() -> None:
    """From now on, in this process."""
    stock = AveragedModel.update_parameters

    @wraps(stock)
    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        sparing_packed(stock, self, model)

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
