"""The key/value cache, which a model fills by default, and which only generation wants.

Recomputation would append to it twice, and a split sequence would fill it with chunks. It is withheld from the blocks
rather than turned off, so that a caller who goes on with it gets an error, and not a forward without a past.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lightning_safety.compat.transformers.models import (
    caches_in,
    converts_cache,
    find_models,
    hollowed,
    is_cache,
    keep_from_converting,
)
from lightning_safety.parallel.plan.masks import text_stacks
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.documents.packing import Packing
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Forward, Signature, around

_WITHHELD = "_withheld_by_lightning_safety"


def watch_calls(
    module: nn.Module,
    states: Mapping[Stack, ForwardState],
    announce: Callable[[str], object],
    unpadded: Collection[Stack] = (),
    builds_masks: bool = False,
) -> None:
    """Have the models keep packed documents apart, and tell the stacks when a caller wants the cache."""
    for stack, own_state in states.items():
        own_state.returns_cache = stack.base is not None and any(map(converts_cache, (stack.owner, stack.base)))
    for model in find_models(module):
        text = text_stacks(module, model)
        state = next((states[each] for each in unpadded if each.model is model), None)
        packing = Packing(model, text, announce, state, builds_masks)
        bases = dict.fromkeys(stack.base for stack in (*text, *states) if stack.model is model)
        for base in bases:
            own = [state for stack, state in states.items() if stack.base is base]
            _watch_base(base, own, packing if any(stack.base is base for stack in text) else None)
        if model not in bases and "input_ids" in Signature(model).names:
            _watch_head(model, packing)


def _watch_head(model: nn.Module, packing: Packing) -> None:
    """A head may drop the caller's positions, make some up, or build the masks itself."""
    signature = Signature(model)

    @around(model)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with packing.watch(signature.named(args, kwargs)):
            return inner(*args, **kwargs)


def _watch_base(base: nn.Module, states: Sequence[ForwardState], packing: Packing | None) -> None:
    """Set ``keeps_cache`` while the caller has brought a cache, or asks for one outside training."""
    signature = Signature(base)

    @around(base)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        brought = caches_in(signature.named(args, kwargs))
        if any(hasattr(cache, _WITHHELD) for cache in brought):
            raise ValueError(
                "This key/value cache is empty: the forward that made it was split over ranks or recomputed. To get "
                "a filled one, pass a DynamicCache to that forward, or use_cache=True under torch.no_grad()."
            )
        with ExitStack() as afterwards:
            if packing:
                afterwards.enter_context(packing.watch(signature.named(args, kwargs)))
                args, kwargs = packing.adjust(signature, args, kwargs)
            for state in states:
                state.keeps_cache = bool(brought or (kwargs.get("use_cache") and not torch.is_grad_enabled()))
                afterwards.callback(setattr, state, "keeps_cache", False)
            return inner(*args, **kwargs)


def without_cache(state: ForwardState, _name: str, argument: Any) -> Any:
    if not is_cache(argument):
        return argument
    setattr(argument, _WITHHELD, True)
    keep_from_converting(argument)  # which would lose the mark
    return hollowed(argument) if state.returns_cache else None
