"""FSDP2 itself, and the weights as it needs them: with the right dtype, the right device, and rank 0's values."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from lightning_safety.compat.torch.sharding.dtensor import local, quiet_gathers
from lightning_safety.compat.torch.sharding.fsdp import (
    ensure_mean,
    explaining_uneven_splits,
    outside_inference_mode,
    units_in,
)
from lightning_safety.compat.torch.sharding.uneven import cut_unevenly
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import Message, Phase, as_bytes, checksum, sync_check
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.anatomy import has_stacked_weights
from lightning_safety.parallel.plan.module import Plan
from lightning_safety.parallel.runtime.root import Root
from lightning_safety.parallel.transforms.precision import needs_master_weight
from lightning_safety.parallel.transforms.quantize import check_quantized

_MOST_EXCESS = 1.05  # of a rank's share of the experts, before the copies that an uneven cut takes are worth it


def check_weights(module: nn.Module, mesh: Mesh) -> None:
    """Refuse weights that cannot be sharded, and modules that differ between the ranks."""
    check_quantized(module)
    for name, parameter in module.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"{name} is already sharded. This strategy shards the module itself: leave out your own calls of "
                "fully_shard and parallelize_module."
            )
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run a lazy module once before the Trainer gets it.")
    shapes = checksum([(name, p.shape, p.requires_grad, p.is_meta) for name, p in module.named_parameters()])
    if (replies := sync_check(mesh, Message(Phase.SETUP, payload=shapes))).differ("payload"):
        everyone = replies.by_rank("payload")
        odd = [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]
        raise ValueError(
            f"The module of {name_ranks(odd)} differs from rank 0's in the names, shapes or freezing of its "
            "parameters. Build the same module on every rank."
        )


@torch.no_grad()
def place(
    parameters: Iterable[nn.Parameter], mesh: Mesh, options: Options, in_float32: Collection[nn.Parameter] = ()
) -> None:
    """Move parameters to the device, in the dtype in which they are kept. Those on the meta device stay there."""
    for parameter in parameters:
        # A weight that never changes needs no fp32 master: if it came in the dtype in which it is used, it stays so.
        stays = not parameter.is_floating_point() or (
            not needs_master_weight(parameter) and parameter.dtype == options.compute_dtype
        )
        dtype = torch.float32 if parameter in in_float32 else parameter.dtype if stays else options.master_dtype
        parameter.data = _from_rank_zero(parameter.data.to(dtype), mesh)


def place_buffers(module: nn.Module, mesh: Mesh) -> None:
    """Buffers keep their dtype: rotary tables in half precision would lose the far positions."""
    for buffer in module.buffers():
        buffer.data = _from_rank_zero(buffer.data, mesh)


def shard_root(module: nn.Module, plan: Plan, mesh: Mesh, options: Options) -> Root:
    """Make one unit of all that the blocks have left."""
    place([p for p in module.parameters() if not isinstance(p, DTensor)], mesh, options, plan.float32)
    quiet_gathers()
    shard(root := Root(module), mesh.all_ranks, plan.replicated, options)
    return root


def shard(unit: nn.Module, mesh: DeviceMesh, left_out: Set[nn.Parameter], options: Options) -> None:
    ensure_mean(mesh)
    reduce_dtype = torch.promote_types(options.compute_dtype, torch.float32)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu") if options.cpu_offload else OffloadPolicy()
    stacks, ranks = list(_stacked_weights(unit, left_out)), mesh.size(mesh.ndim - 1)
    cuts = {weight: Shard(_even_dim(weight, ranks)) for *_, weight in stacks}
    with explaining_uneven_splits():
        fully_shard(
            unit,
            mesh=mesh,
            shard_placement_fn=cuts.get,
            # The root's weights are the first that backward needs.
            reshard_after_forward=options.reshard_after_forward and not isinstance(unit, Root),
            # FSDP would cast every input, the fp32 rotary tables of some models included.
            mp_policy=MixedPrecisionPolicy(options.compute_dtype, reduce_dtype, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=set(left_out),
        )
    for module, name, weight in stacks:
        if hasattr(module, "num_experts") and _is_better_cut_by_rows(weight, ranks):
            cut_unevenly(unit, module.get_parameter(name), weight)


def prefetch_inner_units(blocks: Sequence[Any]) -> None:
    """In backward a block's experts prefetch the block before, so let the block itself prefetch that one's experts."""
    for (_, *earlier), (block, *inner) in pairwise(map(units_in, blocks)):
        if earlier and inner:
            block.set_modules_to_backward_prefetch(earlier)


def gather_for_inference(unit: Any, *_: Any) -> None:
    """A pre-hook, ahead of FSDP's own."""
    if torch.is_inference_mode_enabled():
        with outside_inference_mode():
            unit.unshard()


def _stacked_weights(unit: nn.Module, left_out: Set[nn.Parameter]) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Those that no unit inside this one has taken."""
    taken = {part for inner in units_in(unit) for part in inner.modules()}
    for module in () if isinstance(unit, Root) else filter(has_stacked_weights, unit.modules()):
        for name, weight in module.named_parameters(recurse=False):
            if module not in taken and weight not in left_out:
                yield module, name, weight


def _even_dim(weight: nn.Parameter, ranks: int) -> int:
    """FSDP would pad a few experts to the number of ranks, and leave most ranks nothing. It pads no other dimension."""
    return next((dim for dim, size in enumerate(local(weight).shape) if size % ranks == 0), 0)


def _is_better_cut_by_rows(weight: nn.Parameter, ranks: int) -> bool:
    """Whether the ranks divide none of its dimensions, and each expert's rows go round more evenly than the experts."""
    excess = [math.ceil(size / ranks) * ranks / size for size in local(weight).shape]
    return len(excess) == 3 and min(excess) > 1 and excess[0] > _MOST_EXCESS * excess[1]


def _from_rank_zero(tensor: Tensor, mesh: Mesh) -> Tensor:
    if tensor.is_meta:
        return tensor
    tensor = tensor.to(mesh.device).contiguous()
    if mesh.topology.world_size > 1 and tensor.numel():
        dist.broadcast(as_bytes(tensor), src=0)  # no backend takes every dtype
    return tensor
