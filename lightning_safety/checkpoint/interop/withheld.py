"""Reading a pickle of which only a part is needed, so that a class in the other part is neither run nor an obstacle."""

import io
import pickle
import pkgutil
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.storage.pickles import PLAIN_DATA, DataUnpickler, ForeignTypeError
from lightning_safety.compat.torch.checkpoint import load_archive
from lightning_safety.compat.torch.stock_checkpoint import REBUILD_FROM_TYPE, TENSOR_PARTS, rebuild_from_type

SHARD = "torch.distributed.tensor.DTensor"


class _Withheld:
    """Stands in for a class or function that is not plain data. It accepts whatever a pickle does to it."""

    name: str

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Withheld":
        return self

    __init__ = __setstate__ = __setitem__ = add = append = extend = _ignore


class _Getattr(_Withheld):
    """Pickle's protocol 2 spells a name inside a class as a call of ``getattr``, as for an older SWALR's formula."""

    name = "builtins.getattr"

    def __new__(cls, owner: Any = None, attribute: Any = None, *rest: Any, **kwargs: Any) -> Any:
        is_name = isinstance(owner, type) and issubclass(owner, _Withheld) and isinstance(attribute, str)
        if is_name and (name := f"{owner.name}.{attribute}") in PLAIN_DATA:
            return pkgutil.resolve_name(name)
        return super().__new__(cls)


def _withheld(name: str) -> type[_Withheld]:
    return _Getattr if name == _Getattr.name else type("Withheld", (_Withheld,), {"name": name})


def _tensor_of_type(rebuild: Any, kind: type, *rest: Any) -> Any:
    """A pickled DTensor is one rank's part of a tensor, and of no use without the others."""
    if kind is DTensor:
        return _withheld(SHARD)()
    unknown = [part for part in (kind, rebuild) if withheld_in(part)]
    return unknown[0]() if unknown else rebuild_from_type(rebuild, kind, *rest)


# ``torch.save`` defaults to pickle's protocol 2, which has Python 2's names, and spells bytes as text to be encoded.
_RENAMED = {"long": "int", "unicode": "str", "xrange": "range"}
_HARMLESS = TENSOR_PARTS | {
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "builtins.bytes": bytes,
    REBUILD_FROM_TYPE: _tensor_of_type,
}


class _Unpickler(DataUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__builtin__":
            module, name = "builtins", _RENAMED.get(name, name)
        try:
            return _HARMLESS.get(f"{module}.{name}") or super().find_class(module, name)
        except ForeignTypeError:
            return _withheld(f"{module}.{name}")


def load_withholding(source: Any) -> Any:
    """What ``torch.save`` wrote to a file or a stream. Pass each part that is used to ``require_plain_data``."""
    return load_archive(source, _Unpickler)


def withheld_in(value: Any) -> list[str]:
    """The names of the classes and functions for which ``value`` holds a stand-in, at any depth."""
    names = set()

    class Search(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            if issubclass(part if isinstance(part, type) else type(part), _Withheld):
                names.add(part.name)
                return "withheld"
            return "tensor" if isinstance(part, torch.Tensor) else None

    Search(io.BytesIO(), protocol=4).dump(value)
    return sorted(names)


def require_plain_data(value: Any, what: str, other_remedy: str = "") -> None:
    if names := withheld_in(value):
        raise ForeignTypeError(
            f"Cannot read {what}. The checkpoint names {', '.join(names)}, and calling that could run code. If you "
            f"trust the checkpoint, pass it to torch.serialization.add_safe_globals first{other_remedy}."
        )
