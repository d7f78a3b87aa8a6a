"""Attention document by document, in place of attention under a mask of tokens x tokens."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.kernels import varlen
from lightning_safety.compat.transformers.masks import Attention, Reach, divert_attention

_CHANGE_THE_SCORES = ("softcap", "s_aux", "position_bias", "head_mask")


@dataclass(frozen=True)
class DocumentMask:
    """What a layer gets as its mask. The rows count as one, end to end, and ``bounds`` are the documents' offsets."""

    bounds: Tensor  # on the host
    on_device: Tensor
    reach: Reach
    has_kernel: bool


def accept_document_masks(module: nn.Module) -> None:
    divert_attention(module, DocumentMask, _attend)


def _attend(
    stock: Attention,
    is_sdpa: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: DocumentMask,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The kernel has no dropout, soft cap, sinks or bias, so these stay the business of the model's own function."""
    rows, _, length, size = query.shape
    states = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    is_plain = not (args or kwargs.get("dropout")) and all(kwargs.get(name) is None for name in _CHANGE_THE_SCORES)
    if is_sdpa and is_plain:
        device = query.device.type
        is_cast = torch.is_autocast_enabled(device) and value.dtype != torch.float64
        states = [tensor.to(torch.get_autocast_dtype(device) if is_cast else value.dtype) for tensor in states]
        if mask.has_kernel and varlen.fits_kernel(states[0], value):
            scale = size**-0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
            output, _ = varlen.varlen_attention(*states, mask.bounds, mask.on_device, list(mask.reach), scale)
            return output.unflatten(0, (rows, length))
    return _one_by_one(stock, is_sdpa, module, states, mask, length, args, kwargs).unflatten(0, (rows, length))


@torch.compiler.disable  # a graph of it would hold for one batch's lengths alone
def _one_by_one(
    stock: Attention,
    is_sdpa: bool,
    module: Any,
    states: list[Tensor],
    mask: DocumentMask,
    length: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    outputs, lengths = [], mask.bounds.diff().tolist()
    # One split has one backward, where each slice would fill a gradient as long as all documents with zeros.
    documents = zip(*(tensor.split(lengths) for tensor in states), strict=True)
    for (start, stop), (query, key, value) in zip(pairwise(mask.bounds.tolist()), documents, strict=True):
        for tile in varlen.tiles(0, stop - start, mask.reach):
            own = [part.transpose(0, 1)[None] for part in (query[tile.queries], key[tile.keys], value[tile.keys])]
            options = {name: _own_scores(given, start, tile, length) for name, given in kwargs.items()}
            bias = tile.bias(mask.reach, query) if tile.is_windowed or not is_sdpa else None
            if is_sdpa:
                options["is_causal"] = bias is None and mask.reach[1] == 0
            outputs.append(stock(module, *own, bias, *args, **options)[0][0])
    return torch.cat(outputs)


def _own_scores(argument: Any, offset: int, tile: varlen.Tile, length: int) -> Any:
    """The tile's part of a bias of rows x heads x queries x keys."""
    if not (isinstance(argument, Tensor) and argument.ndim == 4 and argument.shape[-2:] == (length, length)):
        return argument
    row, start = divmod(offset, length)
    return argument[row % len(argument), None, :, start:, start:][..., tile.queries, tile.keys]
