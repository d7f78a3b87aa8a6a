"""Giving each rank its part of a packed weight. It reads and quantizes only the blocks that the part touches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import Quantized
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.regions import Region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.four_bit.marks import Mark
from lightning_safety.parallel.four_bit.packed import (
    Packed,
    entries,
    pack_codes,
    packed_in,
    row_numbers,
    tensors_of,
    unpack_codes,
)

_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # values; on a CPU, bitsandbytes needs about 20 bytes to quantize one


@torch.no_grad()
def load(owner: nn.Module, name: str, mark: Mark, mesh: Mesh, home: torch.device) -> None:
    """Fill the sharded meta tensors of one weight, with shards on ``home``. A collective call."""
    codes, scales, _ = tensors_of(owner, name)
    shards = [torch.empty_like(tensor.detach(), device=home) for tensor in (codes, scales)]
    if mark.is_in_memory and mesh.topology.world_size > 1:  # as for any other weight, rank 0's values count
        parts = [part.to(mesh.device) for part in mark.whole()]
        for part in filter(Tensor.numel, parts):
            dist.broadcast(part, src=0)
        mark = Mark.of(Quantized(*parts), mark.format, mark.shape)
    with mesh.hosts.fail_together():
        quantized = _fill_codes(shards[0], mark, mesh.device)
    if mark.quantized is None:
        # Double quantization needs the scales of all blocks. Each is known to some rank, and is zero on the others.
        if mesh.topology.world_size > 1:
            dist.all_reduce(quantized.scales, dist.ReduceOp.MAX)
        quantized = bitsandbytes.with_scales(quantized.codes, quantized.scales, mark.format)
    _fill_scales(shards[1], quantized, mark)
    for parameter, shard in zip((codes, scales), shards, strict=True):
        torch.utils.swap_tensors(parameter, nn.Parameter(shard, requires_grad=False))
    setattr(owner, entries(name)[2], packed_in(owner)[name].state(quantized).to(mesh.device))


def pack_into(codes: Tensor, scales: Tensor, mark: Mark) -> Tensor:
    """Fill two tensors, sharded or whole, from the whole weight and without the other ranks. Returns the state."""
    mark = Mark.of(quantized := mark.whole(), mark.format, mark.shape)
    _fill_codes(codes, mark, quantized.codes.device)
    _fill_scales(scales, quantized, mark)
    return Packed.whole(mark.format, mark.shape).state(quantized)


def pack_whole(mark: Mark) -> tuple[Tensor, Tensor, Tensor]:
    """The three entries of a weight in a full state dict."""
    codes, scales, _ = Packed.whole(mark.format, mark.shape).empty(torch.empty(0, device="cpu"))
    return codes, scales, pack_into(codes, scales, mark).cpu()


def locate(packed: Packed, codes: Tensor) -> Packed:
    """Note the rows and experts that this rank has once FSDP has gathered the weight."""
    if not isinstance(codes, DTensor):
        return packed
    mesh, sizes, starts = codes.device_mesh, list(codes.shape), [0] * codes.ndim
    cuts = [(index, placement.dim) for index, placement in enumerate(codes.placements) if hasattr(placement, "dim")]
    for index, dim in cuts[1:]:  # the first is FSDP's
        sizes[dim] //= mesh.size(index)
        starts[dim] += sizes[dim] * mesh.get_local_rank(index)
    return replace(packed, starts=(*starts[:-1], packed.starts[-1]))


def _fill_codes(shard: Tensor, mark: Mark, device: torch.device) -> Quantized:
    """Returns what is known of the scales. If the weight had to be quantized, that is fp32 for this rank's blocks."""
    (*_, height, columns), size = mark.shape, mark.format.blocksize
    given = None if mark.quantized is None else mark.quantized()
    scales = torch.zeros(math.ceil(math.prod(mark.shape) / size) if given is None else 0, device=device).float()
    target, (*leading, own_rows, own_bytes) = local(shard), _ranges(shard)
    own = range(2 * own_bytes.start, min(2 * own_bytes.stop, columns))
    # Widen to whole blocks: by columns if each row begins one, and else to all columns of the rows that do.
    wide = _widened(own, size, columns) if columns % size == 0 else range(columns)
    step, total = size // math.gcd(columns, size), math.prod(mark.shape[:-1])
    matrices = product(*leading) if target.numel() else ()
    for matrix, index in zip(target.view(-1, *target.shape[-2:]) if target.numel() else (), matrices, strict=True):
        first = own_rows.start + height * sum(index)  # there is one leading dimension at most
        for part, rows in _pieces(matrix, first, max(1, _AT_ONCE.get(device.type, 2**24) // len(wide))):
            tall = _widened(rows, step, total)
            if given is None:
                codes, found = bitsandbytes.quantize(_read(mark, tall, wide).to(device), mark.format)
                _box(scales, tall, wide, columns, size).copy_(found.view_as(_box(scales, tall, wide, columns, size)))
            else:
                codes = _box(given.codes, tall, wide, columns, 2).flatten()
            single = unpack_codes(codes)[: len(tall) * len(wide)].view(len(tall), len(wide))
            part.copy_(pack_codes(single[_within(rows, tall), _within(own, wide)]))
    return given or Quantized(target, scales, scales[:0], scales[:0])


def _fill_scales(shard: Tensor, quantized: Quantized, mark: Mark) -> None:
    scales, (*rows, own) = quantized.scales, _ranges(shard)
    numbers = row_numbers(mark.shape, [part.start for part in rows], [*map(len, rows)], scales.device)
    blocks = numbers * mark.shape[-1] // mark.format.blocksize + torch.arange(own.start, own.stop, device=scales.device)
    if blocks.numel():
        local(shard).copy_(scales[blocks.clamp_(max=len(scales) - 1)].view(shard.dtype))


def _read(mark: Mark, rows: range, columns: range) -> Tensor:
    """The rows are counted through all experts."""
    assert mark.read is not None
    height, across = mark.shape[-2], slice(columns.start, columns.stop)
    parts = []
    for expert in range(rows.start // height, math.ceil(rows.stop / height)):
        down = slice(max(rows.start - expert * height, 0), min(rows.stop - expert * height, height))
        region: Region = (slice(expert, expert + 1), down, across)[-len(mark.shape) :]
        parts.append(mark.read(region).flatten(0, -2))
    return torch.cat(parts)


def _box(flat: Tensor, rows: range, columns: range, width: int, per_item: int) -> Tensor:
    """A view of the codes or the scales for whole blocks. ``per_item`` values go to one item of ``flat``."""
    items = flat[rows.start * width // per_item : math.ceil(rows.stop * width / per_item)]
    if len(columns) == width:
        return items
    return items.view(len(rows), -1)[:, columns.start // per_item : columns.stop // per_item]


def _pieces(matrix: Tensor, first: int, height: int) -> Iterator[tuple[Tensor, range]]:
    for number, part in enumerate(matrix.split(height)):
        yield part, range(first + number * height, first + number * height + len(part))


def _ranges(shard: Tensor) -> list[range]:
    return [range(size)[part] for size, part in zip(shard.shape, local_region(shard), strict=True)]


def _widened(span: range, step: int, end: int) -> range:
    return range(span.start // step * step, min(math.ceil(span.stop / step) * step, end))


def _within(span: range, outer: range) -> slice:
    return slice(span.start - outer.start, span.stop - outer.start)
