"""Matrix products that accumulate in a wider dtype than their operands have."""

import torch
from torch import Tensor

_TAKES_OUT_DTYPE = hasattr(torch.ops.aten.addmm, "dtype_out")  # from torch 2.8, and on CUDA alone


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where ``total`` may be fp32 and the operands half precision."""
    if left.dtype != total.dtype and total.is_cuda and _TAKES_OUT_DTYPE:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.bfloat16:
        total += left @ right
    else:  # a product in fp16 could overflow
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
