"""Tensor parallelism: each peer holds some of a block's heads and some of its MLP's width.

At rest the weights are DTensors, so that optimizers and checkpoints know the whole. While the block runs, plain local
tensors stand in for them: a custom kernel that is handed a DTensor reads a null pointer.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_safety.compat.transformers_models import divide_output_width
from lightning_safety.control.mesh import Group, Mesh
from lightning_safety.parallel.anatomy import unadapted
from lightning_safety.parallel.collectives import gather, piece, scatter_total, total
from lightning_safety.parallel.experts import divide_experts
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.styles import GATHER_OUTPUT, SPLIT_INPUT, Plan, split_parameters
from lightning_safety.parallel.wrapping import Forward, around, standing_in


def connect_projections(
    block: nn.Module, plan: Plan, scattering: Collection[nn.Module], stack: Stack, mesh: Mesh
) -> None:
    """Add the collectives. Those in ``scattering`` leave each peer its own piece of a split sequence."""
    for projection in block.modules():
        if (style := plan.get(projection)) is None:
            continue
        if style.routed:
            divide_experts(projection, mesh.tensor)
        if style.dim == 0:
            divide_output_width(unadapted(projection), mesh.tensor.size)
        if style == GATHER_OUTPUT:
            projection.register_forward_hook(partial(_gather_features, mesh.tensor), prepend=True)
        if style == SPLIT_INPUT:
            projection.register_forward_pre_hook(partial(_take_features, mesh.tensor))
        if style.dim == 1:
            projection.register_forward_hook(
                partial(_add_up, mesh.tensor, stack, projection in scattering), prepend=True
            )


def split_weights(block: nn.Module, plan: Plan, left_out: set[nn.Parameter], mesh: Mesh) -> None:
    """Turn the block's parameters into DTensors, and have it compute with their local parts."""
    dims: dict[nn.Parameter, int | None] = {}
    summed: set[nn.Parameter] = set()
    for projection in filter(plan.__contains__, block.modules()):
        dims |= split_parameters(projection, plan[projection])
        if plan[projection].dim == 1:  # every peer adds the bias before their outputs are summed
            summed |= {parameter for parameter in projection.parameters() if parameter.ndim == 1}

    slots = {
        (module, name): parameter
        for module in block.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter not in left_out
    }
    biases = [slot for slot, parameter in slots.items() if parameter in summed]
    distributed = {parameter: _distribute(parameter, dims.get(parameter), mesh) for parameter in slots.values()}
    for (module, name), parameter in slots.items():
        setattr(module, name, distributed[parameter])
    names = list(slots)

    @around(block)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        tensors = {slot: _LocalPart.apply(getattr(*slot), mesh.tensor) for slot in names}
        tensors |= {slot: tensors[slot] / mesh.tensor.size for slot in biases}
        with standing_in(tensors):
            return inner(*args, **kwargs)


def _distribute(parameter: nn.Parameter, dim: int | None, mesh: Mesh) -> nn.Parameter:
    part = parameter.data if dim is None else piece(parameter.data, dim, mesh.tensor)
    placement = Replicate() if dim is None else Shard(dim)
    return nn.Parameter(DTensor.from_local(part, mesh.along_tensor, [placement]), parameter.requires_grad)


class _LocalPart(torch.autograd.Function):
    """A weight's local part. FSDP averages its gradient over all but the tensor-parallel ranks; this does the rest."""

    @staticmethod
    def forward(ctx: Any, weight: DTensor, group: Group) -> Tensor:
        ctx.mesh, ctx.placements, ctx.group = weight.device_mesh, weight.placements, group
        ctx.set_materialize_grads(False)
        return weight.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None
        gradient = gradient / ctx.group.size
        if ctx.placements[0].is_replicate():
            gradient = total(gradient, ctx.group)
        return DTensor.from_local(gradient, ctx.mesh, ctx.placements), None


def _gather_features(group: Group, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return gather(output, -1, group)


def _take_features(group: Group, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return piece(inputs[0], -1, group), *inputs[1:]


def _add_up(group: Group, stack: Stack, scatters: bool, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return scatter_total(output, -2, group) if scatters and stack.length is not None else total(output, group)
