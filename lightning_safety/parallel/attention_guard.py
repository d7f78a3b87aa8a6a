"""Keeping attention calls clear of two faults in the backward of fused kernels.

Flash attention accumulates the queries' gradient in a buffer of batch x heads x queries x head size, with the last two
rounded up, and indexes it with 32 bits. Rows of a batch do not interact, so splitting the call along it is exact.

cuDNN takes keys in tiles of 128, and leaves the empty half of a half-filled tile unmasked. For a query whose scores
all lie below -88.7, the weight of those missing keys overflows, and its gradient is NaN. Such calls get another kernel.

The guard sits in torch's dispatcher, in front of ``scaled_dot_product_attention``. There it sees every call, however
the function was imported, in recomputation and in tracing for ``torch.compile`` too, and no other operation pays.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from lightning_safety.compat.torch.compile import forget_traces

INDEX_LIMIT = 2**31

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_attend = _OPERATOR.decompose  # torch's own choice of kernel


@cache
def guard_attention() -> torch.library.Library:
    """Guard this process's attention calls from now on. The cache keeps the registration alive."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCUDA", "AutogradCPU"):  # on the CPU too, so that a trial there does what the GPUs will
        library.impl("scaled_dot_product_attention", _guarded, key)
    forget_traces(_OPERATOR, "attention_guard_2")  # a new number whenever the guard changes: traces are kept on disk
    return library


def largest_safe_batch(heads: int, queries: int, head_size: int) -> int:
    return INDEX_LIMIT // max(1, heads * _round_up(queries, 128) * _round_up(head_size, 32))


def _guarded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    inputs, args = (query, key, value, attn_mask), (dropout_p, is_causal)
    has_backward = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    if not has_backward or query.dim() != 4:  # the fused kernels take no other shape
        return _attend(*inputs, *args, **kwargs)
    attend = _attend_without_cudnn if _trips_cudnn(key, attn_mask, is_causal) else _attend
    batch, heads, queries, head_size = query.shape
    rows = largest_safe_batch(heads, queries, head_size)
    if batch <= rows:
        return attend(*inputs, *args, **kwargs)
    if rows == 0:
        raise ValueError(
            f"One row of {heads} heads x {queries} queries x head size {head_size} would overflow the 32-bit index of "
            "attention's backward, so the largest safe batch is 0 and splitting it cannot help. Use at most "
            f"{INDEX_LIMIT // (heads * _round_up(head_size, 32)) // 128 * 128} queries, or spread the heads over ranks "
            "with context_parallel_size or tensor_parallel_size."
        )
    count = (batch + rows - 1) // rows
    pieces = [
        tensor.split(rows) if tensor is not None and tensor.dim() == 4 and len(tensor) == batch else [tensor] * count
        for tensor in inputs
    ]
    return _join([attend(*piece, *args, **kwargs) for piece in zip(*pieces, strict=True)])


def _trips_cudnn(key: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """The length is asked last, because a compiled graph then holds only for lengths with the same answer."""
    hides_the_tile = is_causal and mask is None
    return cuda.cudnn_sdp_enabled() and key.dtype.itemsize == 2 and not hides_the_tile and key.shape[-2] % 128 == 64


@torch.compiler.disable  # the switches act while the kernel is chosen, and must not become part of a graph
def _attend_without_cudnn(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """The next kernel that the user allows. If that might be none, the memory-efficient one is allowed too."""
    if mask is not None and kwargs.get("enable_gqa"):  # only the unfused kernel would take both, at quadratic memory
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[-3], -3) for states in (key, value))
    efficient = cuda.mem_efficient_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    cuda.enable_mem_efficient_sdp(efficient or not cuda.math_sdp_enabled())
    try:
        return _attend(query, key, value, mask, *args, **kwargs)
    finally:
        cuda.enable_cudnn_sdp(True)
        cuda.enable_mem_efficient_sdp(efficient)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _join(outputs: list[Tensor]) -> Tensor:
    """Fused kernels lay out their result with the queries before the heads, and models ``view`` it on that promise."""
    if outputs[0].is_contiguous():
        return torch.cat(outputs)
    return torch.cat([output.transpose(1, 2) for output in outputs]).transpose(1, 2)
