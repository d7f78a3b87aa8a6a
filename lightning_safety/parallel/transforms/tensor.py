"""Tensor parallelism: each rank holds some of a block's heads and some of its MLP's width.

At rest the weights are DTensors, so that optimizers and checkpoints know the whole. While the block runs, plain local
tensors stand in for them: a custom kernel that is handed a DTensor reads a null pointer.
"""

from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_safety.compat.experts import adapted_parameters, as_buffers
from lightning_safety.distributed.collectives import all_gather, all_reduce, local_chunk, reduce_scatter
from lightning_safety.distributed.mesh import Group, Mesh
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.linear import base_layer, biases, linear_kind, split_dims
from lightning_safety.parallel.plan.tensor_parallel.styles import GATHER_OUTPUT, SPLIT_INPUT
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.experts.tensor import divide_experts
from lightning_safety.parallel.transforms.quantize import split_columns
from lightning_safety.parallel.wrapping import Forward, Wrapper, standing_in


def connect_projections(plan: BlockPlan, state: ForwardState, mesh: Mesh) -> None:
    """Add the collectives that each style needs."""
    for path, style in plan.styles.items():
        projection, group = plan.block.get_submodule(path), mesh.tensor
        if style.routed:
            divide_experts(projection, group, plan.always_recomputed)
        if style.dim == 0 and (kind := linear_kind(projection)) and kind.output_width:
            vars(base_layer(projection))[kind.output_width] //= group.size
        if style == GATHER_OUTPUT:
            projection.register_forward_hook(partial(_gather_features, group), prepend=True)
        if style == SPLIT_INPUT:
            projection.register_forward_pre_hook(partial(_take_features, group))
        if style.dim == 1:
            projection.register_forward_hook(partial(_add_up, group, state, path in plan.scattering), prepend=True)


def split_weights(plan: BlockPlan, left_out: Set[nn.Parameter], mesh: Mesh) -> Wrapper:
    """Turn the block's parameters into DTensors. The wrapper has it compute with their local parts."""
    dims: dict[nn.Parameter, int | None] = {}
    summed: set[nn.Parameter] = set()
    for path, style in plan.styles.items():
        dims |= split_dims(projection := plan.block.get_submodule(path), style.dim)
        if style.dim == 1:  # every rank adds the bias before their outputs are summed
            summed.update(biases(projection))
            dims |= split_columns(base_layer(projection), mesh.tensor)

    slots = {
        (module, name): parameter
        for module in plan.block.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter not in left_out and not isinstance(parameter, DTensor)  # as expert parallelism's are
    }
    divided = [slot for slot, parameter in slots.items() if parameter in summed]
    adapted = adapted_parameters(plan.block) & slots.keys()
    distributed = {parameter: _distribute(parameter, dims.get(parameter), mesh) for parameter in slots.values()}
    for (module, name), parameter in slots.items():
        setattr(module, name, distributed[parameter])
    is_replicated = {slot: dims.get(parameter) is None for slot, parameter in slots.items()}

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        tensors = {}
        together: dict[torch.dtype, dict[tuple[nn.Module, str], DTensor]] = {}
        for slot, replicated in is_replicated.items():
            weight = getattr(*slot)
            if replicated and weight.requires_grad:
                together.setdefault(weight.dtype, {})[slot] = weight
            else:
                (tensors[slot],) = _LocalParts.apply(mesh.tensor, weight)
        for weights in together.values():
            tensors.update(zip(weights, _LocalParts.apply(mesh.tensor, *weights.values()), strict=True))
        tensors |= {slot: tensors[slot] / mesh.tensor.size for slot in divided}
        tensors |= as_buffers({slot: tensors.pop(slot) for slot in adapted})
        with standing_in(tensors):
            return inner(*args, **kwargs)

    return forward


def _distribute(parameter: nn.Parameter, dim: int | None, mesh: Mesh) -> nn.Parameter:
    part = parameter.data if dim is None else local_chunk(parameter.data, dim, mesh.tensor)
    placement = Replicate() if dim is None else Shard(dim)
    return nn.Parameter(DTensor.from_local(part, mesh.along_tensor, [placement]), parameter.requires_grad)


class _LocalParts(torch.autograd.Function):
    """Weights' local parts. FSDP averages their gradients over all but the tensor-parallel ranks; this does the rest.

    The weights have one placement. If that is replicated, their gradients travel in one all-reduce.
    """

    @staticmethod
    def forward(ctx: Any, group: Group, *weights: DTensor) -> tuple[Tensor, ...]:
        ctx.mesh, ctx.placements, ctx.group = weights[0].device_mesh, weights[0].placements, group
        ctx.set_materialize_grads(False)
        return tuple(weight.to_local().detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        parts = [gradient / ctx.group.size for gradient in gradients if gradient is not None]
        if parts and ctx.placements[0].is_replicate():
            summed = all_reduce(torch.cat([part.flatten() for part in parts]), ctx.group)
            pieces = summed.split_with_sizes([part.numel() for part in parts])
            parts = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
        wholes = (DTensor.from_local(part, ctx.mesh, ctx.placements) for part in parts)
        return None, *(None if gradient is None else next(wholes) for gradient in gradients)


def _gather_features(group: Group, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return all_gather(output, -1, group)


def _take_features(group: Group, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return local_chunk(inputs[0], -1, group), *inputs[1:]


def _add_up(group: Group, state: ForwardState, scatters: bool, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return reduce_scatter(output, -2, group) if scatters and state.length is not None else all_reduce(output, group)
