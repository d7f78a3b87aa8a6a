"""FSDP2 itself."""

from collections.abc import Set
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.fsdp import ensure_mean, outside_inference_mode
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import Plan
from lightning_safety.parallel.runtime.root import Root
from lightning_safety.parallel.transforms.weights import place


def shard_root(module: nn.Module, plan: Plan, mesh: Mesh, options: Options) -> Root:
    """Make one unit of all that the blocks have left."""
    place([p for p in module.parameters() if not isinstance(p, DTensor)], mesh, options, plan.float32)
    shard(root := Root(module), mesh.all_ranks, plan.replicated, options)
    return root


def shard(unit: nn.Module, mesh: DeviceMesh, left_out: Set[nn.Parameter], options: Options) -> None:
    ensure_mean(mesh)
    reduce_dtype = torch.promote_types(options.compute_dtype, torch.float32)
    fully_shard(
        unit,
        mesh=mesh,
        # The root's weights are the first that backward needs.
        reshard_after_forward=options.reshard_after_forward and not isinstance(unit, Root),
        # FSDP would cast every input, the fp32 rotary tables of some models included.
        mp_policy=MixedPrecisionPolicy(options.compute_dtype, reduce_dtype, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
        if options.cpu_offload
        else OffloadPolicy(),
        ignored_params=set(left_out),
    )


def gather_for_inference(unit: Any, *_: Any) -> None:
    """A pre-hook, ahead of FSDP's own."""
    if torch.is_inference_mode_enabled():
        with outside_inference_mode():
            unit.unshard()
