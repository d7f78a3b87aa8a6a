"""torch's operators for lists refuse one with both shards and plain tensors, such as a model's weights and buffers."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_AVERAGING = "add add_ sub sub_ mul mul_ div div_ lerp lerp_ copy_"


@cache
def take_mixed_lists() -> None:
    """From now on, in this process, those with which averages are written take the two kinds in turn."""
    torch._foreach_copy_ = _with_shards(torch._foreach_copy_)
    for name in _AVERAGING.split():
        setattr(torch, f"_foreach_{name}", _by_kind(getattr(torch, f"_foreach_{name}")))


def _with_shards(stock: Callable[..., Any]) -> Any:
    """DTensor has no rule for copying lists."""

    @wraps(stock)
    def copy(*args: Any, **kwargs: Any) -> Any:
        if not (args and args[0] and isinstance(args[0][0], DTensor)):
            return stock(*args, **kwargs)
        return [target.copy_(source) for target, source in zip(args[0], args[1], strict=True)]

    return copy


def _by_kind(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def operator(*args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, args[0])) if args else set()
        if DTensor not in kinds or len(kinds) == 1:
            return stock(*args, **kwargs)
        if len(lengths := {len(arg) for arg in args if isinstance(arg, list | tuple)}) > 1:
            raise RuntimeError(f"{stock.__name__} needs lists of one length, and got {sorted(lengths)}.")
        results: dict[int, Any] = {}
        for sharded in (True, False):
            chosen = [index for index, tensor in enumerate(args[0]) if isinstance(tensor, DTensor) == sharded]
            parts = ([arg[index] for index in chosen] if isinstance(arg, list | tuple) else arg for arg in args)
            results.update(zip(chosen, stock(*parts, **kwargs) or (), strict=False))
        return tuple(results[index] for index in sorted(results))

    return operator
