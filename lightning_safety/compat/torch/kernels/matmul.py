"""The precision of matrix products: wide accumulation, and TF32's two generations of switches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where ``total`` may be fp32 and the operands half precision."""
    watched = torch._C._len_torch_dispatch_stack() > 0  # FlopCounterMode fails on out_dtype; fake tensors prove nothing
    if left.dtype != total.dtype and not watched and _widens(total.device, left.dtype, total.dtype):
        _add_widened(total, left, right)
    elif left.dtype == torch.bfloat16:
        total += left @ right
    else:  # a product in fp16 could overflow
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _add_widened(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@cache
def _widens(device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> bool:
    """Try it, since no version number tells: some builds that have ``out_dtype`` refuse it, or refuse a wide total."""
    start = 2.0**20  # what is added to it would be lost in half precision
    total, ones = torch.full((8, 8), start, dtype=wide, device=device), torch.ones(16, 8, dtype=narrow, device=device)
    try:
        _add_widened(total, ones.T, ones)
    except (RuntimeError, TypeError):
        return False
    return bool((total == start + len(ones)).all())


@contextmanager
def full_float32() -> Iterator[None]:
    """Have matrix products and convolutions keep all bits of fp32, whatever the user chose for training."""
    with ExitStack() as restore:
        switches: list[tuple[object, str, object]] = [(torch.backends.cudnn, "enabled", False)]
        try:
            chosen = torch.get_float32_matmul_precision()
        except RuntimeError:  # the user has set the newer switches
            switches += [(b.matmul, "fp32_precision", "ieee") for b in (torch.backends.cuda, torch.backends.mkldnn)]
        else:
            if chosen != "highest":
                restore.callback(torch.set_float32_matmul_precision, chosen)
                torch.set_float32_matmul_precision("highest")
        for holder, name, value in switches:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
