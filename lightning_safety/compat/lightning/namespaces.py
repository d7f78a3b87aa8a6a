"""Lightning is shipped twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with no class in common.

Our source names the first alone. Wherever it tests, builds, patches or extends one of Lightning's classes, a function
of this file finds the counterpart. The second package is never imported for a program that does not import it.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar, cast

from lightning_utilities.core import rank_zero
from packaging.version import Version

from lightning_safety.compat.imports import after_import

T = TypeVar("T")
K = TypeVar("K", bound=type)

_OLD = "pytorch_lightning"
_OLD_NAMES = {"lightning.pytorch": _OLD, "lightning.fabric": "lightning_fabric"}
_OLDEST = "2.4"
_waiting: list[Callable[[], object]] = []
_is_old_in_use = False


def either(kind: K) -> K:
    """For ``isinstance``: this class of Lightning's, from whichever package."""
    return cast(K, (kind, _counterpart(kind))) if _is_old_in_use else kind


def matching(owner: object, thing: T) -> T:
    """This class or function of Lightning's, from the package of ``owner``, such as a Trainer or a module."""
    return _counterpart(thing) if _is_old(owner) else thing


def in_both(kind: K, change: Callable[[K], object]) -> None:
    """Call ``change`` with this class of Lightning's now, and with its counterpart as soon as that exists."""
    change(kind)
    _with_old(lambda: change(_counterpart(kind)))


def extends_both(kind: K) -> K:
    """Decorates a class whose base has no behaviour that depends on the package, as ``Callback`` has none."""
    _with_old(lambda: setattr(kind, "__bases__", (*kind.__bases__, _counterpart(_lightning_base(kind)))))
    return kind


def follow(instance: T, owner: object) -> T:
    """Have an instance of one of our classes inherit its behaviour from the package of ``owner``."""
    if _is_old(owner) and not _is_old(instance):
        instance.__class__ = _old_first(type(instance))  # type: ignore[arg-type]
    return instance


@cache
def _old_first(kind: type) -> type:
    """A subclass of the same name, in which ``super()`` leads from our classes to the old package's."""
    base = _lightning_base(kind)
    bridge = type(base.__name__, (_counterpart(base), base), {})
    return type(kind.__name__, (kind, bridge), {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def _lightning_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if base.__module__.startswith(tuple(_OLD_NAMES)))


def _is_old(owner: object) -> bool:
    return _is_old_in_use and any(base.__module__.split(".")[0] in _OLD_NAMES.values() for base in type(owner).__mro__)


@cache
def _counterpart(thing: Any) -> Any:
    """A class that only the newer of two versions has stands for itself."""
    new = next(name for name in _OLD_NAMES if thing.__module__.startswith(name))
    try:
        return attrgetter(thing.__qualname__)(import_module(thing.__module__.replace(new, _OLD_NAMES[new], 1)))
    except (ImportError, AttributeError):
        return thing


def _with_old(action: Callable[[], object]) -> None:
    if _is_old_in_use:
        action()
    else:
        _waiting.append(action)


def _meet_old() -> None:
    global _is_old_in_use
    if Version(found := sys.modules[_OLD].__version__).release < Version(_OLDEST).release:
        warnings.warn(
            f"lightning_safety does not work with the Trainer of {_OLD} {found}. Use that of lightning.pytorch, or "
            f"run: pip install 'pytorch-lightning>={_OLDEST}'",
            stacklevel=1,
        )
        return
    _is_old_in_use = True
    while _waiting:
        _waiting.pop(0)()


def _import_new() -> None:
    """Each package's import takes over ``rank_zero_info``, which here would get past a program's log settings."""
    log = rank_zero.log
    import_module("lightning.pytorch")
    if _OLD in sys.modules:
        rank_zero.log = log


_import_new()
after_import(_OLD, _meet_old)
