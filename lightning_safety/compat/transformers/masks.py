"""Getting between a model and its attention masks: from where it asks for one, to where it uses it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.compat.transformers.models import setting

IMPLEMENTATIONS = ("sdpa", "eager")  # those whose mask is a dense tensor
Attention = Callable[..., tuple[Tensor, Any]]
Reach = tuple[int, int]  # how many tokens back and ahead a token sees; -1 is all the way


class DeferredMask(Tensor):
    """A mask that has not been built. It is a tensor like the real one, which is built if anything computes with it."""

    padding: Tensor | None  # rows x tokens, false at the padding
    reach: Reach
    build: Callable[..., Tensor | None]
    dense: Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("__get__", "size", "dim", "is_floating_point"):
            with torch._C.DisableTorchFunctionSubclass():
                if not isinstance(fact := function(*args, **kwargs or {}), Tensor):
                    return fact
        args, kwargs = tree_map_only(cls, cls._built, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _built(self) -> Tensor | None:
        if self.dense is None:
            self.dense = self.build(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return self.dense

    def stock(self) -> Tensor | None:
        """What the model would have got, which is None where the kernel needs no mask."""
        return self.build() if self.dense is None else self.dense


def can_defer_masks() -> bool:
    """From transformers 4.53 on, all masks come from one place."""
    return "transformers.masking_utils" in sys.modules


@contextmanager
def deferred_masks(config: Any) -> Iterator[list[Any]]:
    """Within the block, masks that are a plain rule are deferred. Yields all that were made for this config."""
    registry, name = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS, attention_of(config)
    stock, overrides, made = registry[name], dict(registry._local_mapping), list[Any]()

    def make(*args: Any, **given: Any) -> Any:
        if args or given.get("config") is not config:
            return stock(*args, **given)
        made.append(_deferred(stock, given) if _is_plain(given) else stock(**given))
        return made[-1]

    registry[name] = make
    try:
        yield made
    finally:
        registry._local_mapping = overrides


def _is_plain(given: dict[str, Any]) -> bool:
    """transformers allows a kernel to do without a mask just when nothing lies over the rule."""
    length = given["q_length"] if "q_length" in given else len(given["cache_position"])
    is_bare = given.get("allow_is_causal_skip") or given.get("allow_is_bidirectional_skip")
    is_chunked = given.get("local_size") and setting(given["config"], "attention_chunk_size")
    padding = given.get("attention_mask")
    is_square = given["kv_length"] == length and not given.get("kv_offset")
    return bool(is_bare and is_square and not is_chunked and (padding is None or padding.shape[1:] == (length,)))


def _deferred(stock: Callable[..., Any], given: dict[str, Any]) -> DeferredMask:
    dtype = torch.bool if attention_of(given["config"]) == "sdpa" else given["dtype"]
    device = given["device"] if "device" in given else given["cache_position"].device
    shape = given["batch_size"], 1, given["kv_length"], given["kv_length"]
    mask = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(DeferredMask)
    window = given.get("local_size") or 0
    mask.reach = (window - 1, 0) if given.get("allow_is_causal_skip") else (window or -1, window or -1)
    mask.padding, mask.build = given.get("attention_mask"), cache(partial(stock, **given))
    return mask


def divert_attention(module: nn.Module, kind: type, attend: Callable[..., Tensor]) -> None:
    """From now on, calls of this family's attention whose mask is a ``kind`` go to ``attend``, and no others.

    ``attend`` gets the function that was called, whether that is the one for SDPA, and all its arguments.
    """
    namespace = inspect.unwrap(type(module).forward).__globals__
    for holder, name in ((namespace["ALL_ATTENTION_FUNCTIONS"], "sdpa"), (namespace, "eager_attention_forward")):
        if name in holder and not hasattr(holder[name], "diverts"):
            holder[name] = _diverting(holder[name], name == "sdpa", kind, attend)


def _diverting(stock: Attention, is_sdpa: bool, kind: type, attend: Callable[..., Tensor]) -> Attention:
    @wraps(stock)
    def attention(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if isinstance(attention_mask, kind):
            return attend(stock, is_sdpa, module, query, key, value, attention_mask, *args, **kw), None
        return stock(module, query, key, value, attention_mask, *args, **kw)

    vars(attention)["diverts"] = True
    return attention
