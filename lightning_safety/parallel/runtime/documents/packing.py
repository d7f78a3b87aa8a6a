"""Keeping documents apart that share a row, each with ``position_ids`` that start again.

transformers looks for them only in a forward with neither a cache nor a mask, and only in some families and releases.
So such a forward loses its cache, and its masks are not built. Each layer gets the documents' bounds in their place,
with the window that its own mask would have had. Rows whose padding is dropped are documents in just the same way.
Where a model does more with its mask, that is built after all, and narrowed to each token's own document.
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

from lightning_safety.compat.transformers.attention import uses_attention_interface
from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.compat.transformers.masks import IMPLEMENTATIONS, DeferredMask, deferred_masks
from lightning_safety.compat.transformers.models import IGNORE_INDEX, caches_in, has_past, setting
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.masks import carried_state, why_mask_is_needed
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.documents import dense
from lightning_safety.parallel.runtime.documents.attention import accept_document_masks
from lightning_safety.parallel.runtime.documents.layout import Layout, find_layout
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Arguments, Signature

_OWN_ROWS = "Give each document a row of its own, with padding and an attention_mask."


class PaddingKept(UserWarning):
    pass


@dataclass
class _Documents:
    numbers: Tensor  # rows x tokens: which of its row's documents each token belongs to
    needs_mask: bool  # whether a real token would otherwise see padding
    masks: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # each of the model's masks, and the narrowed one


@dataclass
class _Call:
    """One forward of the model."""

    given: Mapping[str, Any]
    documents: _Documents | None
    drops_padding: bool
    made: list[Any] | None = None  # the model's masks, if they are deferred
    layout: Layout | None = None
    has_begun: bool = False


class Packing:
    """Watches the calls of one model. ``stacks`` are its layers that work on text.

    ``unpadded`` is their state if they are to drop the padding. ``builds_masks`` is for a reference to compare with.
    """

    def __init__(
        self,
        model: Any,
        stacks: Sequence[Stack],
        announce: Callable[[str], object],
        unpadded: ForwardState | None,
        builds_masks: bool,
    ) -> None:
        self._title, self._announce, self._unpadded = type(model).__name__, announce, unpadded
        self._layers = {layer: stack for stack in stacks for layer in stack.blocks.values()}
        parts = [part for layer in self._layers for part in layer.modules()]
        self._causal = max((bool(part.is_causal) for part in parts if hasattr(part, "is_causal")), default=None)
        self._obstacle = _obstacle(model, stacks, self._causal)
        self._predicts_next = model.can_generate()
        self._config = None if builds_masks or why_mask_is_needed(model, stacks) else stacks[0].base.config
        self._attention = list({type(part): part for part in parts if uses_attention_interface(part)}.values())
        self._accept_document_masks()
        self._warned: set[str] = set()
        self._call: _Call | None = None

    @contextmanager
    def watch(self, given: Mapping[str, Any]) -> Iterator[None]:
        """Goes around a forward that is ``given`` these arguments. Only the caller's count, not the model's own."""
        if self._call is not None:
            yield
            return
        documents = _find_documents(given, self._causal)
        if documents and self._obstacle:
            self._warn(self._obstacle, _OWN_ROWS)
        call = self._call = _Call(given, documents, self._drops_padding(given))
        try:
            with ExitStack() as until_the_end:
                if call.drops_padding or (documents and not self._obstacle):
                    if self._can_defer(given):
                        self._accept_document_masks()
                        call.made = until_the_end.enter_context(deferred_masks(self._config))
                    for layer in self._layers:
                        hook = layer.register_forward_pre_hook(partial(self._give_masks, call), with_kwargs=True)
                        until_the_end.enter_context(hook)
                yield
        finally:
            self._call = None
        if documents and "packing" not in self._warned:
            self._announce("packing: position_ids start again within a row, and such documents are kept apart")

    def adjust(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments with which the model makes masks that we can use, or flash attention finds the documents."""
        if self._call is None or (documents := self._call.documents) is None:
            return args, kwargs
        given, changes = signature.named(args, kwargs), dict[str, Any]()
        if "use_cache" in signature.names and not caches_in(given):
            changes["use_cache"] = False
        if self._call.made is not None:
            if given.get("attention_mask") is None:  # or transformers would lay the documents over its plain rule
                tokens = next(given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None)
                changes["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.long)
        elif not (self._obstacle or documents.needs_mask) and isinstance(given.get("attention_mask"), Tensor):
            changes["attention_mask"] = None
        args, kwargs = signature.map(changes.get, args, kwargs)
        return args, kwargs | {name: changes[name] for name in changes if name not in given}

    def _accept_document_masks(self) -> None:
        for part in self._attention if self._config is not None else ():
            accept_document_masks(part)

    def _can_defer(self, given: Mapping[str, Any]) -> bool:
        if self._config is None or attention_of(self._config) not in IMPLEMENTATIONS:
            return False
        wants_weights = given.get("output_attentions") or self._config.output_attentions
        return not (wants_weights or caches_in(given))

    def _drops_padding(self, given: Mapping[str, Any]) -> bool:
        mask, labels = given.get("attention_mask"), given.get("labels")
        is_generating = given.get("use_cache") and not torch.is_grad_enabled()
        if self._unpadded is None or not isinstance(mask, Tensor) or is_generating or not self._can_defer(given):
            return False
        if not (isinstance(labels, Tensor) and labels.shape == mask.shape):
            return True
        shift = int(self._predicts_next)
        if ((labels[:, shift:] != IGNORE_INDEX) & (mask[:, : mask.shape[1] - shift] == 0)).any():
            self._keep_padding(
                "some of their labels are predicted from the padding. Set the labels of the padding to -100, and with "
                "left padding that of each row's first token too"
            )
            return False
        return True

    def _give_masks(self, call: _Call, layer: nn.Module, args: Any, kwargs: Any) -> Arguments:
        signature, stack = Signature(layer), self._layers[layer]
        # Such a layer is recomputed in backward through its hooks, of which this one is gone by then.
        recomputed = any(getattr(part, "gradient_checkpointing", False) for part in (layer, stack.owner))
        if recomputed and layer.training and not isinstance(layer, FSDPModule):
            self._warn("its own gradient checkpointing recomputes layers that wrap leaves out", "Leave out wrap.")
        elif not call.has_begun:
            self._lay_out(call, signature.first(args, kwargs))
        call.has_begun = True

        def convert(name: str, mask: Any) -> Any:
            if name in traits.MASKS and isinstance(mask, Mapping):
                return {kind: convert(name, part) for kind, part in mask.items()}
            if not isinstance(mask, DeferredMask):
                return mask
            return mask.stock() if call.layout is None else call.layout.mask(mask.reach)

        args, kwargs = signature.map(convert, args, kwargs)
        if call.layout is not None or call.documents is None or self._obstacle:
            return args, kwargs
        return self._narrow_masks(call.documents, call.given, layer, args, kwargs)

    def _lay_out(self, call: _Call, hidden: Tensor) -> None:
        """All masks have been made by now. If one of them is no plain rule, or has been built, all are built."""
        if not call.made or not all(isinstance(mask, DeferredMask) and mask.dense is None for mask in call.made):
            if call.drops_padding:
                self._keep_padding(f"{self._title} makes a mask for them that is no plain rule, as it may for images")
            return
        numbers = call.documents.numbers if call.documents and not self._obstacle else None
        call.layout = find_layout(numbers, call.made[0].padding, hidden, call.drops_padding)
        if self._unpadded is not None and call.layout is not None:
            padding = self._unpadded.padding = call.layout.padding
            is_unchecked = call.given.get("labels") is None and not torch.is_grad_enabled()  # no gradient will tell
            if padding and padding.is_on_the_left and is_unchecked and self._predicts_next:
                self._announce(
                    "padding_free: outputs at the left padding are zeros, so leave each row's first token out of "
                    "your own losses and metrics"
                )

    def _narrow_masks(
        self, documents: _Documents, call: Mapping[str, Any], layer: nn.Module, args: Any, kwargs: Any
    ) -> Arguments:
        signature, stack = Signature(layer), self._layers[layer]
        given, attention = signature.named(args, kwargs), attention_of(stack.base.config)

        def narrow(name: str, mask: Any) -> Any:
            if name not in traits.MASKS:
                return mask
            if isinstance(mask, Mapping):
                return {kind: narrow(name, part) for kind, part in mask.items()}
            if id(mask) not in documents.masks:
                dtype = torch.bool if attention == "sdpa" else signature.first(args, kwargs).dtype
                documents.masks[id(mask)] = mask, dense.narrowed(mask, documents.numbers, dtype, self._causal)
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

    def _keep_padding(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"padding_free=True keeps the padding of some batches, because {reason}.", PaddingKept, stacklevel=1
            )

    def _warn(self, obstacle: str, remedy: str) -> None:
        """On any rank that meets it, since rank 0's rows may never be packed."""
        if "packing" not in self._warned:
            self._warned.add("packing")
            warnings.warn(
                f"position_ids start again within a row, but {self._title} cannot keep such packed documents apart: "
                f"{obstacle}. Each document may see others, which makes the loss wrong. {remedy}",
                stacklevel=1,
            )


def _obstacle(model: Any, stacks: Sequence[Stack], causal: bool | None) -> str | None:
    """Why no mask can keep documents apart in this model."""
    if carrier := carried_state(stacks):
        return carrier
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
    if any(map(has_past, caches_in(given))):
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
