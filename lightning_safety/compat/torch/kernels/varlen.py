"""Attention within each of several documents that lie end to end, as one operator that the compiler does not look into.

On a GPU it is the variable-length flash kernel behind ``torch.nn.attention.varlen``, whose own signature changes from
release to release. On a CPU it is the CPU's flash kernel, document by document. Neither holds a tokens x tokens matrix.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten
_SMALLEST_TILE = 256


class Tile(NamedTuple):
    """Some queries of one document, and all the keys that they see."""

    queries: slice
    keys: slice
    is_windowed: bool  # if not, it is the whole document, and no token is out of another's window

    def visible(self, reach: Sequence[int], device: torch.device) -> Tensor:
        queries, keys = (torch.arange(part.start, part.stop, device=device) for part in (self.queries, self.keys))
        (back, ahead), distance = reach, queries[:, None] - keys
        return ((distance <= back) | (back < 0)) & ((-distance <= ahead) | (ahead < 0))

    def bias(self, reach: Sequence[int], like: Tensor) -> Tensor:
        visible = self.visible(reach, like.device)
        return like.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(like.dtype).min)[None, None]


def tiles(start: int, stop: int, reach: Sequence[int]) -> Iterator[Tile]:
    back, ahead = reach
    if back < 0 or stop - start <= back + 1:
        yield Tile(slice(start, stop), slice(start, stop), is_windowed=False)
        return
    for first in range(start, stop, size := max(back + 1, _SMALLEST_TILE)):
        last = min(first + size, stop)
        yield Tile(slice(first, last), slice(max(start, first - back), min(stop, last + ahead)), is_windowed=True)


def has_kernel(device: torch.device) -> bool:
    """False too where ``sdpa_kernel`` rules out flash attention, as a second derivative needs. It binds a CPU too."""
    return torch.backends.cuda.flash_sdp_enabled() and (device.type == "cpu" or _has_gpu_kernel(device))


@cache
def _has_gpu_kernel(device: torch.device) -> bool:
    """Its results had another shape before torch had a public function for it, and still have on ROCm."""
    is_known = device.type == "cuda" and torch.version.cuda and find_spec("torch.nn.attention.varlen")
    return bool(
        is_known
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def fits_kernel(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits_gpu = query.dtype in (torch.float16, torch.bfloat16) and size % 8 == 0 and size <= 256
    fits_gpu = fits_gpu and not 192 < size <= 224  # whose backward needs more shared memory than some GPUs have
    return size == value.shape[-1] and (query.device.type == "cpu" or fits_gpu)


@torch.library.custom_op("lightning_safety::varlen_attention", mutates_args=())
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, on_device: Tensor, reach: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """States are tokens x heads x features. ``bounds`` are the documents' offsets on the host, ``on_device`` the same.

    Returns the result, and its log-sum-exp as heads x tokens.
    """
    if query.is_cuda:
        sizes, options = _gpu_arguments(bounds, on_device, reach, scale)
        output, log_sum_exp, *_ = _aten._flash_attention_forward(*_dense(query, key, value), *sizes, False, **options)
        return output.contiguous(), log_sum_exp.contiguous()
    output, log_sum_exp = _results(query)
    for tile, states, options in _cpu_calls(query, key, value, bounds, reach, scale):
        part, sums = _aten._scaled_dot_product_flash_attention_for_cpu(*states, **options)
        output[tile.queries], log_sum_exp[:, tile.queries] = part[0].transpose(0, 1), sums[0]
    return output, log_sum_exp


@torch.library.custom_op("lightning_safety::varlen_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    bounds: Tensor,
    on_device: Tensor,
    reach: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if query.is_cuda:
        sizes, options = _gpu_arguments(bounds, on_device, reach, scale)
        no_dropout = query.new_zeros(2, dtype=torch.uint64), query.new_empty(0, dtype=torch.float32)
        given = _dense(gradient, query, key, value, output)
        of_query, of_key, of_value = _aten._flash_attention_backward(
            *given, log_sum_exp, *sizes, *no_dropout, **options
        )
        return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()
    of_query, of_key, of_value = query.new_empty(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)
    for tile, states, options in _cpu_calls(query, key, value, bounds, reach, scale):
        results = _as_row(output[tile.queries]), log_sum_exp[None, :, tile.queries]
        parts = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            _as_row(gradient[tile.queries]), *states, *results, **options
        )
        of_query[tile.queries] = parts[0][0].transpose(0, 1)
        for total, part in zip((of_key, of_value), parts[1:], strict=True):
            total[tile.keys] += part[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).sum(2)
    return of_query, of_key, of_value


def _gpu_arguments(bounds: Tensor, on_device: Tensor, reach: list[int], scale: float) -> tuple[Any, dict[str, Any]]:
    longest, (back, ahead) = int(bounds.diff().max()), reach
    sizes = on_device, on_device, longest, longest, 0.0, (back, ahead) == (-1, 0)
    return sizes, {"scale": scale, "window_size_left": back, "window_size_right": ahead}


def _cpu_calls(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, reach: list[int], scale: float
) -> Iterator[tuple[Tile, tuple[Tensor, ...], dict[str, Any]]]:
    query, key, value = _dense(query, key, value)
    for start, stop in pairwise(bounds.tolist()):
        for tile in tiles(start, stop, reach):
            seen = (states[tile.keys].repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
            options = {"dropout_p": 0.0, "is_causal": reach[1] == 0 and not tile.is_windowed, "scale": scale}
            options["attn_mask"] = tile.bias(reach, query) if tile.is_windowed else None  # type: ignore[assignment]
            yield tile, tuple(map(_as_row, (query[tile.queries], *seen))), options


def _dense(*states: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in states]


def _as_row(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(
        heads, tokens, dtype=torch.promote_types(query.dtype, torch.float32)
    )


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, _: Any) -> Any:
    return *_gradients(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None


varlen_attention.register_fake(_results)
varlen_attention.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(lambda _, *states: tuple(tensor.new_empty(tensor.shape) for tensor in states[:3]))
OPERATOR = torch.ops.lightning_safety.varlen_attention.default
