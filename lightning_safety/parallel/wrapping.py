"""Changing what a module does, while its class, its name and its parameters' names stay as they are."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
Wrapper = Callable[..., Any]  # called as wrapper(inner, *args, **kwargs), with the Forward that it goes around
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def wrap(module: nn.Module, *wrappers: Wrapper, method: str = "forward") -> None:
    """Have the wrappers run in place of a method, the first outermost, and all around those of earlier calls.

    Unlike a hook, this also catches callers that go straight to ``forward``, as PEFT does.
    """
    original = chain = getattr(module, method)
    for wrapper in reversed(wrappers):
        chain = partial(wrapper, chain)

    @wraps(original)
    def outer(*args: Any, **kwargs: Any) -> Any:
        return chain(*args, **kwargs)

    vars(outer)["wrappers"] = (*wrappers, *getattr(original, "wrappers", ()))
    setattr(module, method, outer)


def wrappers_of(module: nn.Module) -> tuple[Wrapper, ...]:
    """All that ``wrap`` has put around the module's forward, the outermost first."""
    return getattr(module.forward, "wrappers", ())


def around(module: nn.Module, method: str = "forward") -> Callable[[Wrapper], None]:
    """``wrap`` as a decorator."""
    return partial(wrap, module, method=method)


@contextmanager
def standing_in(tensors: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Have modules find these tensors under their parameters' names, without FSDP or the optimizer noticing."""
    earlier = {(module, name): vars(module)[name] for module, name in tensors if name in vars(module)}
    for (module, name), tensor in tensors.items():
        vars(module)[name] = tensor
    try:
        yield
    finally:
        for module, name in tensors:
            del vars(module)[name]
        for (module, name), tensor in earlier.items():
            vars(module)[name] = tensor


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
