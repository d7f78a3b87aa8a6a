"""Pickles that are read without running code: they may name plain data types, and nothing else."""

import io
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lightning_safety.compat.torch.checkpoint import PICKLED_NAMES, load_archive

PLAIN_DATA = PICKLED_NAMES | {
    f"{module}.{name}"
    for modules, names in {
        "builtins": "bool bytearray complex dict float frozenset int list range set slice str tuple",
        "collections": "Counter OrderedDict defaultdict deque",
        "datetime": "date datetime timedelta timezone",
        "argparse": "Namespace",
        "pathlib pathlib._local": "Path PosixPath PurePosixPath",
        "numpy": "dtype ndarray",
        "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
        "lightning.fabric.utilities.data lightning_fabric.utilities.data": "AttributeDict",
    }.items()
    for module in modules.split()
    for name in names.split()
}


class ForeignTypeError(ValueError):
    """A pickle names a class or function that is not known to be plain data."""


class DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in PLAIN_DATA or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        for entry in torch.serialization.get_safe_globals():
            trusted, its_name = entry if isinstance(entry, tuple) else (entry, None)
            if full_name == (its_name or f"{trusted.__module__}.{trusted.__qualname__}"):
                return trusted
        raise ForeignTypeError(
            f"The checkpoint names {full_name}, and calling that could run code. If you trust the checkpoint, pass it "
            "to torch.serialization.add_safe_globals first."
        )


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream, pickle_protocol=4)
    return stream.getvalue()


def load(source: Path | BinaryIO) -> Any:
    # torch's own weights_only reader cannot build a deque, a defaultdict or the index of a distributed checkpoint.
    return load_archive(source, DataUnpickler)
