"""Making the methods by which people get a model out work on its shards."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from torch import nn

from lightning_safety.checkpoint.hf.sharded import merging, saving
from lightning_safety.checkpoint.hf.sharded.gathering import Ranks
from lightning_safety.compat import peft
from lightning_safety.compat.transformers.models import is_model
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.wrapping import Forward, wrap


def adapt_methods(module: nn.Module, session: Session, timeout: timedelta) -> None:
    """Call once, on every rank, when the module has been sharded."""
    if parts := [part for part in module.modules() if any(_methods(part))]:
        ranks = Ranks(session, timeout)
        for part in parts:
            _adapt(ranks, part)


def _adapt(ranks: Ranks, part: nn.Module) -> None:
    for name, wrapper in _methods(part):
        if hasattr(part, name):
            wrap(part, partial(wrapper, ranks, part), method=name)
    if "__deepcopy__" in vars(part):
        wrap(part, partial(_adapted_copy, ranks), method="__deepcopy__")


def _adapted_copy(ranks: Ranks, copy: Forward, memo: dict[int, Any]) -> nn.Module:
    """A copy, such as a weight average, has shards of its own, and none of the original's wrappers."""
    _adapt(ranks, twin := copy(memo))
    return twin


def _methods(part: nn.Module) -> Iterator[tuple[str, Callable]]:
    if is_model(part) or peft.is_peft_model(part):
        yield "save_pretrained", saving.save_pretrained
        yield "push_to_hub", saving.push_to_hub
    if peft.is_tuner(part):
        for name in ("merge_and_unload", "unload", "merge_adapter", "unmerge_adapter"):
            yield name, merging.on_all_ranks
    if peft.is_adapted_layer(part):
        for name in ("merge", "unmerge"):
            yield name, merging.on_whole_weights
