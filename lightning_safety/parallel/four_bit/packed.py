"""The three tensors that stand for a 4-bit weight ``W`` of shape (..., rows, columns), whatever the layout.

- ``W_codes`` has bitsandbytes' codes, two to a byte, row by row.
- ``W_scales`` has for each row the scales of the blocks that it touches. bitsandbytes counts blocks through the
  flattened weight, so where they do not divide a row, two rows have a scale in common. Scales in fp32 are kept as
  their bits, which nothing casts.
- ``W_state`` is a small buffer that every rank has whole: the format, and the second level of double quantization.

A part of the first two can be dequantized by itself, given where it lies in the whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import NESTED_BLOCK, Format, Quantized

ATTRIBUTE = "packed_weights"  # of a module: a ``Packed`` by each weight's name
_QUANT_TYPES, _DTYPES = ("fp4", "nf4"), (torch.float32, torch.float16, torch.bfloat16)
_HEADER = 2  # numbers of the state: the columns, and the format as four bytes


@dataclass(frozen=True)
class Packed:
    """A weight's format and shape, and the part of it with which this rank computes."""

    format: Format
    shape: tuple[int, ...]
    starts: tuple[int, ...]  # in each dimension
    width: int  # the number of columns; the other sizes are those of the tensors

    @classmethod
    def whole(cls, form: Format, shape: Sequence[int]) -> "Packed":
        return cls(form, tuple(shape), (0,) * len(shape), shape[-1])

    @classmethod
    def described_by(cls, state: Tensor, codes_shape: Sequence[int]) -> "Packed":
        quant_type, dtype, blocksize, transposed = state[1:_HEADER].view(torch.uint8).tolist()
        form = Format(_QUANT_TYPES[quant_type], len(state) > _HEADER, _DTYPES[dtype], None, 2**blocksize)
        return cls.whole(form._replace(transposed=bool(transposed)), (*codes_shape[:-1], int(state[0])))

    def require_alike(self, state: Tensor, name: str) -> None:
        """Raise unless a stored ``state`` has this format. NF4 and FP4 have the same shapes, so nothing else tells."""
        stored, own = Packed.described_by(state, self.shape).format, self.format
        if (stored.quant_type, stored.double) != (own.quant_type, own.double):
            there, here = (form.quant_type + " with double quantization" * form.double for form in (stored, own))
            raise ValueError(
                f"{name} was saved in {there}, and this model has it in {here}. Load the model with "
                f"bnb_4bit_quant_type={stored.quant_type!r} and bnb_4bit_use_double_quant={stored.double}."
            )

    def from_column(self, start: int, width: int) -> "Packed":
        return replace(self, starts=(*self.starts[:-1], start), width=width)

    def empty(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The three tensors, without values."""
        (*rows, columns), form = self.shape, self.format
        second_level = 1 + math.ceil(math.prod(self.shape) / form.blocksize / NESTED_BLOCK)
        per_row = scales_per_row(columns, form.blocksize)
        return (
            like.new_empty((*rows, math.ceil(columns / 2)), dtype=torch.uint8),
            like.new_empty((*rows, per_row), dtype=torch.uint8 if form.double else torch.int32),
            like.new_empty(_HEADER + form.double * second_level, dtype=torch.int32),
        )

    def state(self, quantized: Quantized) -> Tensor:
        form = self.format
        fields = _QUANT_TYPES.index(form.quant_type), _DTYPES.index(form.dtype), int(math.log2(form.blocksize))
        described = torch.tensor([*fields, form.transposed], dtype=torch.uint8).view(torch.int32)
        header = torch.tensor([self.shape[-1], int(described)], dtype=torch.int32, device=quantized.nested.device)
        return torch.cat([header, quantized.offset.view(torch.int32), quantized.nested.view(torch.int32)])

    def quantized(self, codes: Tensor, scales: Tensor, state: Tensor) -> Quantized:
        """The whole weight as bitsandbytes holds it, from the whole tensors."""
        (*rows, columns), size = self.shape, self.format.blocksize
        first = row_numbers(self.shape, self.starts, rows, codes.device) * columns // size
        count = math.ceil(math.prod(self.shape) / size)
        blocks = (first + torch.arange(scales.shape[-1], device=codes.device)).clamp_(max=count - 1)
        flat = scales.new_empty(count).index_put_((blocks,), scales)
        offset, nested = state[_HEADER:].view(torch.float32).tensor_split([1])
        codes = pack_codes(unpack_codes(codes)[..., :columns].flatten())
        return Quantized(codes, flat if self.format.double else flat.view(torch.float32), nested, offset)

    def dequantize(
        self, codes: Tensor, scales: Tensor, state: Tensor, dtype: torch.dtype, after: Tensor | None = None
    ) -> Tensor:
        """``after`` keeps a compiler from doing this any sooner, and so from keeping forward's result for backward."""
        form = self.format
        part = form.quant_type, form.blocksize, self.shape, self.starts, self.width
        return torch.ops.lightning_safety.dequantize(codes, scales, state, after, *part, dtype)


def entries(name: str) -> tuple[str, str, str]:
    """What a state dict has in the place of a weight."""
    return f"{name}_codes", f"{name}_scales", f"{name}_state"


def packed_in(module: nn.Module) -> dict[str, Packed]:
    """The module's own packed weights."""
    return vars(module).get(ATTRIBUTE, {})


def tensors_of(module: nn.Module, name: str) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, state = entries(name)
    return getattr(module, codes), getattr(module, scales), getattr(module, state)


def scales_per_row(columns: int, blocksize: int) -> int:
    """The most blocks that a row touches. It begins at a multiple of their common divisor."""
    return math.ceil((columns + blocksize - math.gcd(columns, blocksize)) / blocksize)


def row_numbers(shape: Sequence[int], starts: Sequence[int], sizes: Sequence[int], device: torch.device) -> Tensor:
    """The place of each row of a part among all rows of the whole, as a tensor of the shape (*sizes, 1)."""
    numbers = torch.arange(starts[0], starts[0] + sizes[0], device=device)
    for whole, start, size in zip(shape[1:], starts[1:], sizes[1:], strict=False):
        numbers = numbers[..., None] * whole + torch.arange(start, start + size, device=device)
    return numbers[..., None]


def unpack_codes(codes: Tensor) -> Tensor:
    """One code to a byte, along the last dimension."""
    return torch.stack([codes >> 4, codes & 15], -1).flatten(-2)


def pack_codes(single: Tensor) -> Tensor:
    single = nn.functional.pad(single, (0, single.shape[-1] % 2))
    return single[..., ::2] << 4 | single[..., 1::2]


@torch.library.custom_op("lightning_safety::dequantize", mutates_args=())
def _dequantize(
    codes: Tensor,
    scales: Tensor,
    state: Tensor,
    after: Tensor | None,
    quant_type: str,
    blocksize: int,
    shape: Sequence[int],
    starts: Sequence[int],
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    rows, columns, start = codes.shape[:-1], shape[-1], starts[-1]
    if not codes.numel():
        return codes.new_empty((*rows, width), dtype=dtype)
    # A tensor that could not be cut where the columns begin has all of them.
    first_code = start if 2 * codes.shape[-1] < columns else 0
    first_scale = start // blocksize if scales.shape[-1] < scales_per_row(columns, blocksize) else 0
    is_aligned = columns % blocksize == width % blocksize == 0 and scales.shape[-1] * blocksize == width

    if scales.dtype == torch.int32:
        scales = scales.view(torch.float32)
    else:
        offset, nested = state[_HEADER:].view(torch.float32).tensor_split([1])
        if is_aligned and 2 * codes.numel() == math.prod(shape):
            scales = bitsandbytes.float_scales(scales.flatten(), nested, offset)
        else:
            first_blocks = row_numbers(shape, starts, rows, codes.device) * columns // blocksize + first_scale
            groups = (first_blocks + torch.arange(scales.shape[-1], device=codes.device)) // NESTED_BLOCK
            levels = bitsandbytes.scale_levels(codes.device)[scales.int()]
            scales = levels * nested[groups.clamp_(max=len(nested) - 1)] + offset
    if is_aligned:
        return bitsandbytes.dequantize(codes.flatten(), scales.flatten(), quant_type, blocksize, dtype).view(*rows, -1)

    # The kernel gives each code's level, and every run of columns that lies within one block gets that block's scale.
    flat, run = (
        nn.functional.pad(codes.flatten(), (0, -codes.numel() % (blocksize // 2))),
        math.gcd(width, columns, blocksize),
    )
    ones = scales.new_ones(2 * len(flat) // blocksize)
    levels = bitsandbytes.dequantize(flat, ones, quant_type, blocksize, torch.float32)
    levels = levels[: 2 * codes.numel()].view(*rows, -1).narrow(-1, start - first_code, width)
    phases = row_numbers(shape, starts, rows, codes.device) * columns % blocksize
    blocks = (phases + torch.arange(start, start + width, run, device=codes.device)) // blocksize - first_scale
    return (levels.unflatten(-1, (-1, run)) * scales.gather(-1, blocks)[..., None]).flatten(-2).to(dtype)


@_dequantize.register_fake
def _(codes: Tensor, *others: object) -> Tensor:
    *_, width, dtype = others
    return codes.new_empty((*codes.shape[:-1], width), dtype=dtype)  # type: ignore[call-overload]
