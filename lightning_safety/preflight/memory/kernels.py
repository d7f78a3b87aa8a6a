"""Making a step on the CPU allocate what it would on CUDA, where attention, dropout and autocast differ."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from lightning_safety.compat.torch.memory import cpu_autocast_rules, tree_map_only, unfused_attention

# What CUDA's autocast computes in float32 and the CPU's does not, as far as language models use it.
_IN_FLOAT32 = (
    "exp.default",
    "group_norm.default",
    "layer_norm.default",
    "log.default",
    "log_softmax.int",
    "pow.Tensor_Scalar",
    "rsqrt.default",
    "softmax.int",
    "softplus.default",
)


@contextmanager
def as_on_cuda(note_queries: Callable[[torch.Size], None]) -> Iterator[None]:
    """For fake tensors only: attention computes nothing. The shape of its queries is passed on."""
    rules = {name.removesuffix(".default"): partial(_in_float32, name) for name in _IN_FLOAT32}
    with (
        cpu_autocast_rules(rules),
        patch.object(functional, "scaled_dot_product_attention", partial(_attend, note_queries)),
        patch.object(functional, "dropout", _dropout),
    ):
        yield


def _in_float32(name: str, *args: Any, **kwargs: Any) -> Tensor:
    args = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() and x.itemsize == 2 else x, args)
    with torch.autocast("cpu", enabled=False):
        return attrgetter(name)(torch.ops.aten)(*args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA keeps a byte for each element, where the CPU keeps a number."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attend(
    note_queries: Callable[[torch.Size], None],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    bias = None if attn_mask is None else attn_mask.to(dtype)  # a mask of truths is converted in every call
    # Only flash attention takes grouped heads, and it takes only half precision.
    if query.ndim != 4 or dtype == torch.float64 or (dtype == torch.float32 and key.shape[1] != query.shape[1]):
        return unfused_attention(query, key, value, bias, *args, **kwargs)
    note_queries(query.shape)
    return _FusedAttention.apply(query, key, value, bias)


class _FusedAttention(torch.autograd.Function):
    """Allocates as flash attention does: nothing of the size queries x keys, unless a bias needs its gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        rows, heads, length, _ = query.shape
        if query.is_contiguous():  # the result is laid out as the queries are, so the model has to copy this one
            output = query.new_empty(rows, heads, length, value.shape[-1])
        else:
            output = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        log_sum_exp = query.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        query, key, value, bias, *_results = ctx.saved_tensors
        gradients = [torch.empty_like(states) for states in (query, key, value)]
        scratch = [torch.empty_like(query, dtype=torch.float32)]  # the queries' gradient is summed in float32
        if key.shape[1] != query.shape[1]:  # and those of keys and values are found for each query head
            scratch += [states.new_empty(*query.shape[:2], *states.shape[2:]) for states in (key, value)]
        if not ctx.needs_input_grad[3]:
            return *gradients, None
        return *gradients, query.new_empty(*query.shape[:3], key.shape[2]).sum_to_size(bias.shape)
