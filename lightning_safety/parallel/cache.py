"""The key/value cache, which a model fills by default, and which only generation wants.

Recomputation would append to it twice, and a split sequence would fill it with pieces. It is withheld from the blocks
rather than turned off, because ``use_cache`` also decides how some models mask packed rows.
"""

from typing import Any

import torch

from lightning_safety.compat.transformers_models import is_cache
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.wrapping import Forward, around

_WITHHELD = "_withheld_by_lightning_safety"


def notice_cache_requests(stack: Stack) -> None:
    """Set ``stack.keeps_cache`` while the caller has brought a cache, or asks for one outside training."""

    @around(stack.base)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        asked = bool(kwargs.get("use_cache")) and not torch.is_grad_enabled()
        brought = list(filter(is_cache, (*args, *kwargs.values())))
        if any(hasattr(cache, _WITHHELD) for cache in brought):
            raise ValueError(
                "This key/value cache is empty: the forward that made it was split over ranks or recomputed. To get "
                "a filled one, pass a DynamicCache to that forward, or use_cache=True under torch.no_grad()."
            )
        stack.keeps_cache = asked or bool(brought)
        try:
            return inner(*args, **kwargs)
        finally:
            stack.keeps_cache = False


def without_cache(_name: str, argument: Any) -> Any:
    if not is_cache(argument):
        return argument
    setattr(argument, _WITHHELD, True)
    return None
