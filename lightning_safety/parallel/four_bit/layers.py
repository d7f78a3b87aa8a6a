"""Modules that compute with packed weights, and keep no dequantized one for backward.

A module becomes an instance of a subclass, so it keeps its hooks, and the compiler one graph for all blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from lightning_safety.compat.experts import SHARE_SETTINGS
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.sharding.dtensor import full, local, with_local
from lightning_safety.parallel.four_bit.marks import oriented
from lightning_safety.parallel.four_bit.packed import ATTRIBUTE, Packed, packed_in, tensors_of
from lightning_safety.parallel.wrapping import Forward, standing_in, wrap, wrappers_of


class PackedModule(nn.Module):
    """What the subclasses have in common."""

    packed_weights: dict[str, Packed]
    weight_dtype: torch.dtype  # in which a plain weight would be used
    is_recomputed: Callable[[], bool] = bool  # whether the call that is under way is inside a checkpoint
    is_fused_head = False


@cache
def linear_class(base: type) -> type:
    """Computes as bitsandbytes' ``Linear4bit`` does."""

    def forward(self: Any, input: Tensor) -> Tensor:
        packed = self.packed_weights["weight"]
        dtype, device = packed.format.compute_dtype or input.dtype, "cpu" if input.is_cpu else "cuda"
        if dtype == torch.float32 and torch.is_autocast_enabled(device):  # which would round both sides anyway
            dtype = torch.get_autocast_dtype(device)
        bias, tensors = None if self.bias is None else self.bias.to(dtype), tensors_of(self, "weight")
        if self.is_fused_head:  # the fused loss takes the product apart, and needs the weight in forward alone
            return F.linear(input.to(dtype), packed.dequantize(*tensors, dtype), bias).to(input.dtype)
        return _Product.apply(input.to(dtype), bias, packed, *tensors).to(input.dtype)

    members = {"forward": forward, "weight": property(lambda self: weight_of(self, "weight"))}
    return type(f"Packed{base.__name__}", (base, PackedModule), members)


@cache
def general_class(base: Any, names: tuple[str, ...], is_adapted: bool) -> type:
    """Runs the module's own forward, such as that of stacked experts.

    PEFT adapts a parameter by putting a property of its own in its place, and ``adapted_forward`` goes around that.
    """

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return checkpoint(base.forward, self, *args, use_reentrant=False, **kwargs)
        return adapted_forward(self, self, partial(base.forward, self), *args, **kwargs)

    properties = {name: property(lambda self, name=name: weight_of(self, name)) for name in names}  # type: ignore[misc]
    return type(f"Packed{base.__name__}", (base, PackedModule), {} if is_adapted else {"forward": forward} | properties)


def adapted_forward(outer: nn.Module, owner: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``inner`` with ``owner``'s weights dequantized, and again in backward unless all of the block runs again."""
    if owner.is_recomputed() or not torch.is_grad_enabled():
        with dequantized(owner):
            return inner(*args, **kwargs)
    # By backward, a split block has its whole parameters and its whole number of experts again.
    slots = [(part, name) for part in outer.modules() for name, _ in part.named_parameters(recurse=False)]
    slots += [(part, name) for part in outer.modules() for name in SHARE_SETTINGS if name in vars(part)]
    now = {slot: getattr(*slot) for slot in slots}

    def run(*args: Any, **kwargs: Any) -> Any:
        with standing_in(now), dequantized(owner):
            return inner(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def go_around(adapter: nn.Module) -> None:
    """Have PEFT's wrapper for a parameter find that parameter dequantized."""
    wrap(adapter, partial(adapted_forward, adapter, next(filter(packed_in, adapter.modules()))))


def goes_around(module: nn.Module) -> bool:
    return any(getattr(wrapper, "func", None) is adapted_forward for wrapper in wrappers_of(module))


def unsplit(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """The class and the attributes with which a copy of a packed module computes with whole weights."""
    weights = {name: Packed.whole(packed.format, packed.shape) for name, packed in packed_in(module).items()}
    kind = next(kind for kind in type(module).__mro__ if PackedModule in kind.__bases__)
    return kind, {ATTRIBUTE: weights, "weight_dtype": module.weight_dtype}


@contextmanager
def dequantized(module: nn.Module) -> Iterator[None]:
    """Within the block the module has its packed weights as buffers, if it has any."""
    buffers = vars(module)["_buffers"]
    names = [name for name in packed_in(module) if name not in buffers]
    buffers |= {name: weight_of(module, name) for name in names}
    try:
        yield
    finally:
        for name in names:
            buffers.pop(name, None)


def weight_of(module: Any, name: str) -> Tensor:
    """The values, for code that reads them without calling the module. Between steps a matrix is sharded."""
    if name in module._buffers:
        return module._buffers[name]
    if name in module._parameters:  # during a merge
        return module._parameters[name]
    packed, (codes, scales, state) = module.packed_weights[name], tensors_of(module, name)
    if not isinstance(codes, DTensor):
        return oriented(packed.dequantize(codes, scales, state, module.weight_dtype), module, packed.format)
    if codes.ndim > 2:  # FSDP may have cut the codes and the scales of experts along different dimensions
        whole = Packed.whole(packed.format, packed.shape)
        return whole.dequantize(full(codes), full(scales), state, module.weight_dtype)
    *rows, _ = local_region(codes)
    is_cut = 2 * local(codes).shape[-1] < packed.shape[-1]
    part = packed if is_cut else packed.from_column(0, packed.shape[-1])
    part = replace(part, starts=(*(row.start for row in rows), part.starts[-1]))
    values = part.dequantize(local(codes), local(scales), state.to(local(codes).device), module.weight_dtype)
    return oriented(with_local(codes, values, packed.shape), module, packed.format)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, packed: Packed, *tensors: Tensor) -> Tensor:
        ctx.packed, (codes, scales, state) = packed, tensors
        ctx.save_for_backward(*tensors)
        output = F.linear(input, packed.dequantize(codes, scales, state, input.dtype, after=input.detach()), bias)
        return output if torch.compiler.is_compiling() else output.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        packed, (codes, scales, state), to_input, to_bias = ctx.packed, ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            # bitsandbytes rounds to the dtype of the original weight here, though not in forward.
            dtype = gradient.dtype if packed.format.dtype == torch.float32 else packed.format.dtype
            to_input = gradient @ packed.dequantize(codes, scales, state, dtype, after=gradient.detach()).to(
                gradient.dtype
            )
        if ctx.needs_input_grad[1]:
            to_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return to_input, to_bias, None, None, None, None
