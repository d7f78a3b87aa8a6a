"""The functions and layers of bitsandbytes, which is imported only once there is a 4-bit weight."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

NESTED_BLOCK = 256  # scales that share one second-level scale under double quantization


class Format(NamedTuple):
    """How one weight is quantized, and how it is used."""

    quant_type: str  # "nf4" or "fp4"
    double: bool  # the scales are quantized in turn
    dtype: torch.dtype  # of the values that were quantized
    compute_dtype: torch.dtype | None = None  # of a linear layer's product; None for that of its input
    blocksize: int = 64  # consecutive values that share one scale
    transposed: bool = False  # from how the architecture has it, as GPT-2's Conv1D becomes a Linear


class Quantized(NamedTuple):
    """A whole weight as bitsandbytes holds it. All four are flat, and the last two are empty unless ``double``."""

    codes: Tensor  # two to a byte
    scales: Tensor  # one for each block: bytes if ``double``, else fp32
    nested: Tensor
    offset: Tensor


def functional() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise ImportError(f"4-bit weights need bitsandbytes ({error}). Run `pip install bitsandbytes`.") from None
    return bitsandbytes.functional


def quantize(values: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """The codes and the fp32 scales of whole blocks. Only the end of a weight may be a part of one."""
    codes, state = functional().quantize_4bit(values.contiguous(), blocksize=form.blocksize, quant_type=form.quant_type)
    return codes.flatten(), state.absmax


def with_scales(codes: Tensor, scales: Tensor, form: Format) -> Quantized:
    """The second half of ``quantize_4bit``, for which it takes all of a weight's fp32 scales."""
    if not form.double:
        return Quantized(codes, scales, scales.new_empty(0), scales.new_empty(0))
    offset = scales.mean()
    small, state = functional().quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
    return Quantized(codes, small, state.absmax, offset.reshape(1))


def dequantize(codes: Tensor, scales: Tensor, quant_type: str, blocksize: int, dtype: torch.dtype) -> Tensor:
    """The values of whole blocks with fp32 scales. All three are flat."""
    library, most, parts = functional(), 2**30 // blocksize, []  # the kernels count elements in 32 bits
    for blocks, absmax in zip(codes.view(-1, blocksize // 2).split(most), scales.split(most), strict=True):
        shape = torch.Size([len(blocks), blocksize])
        state = library.QuantState(absmax, shape, blocksize=blocksize, quant_type=quant_type, dtype=dtype)
        parts.append(library.dequantize_4bit(blocks.view(-1, 1), state).flatten())
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def float_scales(scales: Tensor, nested: Tensor, offset: Tensor) -> Tensor:
    """All of a weight's scales in fp32, from their double quantization."""
    levels = scale_levels(scales.device)
    return functional().dequantize_blockwise(scales, absmax=nested, code=levels, blocksize=NESTED_BLOCK).add_(offset)


@cache
def scale_levels(device: torch.device) -> Tensor:
    """What each byte of a quantized scale stands for."""
    with torch.inference_mode(False), torch.device("cpu"):
        return functional().create_dynamic_map().to(device)


def is_linear_4bit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", ()))


def is_quantized_parameter(parameter: nn.Parameter) -> bool:
    return type(parameter).__module__.startswith("bitsandbytes.")


def take_apart(weight: Any) -> tuple[Quantized, Format, torch.Size]:
    """The contents of a ``Params4bit``, whatever its ``quant_storage``."""
    if getattr(weight.quant_state, "packing_format_for_cpu", False):  # inference on a CPU has rearranged it
        weight.data, weight.quant_state = functional()._convert_weight_packed_for_cpu_inverse(
            weight.data, weight.quant_state
        )
    return _contents(weight.data, weight.quant_state)


def from_stored(data: Tensor, statistics: Mapping[str, Tensor]) -> tuple[Quantized, Format, torch.Size]:
    """The same, from a weight's tensors in a folder that was saved in 4 bits."""
    return _contents(data, functional().QuantState.from_dict(dict(statistics), data.device))


def _contents(data: Tensor, state: Any) -> tuple[Quantized, Format, torch.Size]:
    codes, form = data.flatten().view(torch.uint8), Format(state.quant_type, False, state.dtype, None, state.blocksize)
    if data.is_floating_point() and len(codes) != (state.shape.numel() + 1) // 2:
        raise ValueError(
            f"The codes of a 4-bit weight were cast to {data.dtype} as if they were numbers, which destroys them. "
            "transformers 4.51 does that to a folder whose bnb_4bit_quant_storage is not the model's dtype. Load the "
            "model with lightning_safety.from_pretrained in configure_model, and do not cast it."
        )
    if not state.nested:
        return with_scales(codes, state.absmax.float(), form), form, state.shape
    if state.state2.blocksize == NESTED_BLOCK and state.state2.code.equal(scale_levels(data.device)):
        quantized = Quantized(codes, state.absmax, state.state2.absmax, state.offset.float().reshape(1))
        return quantized, form._replace(double=True), state.shape
    scales = functional().dequantize_blockwise(state.absmax, state.state2) + state.offset  # by another release's levels
    return with_scales(codes, scales.float(), form), form, state.shape


def as_parameter(quantized: Quantized, form: Format, shape: torch.Size) -> nn.Parameter:
    """A ``Params4bit`` with the same values."""
    from bitsandbytes.nn import Params4bit

    codes, scales, nested, offset = quantized
    scales = float_scales(scales, nested, offset) if form.double else scales
    settings: dict[str, Any] = {"blocksize": form.blocksize, "quant_type": form.quant_type}
    state = functional().QuantState(scales, shape, dtype=form.dtype, **settings)
    return Params4bit(codes.view(-1, 1), False, state, compress_statistics=form.double, bnb_quantized=True, **settings)
