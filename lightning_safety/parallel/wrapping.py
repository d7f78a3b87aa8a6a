"""Changing what a module does, while its class, its name and its parameters' names stay as they are."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def around(module: nn.Module, method: str = "forward") -> Callable[[Forward], None]:
    """Decorate ``function(inner, *args, **kwargs)`` to run in place of a method. Later ones go around earlier ones.

    Unlike a hook, this also catches callers that go straight to ``forward``, as PEFT does.
    """

    def install(function: Forward) -> None:
        inner = getattr(module, method)

        @wraps(inner)
        def outer(*args: Any, **kwargs: Any) -> Any:
            return function(inner, *args, **kwargs)

        setattr(module, method, outer)

    return install


@contextmanager
def standing_in(tensors: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Have modules find these tensors under their parameters' names, without FSDP or the optimizer noticing."""
    for (module, name), tensor in tensors.items():
        vars(module)[name] = tensor
    try:
        yield
    finally:
        for module, name in tensors:
            del vars(module)[name]


class Signature:
    """Reads and replaces the arguments of a module's forward by name, however they were passed."""

    def __init__(self, module: nn.Module) -> None:
        self.names = list(inspect.signature(module.forward).parameters)

    def first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The first argument, which for a block or one of its branches is the hidden states."""
        return args[0] if args else kwargs.get(self.names[0])

    def with_first(self, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return ((value, *args[1:]), kwargs) if args else (args, {**kwargs, self.names[0]: value})

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def map(self, change: Callable[[str, Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        names = self.names + [""] * len(args)
        return tuple(map(change, names, args)), {name: change(name, value) for name, value in kwargs.items()}


def main_output(output: Any) -> Any:
    """The hidden states among what a block or a branch returned."""
    return output[0] if isinstance(output, tuple | list) else output


def with_main_output(output: Any, value: Tensor) -> Any:
    return type(output)([value, *output[1:]]) if isinstance(output, tuple | list) else value
