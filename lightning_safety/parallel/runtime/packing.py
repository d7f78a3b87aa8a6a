"""Keeping documents apart that share a row, each with ``position_ids`` that start again.

transformers looks for them only in a forward with neither a cache nor a mask, and only in some families and releases.
So such a forward loses its cache, and whatever mask the model hands a layer is narrowed to each token's own document.
Windows, padding and the like therefore stay the model's business.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask

from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.compat.transformers.models import is_cache, setting
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.wrapping import Arguments, Signature

_OWN_ROWS = "Give each document a row of its own, with padding and an attention_mask."


@dataclass
class _Documents:
    numbers: Tensor  # rows x tokens: which of its row's documents each token belongs to
    needs_mask: bool  # whether a real token would otherwise see padding
    masks: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # each of the model's masks, and the narrowed one


class Packing:
    """Watches the calls of one model. ``stacks`` are its layers that work on text."""

    def __init__(self, model: Any, stacks: Sequence[Stack], announce: Callable[[str], object]) -> None:
        self._title, self._announce = type(model).__name__, announce
        self._layers = {layer: stack for stack in stacks for layer in stack.blocks.values()}
        parts = [part for layer in self._layers for part in layer.modules()]
        self._causal = max((bool(part.is_causal) for part in parts if hasattr(part, "is_causal")), default=None)
        self._obstacle = _obstacle(model, stacks, parts, self._causal)
        self._watching = self._warned = False
        self._documents: _Documents | None = None

    @contextmanager
    def watch(self, given: Mapping[str, Any]) -> Iterator[None]:
        """Goes around a forward that is ``given`` these arguments. Only the caller's count, not the model's own."""
        if self._watching:
            yield
            return
        documents = _find_documents(given, self._causal)
        if documents and self._obstacle:
            self._warn(self._obstacle, _OWN_ROWS)
        self._watching, self._documents = True, documents
        try:
            with ExitStack() as hooks:
                if documents and not self._obstacle:
                    narrow = partial(self._narrow_masks, documents, given)
                    for layer in self._layers:
                        hooks.enter_context(layer.register_forward_pre_hook(narrow, with_kwargs=True))
                yield
        finally:
            self._watching, self._documents = False, None
        if documents and not self._warned:
            self._announce("packing: position_ids start again within a row, and such documents are kept apart")

    def adjust(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments with which transformers, and flash attention, look for the documents themselves."""
        if self._documents is None:
            return args, kwargs
        given, changes = signature.named(args, kwargs), dict[str, Any]()
        if "use_cache" in signature.names and not any(map(is_cache, given.values())):
            changes["use_cache"] = False
        if not (self._obstacle or self._documents.needs_mask) and isinstance(given.get("attention_mask"), Tensor):
            changes["attention_mask"] = None
        args, kwargs = signature.map(changes.get, args, kwargs)
        return args, kwargs | {name: changes[name] for name in changes if name not in given}

    def _narrow_masks(
        self, documents: _Documents, call: Mapping[str, Any], layer: nn.Module, args: Any, kwargs: Any
    ) -> Arguments:
        signature, stack = Signature(layer), self._layers[layer]
        given, attention = signature.named(args, kwargs), attention_of(stack.base.config)
        # Such a layer is recomputed in backward through its hooks, of which this one is gone by then.
        recomputed = any(getattr(part, "gradient_checkpointing", False) for part in (layer, stack.owner))
        if recomputed and layer.training and not isinstance(layer, FSDPModule):
            self._warn("its own gradient checkpointing recomputes layers that wrap leaves out", "Leave out wrap.")

        def narrow(name: str, mask: Any) -> Any:
            if name not in traits.MASKS:
                return mask
            if isinstance(mask, Mapping):
                return {kind: narrow(name, part) for kind, part in mask.items()}
            if id(mask) not in documents.masks:
                dtype = torch.bool if attention == "sdpa" else signature.first(args, kwargs).dtype
                documents.masks[id(mask)] = mask, _narrowed(mask, documents.numbers, dtype, self._causal)
            if (narrowed := documents.masks[id(mask)][1]) is None:
                self._warn("its layers get no mask of a form that can be narrowed", _OWN_ROWS)
            return mask if narrowed is None else narrowed

        if documents.numbers.shape[1] > (chunk := setting(stack.base.config, "attention_chunk_size") or math.inf):
            self._warn("its attention counts tokens from the start of a row", f"Pack at most {chunk} tokens to a row.")
        if "flash" in attention:
            one_row = len(signature.first(args, kwargs)) == 1 and given.get("position_ids") is not None
            if documents.needs_mask or not (one_row or call.get("cu_seq_lens_q") is not None):
                self._warn(
                    f"{attention} takes no mask, and is sure to find documents only in one row without left padding",
                    "Flatten each batch with transformers' DataCollatorWithFlattening, or use "
                    "attn_implementation='sdpa'.",
                )
            return args, kwargs
        if given.keys().isdisjoint(traits.MASKS):
            self._warn("its layers are handed no attention mask", _OWN_ROWS)
        return signature.map(narrow, args, kwargs)

    def _warn(self, obstacle: str, remedy: str) -> None:
        """On any rank that meets it, since rank 0's rows may never be packed."""
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"position_ids start again within a row, but {self._title} cannot keep such packed documents apart: "
                f"{obstacle}. Each document may see others, which makes the loss wrong. {remedy}",
                stacklevel=1,
            )


def _obstacle(model: Any, stacks: Sequence[Stack], parts: Sequence[nn.Module], causal: bool | None) -> str | None:
    """Why no mask can keep documents apart in this model."""
    for part in parts:
        if isinstance(part, nn.Conv1d | nn.RNNBase) or traits.MASKLESS_MIXERS.search(type(part).__name__):
            return f"its {type(part).__name__} carries state from token to token"
    if not stacks or any("position_ids" not in Signature(stack.base).names for stack in stacks):
        return "it does not read position_ids"
    if not (causal or model.can_generate()):
        return "it attends in both directions, and such positions may just as well mark the halves of a sentence pair"
    return "its decoder attends to all of the encoder" if getattr(model.config, "is_encoder_decoder", False) else None


def _find_documents(given: Mapping[str, Any], causal: bool | None) -> _Documents | None:
    """None unless a row is packed. Looks at values only if the caller brought positions, and no mask of their own."""
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and len(positions) == 4:  # the text's positions, and then the three of images
        positions = positions[0]
    positions = torch.atleast_2d(positions)
    if positions.ndim != 2 or (length := positions.shape[1]) == 1:
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (length,)):
        return None
    if any(cache.get_seq_length() for cache in filter(is_cache, given.values())):
        return None

    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    positions, real = torch.broadcast_tensors(positions, real)
    # Padding has positions of no meaning, so each real token is compared with the last real one before it.
    last = torch.where(real, torch.arange(length, device=real.device), -1).cummax(1).values[:, :-1]
    later = positions[:, 1:]
    starts = real[:, 1:] & (last >= 0) & ((later < positions.gather(1, last.clamp(min=0))) | (later == 0))
    seen_padding = real[:, 1:] & ~real[:, :-1] if causal else ~real
    # This waits for the device, just ahead of where transformers does so to choose a mask.
    packed, needs_mask = torch.stack([starts.any(), seen_padding.any()]).tolist()
    return _Documents(F.pad(starts.cumsum(1), (1, 0)), needs_mask) if packed else None


def _narrowed(mask: Any, numbers: Tensor, dtype: torch.dtype, causal: bool | None) -> Any:
    """The mask, hiding other documents too, or None if its form is unknown."""
    length = numbers.shape[1]
    if isinstance(mask, BlockMask) and mask.seq_lengths == (length, length):
        rows = max(mask.shape[0], len(numbers))
        each = numbers.expand(rows, -1)
        rule = and_masks(mask.mask_mod, lambda row, _, query, key: each[row, query] == each[row, key])
        return create_block_mask(rule, rows, None, length, length, numbers.device)
    together = (numbers[:, :, None] == numbers[:, None, :])[:, None]
    if mask is None and causal is not None:  # a kernel that gets a mask no longer hides the future by itself
        together = together.tril_() if causal else together
        mask = numbers.new_full((1, 1, 1, length), dtype == torch.bool, dtype=dtype)
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[-1] < length:
        return None
    together = F.pad(together, (0, mask.shape[-1] - length))  # an empty cache may have room for more keys
    if mask.is_floating_point():
        return torch.where(together, mask, torch.finfo(mask.dtype).min)
    return mask & together if mask.dtype == dtype else None
