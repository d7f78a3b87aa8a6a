"""Gradients and parameters as torch's wrappers, scaler, fused optimizers and first FSDP present them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.optim import Adam, AdamW, Optimizer

_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def norms(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The 2-norm of each tensor, summed in ``dtype``. A GPU takes them all in a few kernels."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def gradients_of(output: Tensor, inputs: list[Tensor], gradient: Tensor) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad``, with the graph kept, and past ``engine_intercepted``."""
    run = torch.autograd.graph._engine_run_backward
    return run((output,), (gradient,), True, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False)


def is_scalar(node: Any) -> bool:
    """Whether a node of autograd's graph made single numbers only."""
    return not any(output.shape for output in node._input_metadata)


def unscales_in_step(optimizer: Optimizer) -> bool:
    """Whether Lightning leaves this optimizer's gradients scaled until its step, as it does for fused ones."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def can_skip_on(device: torch.device, optimizer: Optimizer) -> bool:
    """Whether the optimizer's whole step is left out, with no word from the host, by a flag on this device."""
    return type(optimizer) in (Adam, AdamW) and all(
        group["fused"] and all(parameter.device == device for parameter in group["params"])
        for group in optimizer.param_groups
    )


def set_skip_flag(optimizer: Optimizer, flag: Tensor | None) -> None:
    """Hand over that flag as the loss scaler does, or take it away."""
    if flag is None:
        del vars(optimizer)["found_inf"]
    else:
        vars(optimizer)["found_inf"] = flag.float()


def set_searched_weights(lbfgs: Optimizer, weights: list[Tensor]) -> None:
    """L-BFGS has a list of its own beside its parameter group."""
    vars(lbfgs)["_params"] = weights


def unwrapped_name(name: str) -> str:
    """A parameter's name without what FSDP, checkpointing and ``torch.compile`` put into it."""
    return _WRAPPERS.sub("", name)


def flat_shard_counts(module: nn.Module) -> dict[Tensor, int]:
    """Into how many pieces the first FSDP has cut each parameter. Its pieces look like plain tensors."""
    counts = {}
    for unit, flat in _flat_parameters(module):
        count = 1 if unit.sharding_strategy is ShardingStrategy.NO_SHARD else unit.world_size
        counts.update(dict.fromkeys(flat._params or [flat], count))
    return counts


def unflattened_shapes(module: nn.Module) -> dict[Tensor, torch.Size] | None:
    """The shapes that parameters had before the first FSDP flattened them, or None if it has replaced them."""
    shapes: dict[Tensor, torch.Size] = {}
    for _, flat in _flat_parameters(module):
        if flat._params is None:
            return None
        shapes.update(zip(flat._params, flat._shapes, strict=True))
    return shapes


def _flat_parameters(module: nn.Module) -> list:
    units = FullyShardedDataParallel.fsdp_modules(module)
    return [(unit, unit._flat_param) for unit in units if unit._flat_param is not None]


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
