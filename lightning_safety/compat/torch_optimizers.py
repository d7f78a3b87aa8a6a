"""Fused optimizers over weights on several meshes, which older releases of torch refuse to step in one call."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

_TAKES_SEVERAL_MESHES = torch.__version__ >= "2.11"


@contextmanager
def one_mesh_per_group(optimizer: Optimizer) -> Iterator[None]:
    """Where that is needed, the optimizer finds each of its fused groups split by mesh. Its state is by parameter."""
    groups = optimizer.param_groups
    if _TAKES_SEVERAL_MESHES or len(parts := [part for group in groups for part in _by_mesh(group)]) == len(groups):
        yield
        return
    optimizer.param_groups = parts
    try:
        yield
    finally:
        optimizer.param_groups = groups


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    meshes = defaultdict(list)
    for parameter in group["params"] if group.get("fused") else ():
        meshes[getattr(parameter, "device_mesh", None)].append(parameter)
    return [group | {"params": parameters} for parameters in meshes.values()] if len(meshes) > 1 else [group]
