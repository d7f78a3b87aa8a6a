"""Reading a part of a tensor that is put together from others, without reading the rest of them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Region = tuple[slice, ...]  # of the first dimensions; the others are whole
aten = torch.ops.aten


class Read(Protocol):
    def __call__(self, region: Region = ()) -> Tensor: ...


class RegionTracer(TorchDispatchMode):
    """Follows meta tensors through stacking, joining, splitting and transposing."""

    def __init__(self) -> None:
        super().__init__()
        self._reads: dict[Tensor, Read] = {}

    def follow(self, meta: Tensor, read: Read) -> Tensor:
        self._reads[meta] = read
        return meta

    def read_of(self, meta: Tensor) -> Read | None:
        """None if any other operator had a part in it."""
        return self._reads.get(meta)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = list(args[0]) if args and isinstance(args[0], list | tuple) else list(args[:1])
        if not (inputs and all(isinstance(tensor, Tensor) and tensor in self._reads for tensor in inputs)):
            return result
        reads, kind = [self._reads[tensor] for tensor in inputs], func.overloadpacket
        if kind in (aten.clone, aten.detach, aten.alias):
            self._reads[result] = reads[0]
        elif kind is aten.transpose:
            self._note(result, _transposed, reads[0], *args[1:])
        elif kind in (aten.stack, aten.cat):
            sizes = [1 if kind is aten.stack else tensor.shape[_dim(args, 1)] for tensor in inputs]
            self._note(result, _joined, reads, sizes, _dim(args, 1) % result.ndim, kind is aten.stack)
        elif kind in (aten.split, aten.split_with_sizes):
            starts = accumulate((part.shape[_dim(args, 2)] for part in result), initial=0)
            for part, start in zip(result, starts, strict=False):
                self._note(part, _shifted, reads[0], _dim(args, 2), start)
        elif func._schema.is_mutable:
            del self._reads[inputs[0]]
        return result

    def _note(self, meta: Tensor, rule: Callable[..., Tensor], *arguments: Any) -> None:
        self._reads[meta] = partial(_read, meta, partial(rule, *arguments))


def _dim(args: Sequence[Any], position: int) -> int:
    return args[position] if len(args) > position else 0


def _read(meta: Tensor, rule: Callable[[list[slice]], Tensor], region: Region = ()) -> Tensor:
    """Rules get a slice with both ends for every dimension, and none that is empty."""
    padded = [*region, *[slice(None)] * (meta.ndim - len(region))]
    if not meta[region].numel():
        return torch.empty(meta[region].shape, dtype=meta.dtype, device="cpu")
    return rule([slice(*part.indices(size)[:2]) for part, size in zip(padded, meta.shape, strict=True)]).to(meta.dtype)


def _transposed(read: Read, one: int, other: int, box: list[slice]) -> Tensor:
    box[one], box[other] = box[other], box[one]
    return read(tuple(box)).transpose(one, other)


def _shifted(read: Read, dim: int, start: int, box: list[slice]) -> Tensor:
    box[dim] = slice(box[dim].start + start, box[dim].stop + start)
    return read(tuple(box))


def _joined(reads: list[Read], sizes: list[int], dim: int, is_stack: bool, box: list[slice]) -> Tensor:
    parts = []
    for read, size, start in zip(reads, sizes, accumulate(sizes, initial=0), strict=False):
        own = slice(max(box[dim].start - start, 0), min(box[dim].stop - start, size))
        if own.start < own.stop:
            parts.append(read((*box[:dim], *([] if is_stack else [own]), *box[dim + 1 :])))
    return torch.stack(parts, dim) if is_stack else torch.cat(parts, dim)
