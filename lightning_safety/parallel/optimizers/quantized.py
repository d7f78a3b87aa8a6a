"""The moments of torchao's low-bit Adam, in a form that means the same in every layout.

A block is so many consecutive elements of the *whole* tensor, as in one process. Where each shard consists of such
blocks, a rank keeps torchao's own tensor for its shard. Otherwise, and in a checkpoint, a moment is a ``Quantized``.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_safety.compat import torchao
from lightning_safety.compat.torch.sharding.dtensor import full, local, own_part, spread_like, with_local


@dataclass(frozen=True)
class Quantized:
    """Either tensor may be sharded. It is no dictionary, since ``load_state_dict`` would cast what is in one."""

    codes: Tensor
    scale: Tensor

    @classmethod
    def of_whole(cls, parts: torchao.Parts, weight: DTensor) -> "Quantized":
        codes, scale = parts
        return cls(spread_like(codes, weight, codes.dtype) if codes.shape == weight.shape else codes, scale)

    @classmethod
    def of(cls, value: object) -> "Quantized | None":
        """An entry of an optimizer's state in this form, if it is quantized. Nothing is copied."""
        if not isinstance(value, DTensor):
            parts = torchao.parts_of(value)
            return value if isinstance(value, cls) else parts and cls(*parts)
        if (parts := torchao.parts_of(mine := local(value))) is None:
            return None
        dim = _innermost_split(value)

        def joined(part: Tensor) -> Tensor:
            if part.shape == mine.shape:
                return with_local(value, part)
            runs = part.view(*mine.shape[:dim], -1)
            return with_local(value, runs, (*value.shape[:dim], runs.shape[-1] * value.shape[dim] // mine.shape[dim]))

        return cls(*map(joined, parts))

    def whole_parts(self) -> torchao.Parts:
        return torchao.Parts(full(self.codes), full(self.scale))

    def own_parts(self, weight: Any) -> torchao.Parts:
        """Those of this rank's shard, for a weight that ``has_whole_blocks``."""

        def own(part: Tensor) -> Tensor:
            if isinstance(part, DTensor) and part.shape == weight.shape:
                return local(part)
            return own_part(full(part).reshape(*weight.shape[: _innermost_split(weight)], -1), weight)

        return torchao.Parts(own(self.codes), own(self.scale))


def has_whole_blocks(optimizer: Optimizer, weight: DTensor) -> bool:
    """Whether stepping the shards gives what stepping the whole would. All ranks get the same answer."""
    pieces = [1] * weight.ndim
    for size, placement in zip(weight.device_mesh.shape, weight.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            pieces[dim] *= size
    shard = [length // count for length, count in zip(weight.shape, pieces, strict=True)]
    is_even = math.prod(shard) * math.prod(pieces) == weight.numel()
    run = math.prod(shard[_innermost_split(weight) :]) if is_even else None
    return torchao.quantizes_alike(optimizer, weight.numel(), math.prod(shard), run)


def _innermost_split(weight: DTensor) -> int:
    return max(getattr(placement, "dim", 0) for placement in weight.placements)
