"""The state of torchao's low-bit Adam, which is quantized in blocks of consecutive elements. Imports no torchao."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

ADAM = "torchao._AdamBase"
_SMALLEST_QUANTIZED = 4096


class Parts(NamedTuple):
    """What a quantized moment consists of: bytes, and one number for each block."""

    codes: Tensor
    scale: Tensor


def parts_of(value: object) -> Parts | None:
    """None for anything but a quantized moment."""
    moment: Any = value
    is_quantized = type(value).__module__.startswith("torchao.optim.")
    return Parts(moment.codes.view(torch.uint8), moment.scale) if is_quantized else None


def new_moment(optimizer: Any, key: str, weight: Tensor, parts: Parts) -> Tensor:
    """The entry ``key`` of a plain weight's state."""
    moment = optimizer._new_buffer(weight, key == "exp_avg")
    room = parts_of(moment)
    if room is None or any(mine.numel() != given.numel() for mine, given in zip(room, parts, strict=True)):
        raise ValueError(
            f"The checkpoint's optimizer state has other bits or another block_size than this "
            f"{type(optimizer).__name__}. Build the optimizer as it was when it was saved."
        )
    for mine, given in zip(room, parts, strict=True):
        mine.copy_(given.reshape(mine.shape))
    return moment


def quantizes_alike(optimizer: Any, whole: int, shard: int, run: int | None) -> bool:
    """Whether shards get the blocks that their whole tensor would. Each consists of runs of consecutive elements."""
    if whole < _SMALLEST_QUANTIZED or optimizer.block_size == math.inf:
        return True
    return run is not None and shard >= _SMALLEST_QUANTIZED and run % optimizer.block_size == 0


def rounds_at_random(optimizer: Any) -> bool:
    return getattr(optimizer, "bf16_stochastic_round", False)
