"""A way to be told of a call that Lightning has no hook for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling this one object's method calls ``around(method, *args, **kwargs)`` instead."""
    method, was_its_own, active = getattr(owner, name), name in vars(owner), True

    @wraps(method)
    def call(_: Any, *args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    # Bound like the real one, since torch's schedulers take an optimizer's ``step`` apart to wrap it in turn.
    replacement = MethodType(call, owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        active = False  # if someone has wrapped ours meanwhile, it has to stay, and now only passes calls on
        if vars(owner).get(name) is replacement:
            setattr(owner, name, method) if was_its_own else delattr(owner, name)
