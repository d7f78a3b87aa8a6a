"""The weights that transformers keeps in fp32 in a half-precision model, such as some routers.

An FSDP unit has one dtype, and units of their own would add collectives to blocks that some ranks skip. These weights
are few, so every rank keeps them whole instead.
"""

from collections.abc import Set
from typing import Any

import torch
from torch import nn

from lightning_safety.compat.transformers_weights import float32_names
from lightning_safety.parallel.structure import Stack, find_models, has_forward
from lightning_safety.parallel.wrapping import Forward, around


def float32_weights(module: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """Those that stay in fp32 when the others are used in ``dtype``."""
    found = set()
    for model in find_models(module):
        weights = dict(model.named_parameters(remove_duplicate=False))
        found |= {weights[name] for name in float32_names(model, weights, dtype) if weights[name].is_floating_point()}
    return found


def embeds_in_float32(stack: Stack, kept: Set[nn.Parameter]) -> bool:
    """Whether the model means its hidden states to be in fp32 between the blocks."""
    return any(isinstance(part, nn.Embedding) and part.weight in kept for part in stack.owner.children())


def spare_from_autocast(module: nn.Module, kept: Set[nn.Parameter], device: torch.device) -> None:
    """Turn autocast off in the modules that have only such weights, or it would round them after all."""
    if kept.isdisjoint(module.parameters()):
        return
    if not (has_forward(module) and kept >= set(module.parameters())):
        for child in module.children():
            spare_from_autocast(child, kept, device)
        return

    @around(module)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return inner(*args, **kwargs)
