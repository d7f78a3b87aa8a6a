"""Sharding replaces parameters. What the user attached to the old ones, and references to them, must not be lost."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from lightning_safety.compat.torch.autograd import gradient_hooks, set_gradient_hooks


@contextmanager
def handed_over(module: nn.Module) -> Iterator[None]:
    """Goes around the sharding. The new parameters get the hooks and the attributes of the old ones."""
    # Weak, so that each block's whole weights are still freed as soon as it is sharded.
    before = {name: (weakref.ref(p), dict(vars(p)), gradient_hooks(p)) for name, p in module.named_parameters()}
    yield
    for name, new in module.named_parameters():
        reference, attributes, hooks = before.get(name, (weakref.ref(new), {}, (None, None)))
        if (old := reference()) is new:
            continue
        vars(new).update(attributes | vars(new))
        set_gradient_hooks(new, hooks)
        if old is not None:  # somebody still holds it, as in a list made in __init__
            old.data = torch.empty(0, dtype=old.dtype, device=old.device)
            old.__class__, vars(old)["successor"] = _Replaced, new


class _Replaced(nn.Parameter):
    """Whatever is done to it is done to the parameter that took its place."""

    successor: nn.Parameter

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = apply_to_collection((args, kwargs or {}), cls, lambda old: old.successor)
        return function(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.successor.data

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        self.successor.data = new
