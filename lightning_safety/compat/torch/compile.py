"""The compiler's errors, settings and caches, which have no public names, and hooks that it cannot tell apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch._dynamo
import torch._functorch.config
import torch.compiler.config
from torch import nn
from torch._dynamo import exc

# Raised while tracing, so before any of the function has run.
GRAPH_BREAKS = (exc.Unsupported, exc.UncapturedHigherOrderOpError, exc.UserError)

# torch numbers a module's hooks, and the compiler of torch 2.7 makes a graph for each number. Those of
# ``before_forward`` and ``after_forward`` all have this one, so a module can have one of each. They take keywords.
_HOOK_ID = -1
_LISTENER_ID = -2

_TRACING = {
    # Training or evaluation, a mask or none, a first or any length, and each kind of layer: 8 graphs are too few.
    "recompile_limit": 64,
    "allow_unspec_int_on_nn_module": True,  # the sequence's length is reached through a module
    "skip_nnmodule_hook_guards": False,  # or a block would reuse the graph of one without its hooks, and lose them
}
if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):  # not in torch 2.7
    _TRACING["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True  # hooks that count or collect run in forward only


@contextmanager
def block_settings() -> Iterator[None]:
    """Settings for compiling a block, which leave the user's own compiled code alone."""
    # Backward redoes the norms and the activation, in kernels that read their inputs anyway, and so keeps far less.
    with torch._dynamo.config.patch(_TRACING), torch._functorch.config.patch(ban_recompute_materialized_backward=False):
        yield


def forget_traces(operator: Any, reason: str) -> None:
    """Make ``torch.compile`` see a kernel that was registered after the operator was first traced, here or on disk."""
    operator._dispatch_cache.clear()
    torch.compiler.config.cache_key_tag += f"+{reason}"


def before_forward(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_HOOK_ID], module._forward_pre_hooks_with_kwargs[_HOOK_ID] = hook, True


def after_forward(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_hooks[_HOOK_ID], module._forward_hooks_with_kwargs[_HOOK_ID] = hook, True


@contextmanager
def listening(
    module: nn.Module, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> Iterator[None]:
    """One more hook with a fixed number, for as long as the block lasts. A copy or a pickle of the module lacks it."""
    hooks, take_keywords, hook = (
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs, before)
        if before is not None
        else (module._forward_hooks, module._forward_hooks_with_kwargs, after)
    )
    hooks[_LISTENER_ID], take_keywords[_LISTENER_ID] = hook, True  # type: ignore[assignment]
    for table in (hooks, take_keywords):
        vars(table)["__reduce_ex__"] = partial(_without_listener, table)
    try:
        yield
    finally:
        for table in (hooks, take_keywords):
            table.pop(_LISTENER_ID, None)
            vars(table).pop("__reduce_ex__", None)


def _without_listener(table: dict[int, Any], _protocol: int) -> tuple[Any, ...]:
    return type(table), (), None, None, iter([item for item in table.items() if item[0] != _LISTENER_ID])
