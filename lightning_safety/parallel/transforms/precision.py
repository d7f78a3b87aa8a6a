"""Having tensors of different dtypes meet under half precision as they do in one process."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import without_mode
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.parallel.autocast import AutocastWhereMixed
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.module import Plan
from lightning_safety.parallel.plan.structure import has_forward
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around, standing_in, wrap

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def match_dtypes(module: nn.Module, plan: Plan, device: torch.device, options: Options) -> None:
    if options.compute_dtype.itemsize > 2:
        return
    _keep_norm_dtypes(module)
    if options.is_mixed:
        _spare_from_autocast(module, plan.float32, device)
    else:
        _autocast_where_mixed(module, plan, device, options)


def cast_input(block: nn.Module, dtype: torch.dtype) -> Wrapper:
    """Cast the hidden states, whatever the embeddings, the caller or a hook made."""
    signature = Signature(block)

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        hidden = signature.first(args, kwargs)
        if isinstance(hidden, Tensor) and hidden.is_floating_point():
            args, kwargs = signature.with_first(hidden.to(dtype).contiguous(), args, kwargs)
        return inner(*args, **kwargs)

    return forward


def _autocast_where_mixed(module: nn.Module, plan: Plan, device: torch.device, options: Options) -> None:
    """A step does that throughout, but a Hugging Face model needs it only where it holds a buffer in fp32."""

    def with_it(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with options.autocast(device):
            return inner(*args, **kwargs)

    def without_it(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with without_mode(AutocastWhereMixed):
            return inner(*args, **kwargs)

    for model in find_models(module):
        for part in model.modules():
            buffers = (b for name, b in part.named_buffers(recurse=False) if traits.ROTARY_TABLE not in name)
            if any(buffer.dtype == torch.float32 for buffer in buffers):
                wrap(part, with_it)
        wrap(model, without_it)
    for block in (each.block for stack in plan.stacks if stack.stack.model is None for each in stack.blocks):
        wrap(block, with_it)  # for its recomputation, which is outside the step


def _spare_from_autocast(module: nn.Module, kept: Set[nn.Parameter], device: torch.device) -> None:
    """Turn autocast off in the modules that have only weights in fp32, or it would round them after all."""
    if kept.isdisjoint(module.parameters()):
        return
    if not (has_forward(module) and kept >= set(module.parameters())):
        for child in module.children():
            _spare_from_autocast(child, kept, device)
        return

    @around(module)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return inner(*args, **kwargs)


def _keep_norm_dtypes(module: nn.Module) -> None:
    """Have torch's norms take half-precision weights, and return the dtype that they were given."""
    for norm in module.modules():
        if isinstance(norm, nn.LayerNorm):  # CUDA's autocast would hand fp32 to the modules that follow
            norm.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype) if inputs else output)
        elif isinstance(norm, _BATCH_NORMS) and norm.affine and norm.track_running_stats:
            _match_running_statistics(norm)


def _match_running_statistics(norm: Any) -> None:
    @around(norm)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with standing_in(
            {(norm, name): getattr(norm, name).to(norm.running_mean.dtype) for name in ("weight", "bias")}
        ):
            return inner(*args, **kwargs)
