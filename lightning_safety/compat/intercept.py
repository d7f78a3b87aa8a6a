"""A way to be told of a call that a library has no hook for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling the method calls ``around(method, *args, **kwargs)`` instead.

    The owner is one object, or a class. The method of a class is not bound, so its first argument is the instance.
    """
    method, was_its_own, active = getattr(owner, name), name in vars(owner), True
    is_class = isinstance(owner, type)

    @wraps(method)
    def call(instance: Any, *args: Any, **kwargs: Any) -> Any:
        args = (instance, *args) if is_class else args
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    call.retired = None  # type: ignore[attr-defined]
    # Bound like the real one, since torch's schedulers take an optimizer's ``step`` apart to wrap it in turn.
    replacement = call if is_class else MethodType(call, owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        active = False  # if someone has wrapped ours meanwhile, it has to stay, and now only passes calls on
        call.retired = (method, was_its_own)  # type: ignore[attr-defined]
        while isinstance(retired := getattr(vars(owner).get(name), "retired", None), tuple):  # ours, and any below it
            setattr(owner, name, retired[0]) if retired[1] else delattr(owner, name)
