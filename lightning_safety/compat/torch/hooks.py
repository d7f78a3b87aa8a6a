"""A module's hooks: reading them, and adding ones that leave like blocks alike to the compiler.

torch numbers its hooks, and the compiler of torch 2.7 makes a graph for each number. Ours all have the same one, so a
module can have one of each kind. They take keyword arguments.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn, overrides

_NUMBER = -1


def before_forward(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_NUMBER], module._forward_pre_hooks_with_kwargs[_NUMBER] = hook, True


def after_forward(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_hooks[_NUMBER], module._forward_hooks_with_kwargs[_NUMBER] = hook, True


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def without_mode(kind: type) -> AbstractContextManager[object]:
    """Step out of the innermost ``TorchFunctionMode`` if it is of this kind, so that it costs nothing."""
    is_active = isinstance(overrides._get_current_function_mode(), kind)
    return overrides._pop_mode_temporarily() if is_active else nullcontext()
