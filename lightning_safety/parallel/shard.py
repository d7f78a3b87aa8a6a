"""FSDP2 itself."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lightning_safety.compat.torch_fsdp import outside_inference_mode
from lightning_safety.compat.torch_gradient_mean import ensure_mean
from lightning_safety.parallel.float32 import float32_weights
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.structure import find_models
from lightning_safety.parallel.wrapping import Arguments, Signature


class Root(nn.Module):
    """The FSDP unit of all weights outside the blocks. Never called, it lets the user's module keep its class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        raise NotImplementedError


def unshardable(module: nn.Module, dtype: torch.dtype = torch.float16) -> set[nn.Parameter]:
    """What every rank keeps whole: single numbers, integer tables, and what stays in fp32 beside ``dtype``.

    The default has all that any precision leaves whole.
    """
    return {p for p in module.parameters() if p.ndim == 0 or not p.is_floating_point()} | float32_weights(module, dtype)


def shard(unit: nn.Module, mesh: DeviceMesh, left_out: set[nn.Parameter], options: Options) -> None:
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
        ignored_params=left_out,
    )
    unit.register_forward_pre_hook(_gather_for_inference, prepend=True)


def _gather_for_inference(unit: Any, _: Any) -> None:
    if torch.is_inference_mode_enabled():
        with outside_inference_mode():
            unit.unshard()


def cast_hidden_states(block: nn.Module, dtype: torch.dtype) -> None:
    """Enter a stack in the compute dtype, whatever the embeddings or the caller made."""
    signature = Signature(block)

    def cast(_: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        hidden = signature.first(args, kwargs)
        if isinstance(hidden, Tensor) and hidden.is_floating_point():
            return signature.with_first(hidden.to(dtype).contiguous(), args, kwargs)
        return None

    block.register_forward_pre_hook(cast, with_kwargs=True)


def cast_inputs_of_own_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Without autocast, what the user's code makes from fp32 buffers could not meet half-precision weights."""
    theirs = {part for model in find_models(module) for part in model.modules()}
    for layer in module.modules():
        is_torchs = type(layer).__module__.startswith("torch.nn.")
        if is_torchs and layer not in theirs and isinstance(getattr(layer, "weight", None), Tensor):
            cast_hidden_states(layer, dtype)
