"""What a checkpoint says of the tensors that it leaves out. docs/checkpoints.md describes the file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lightning_safety.checkpoint.base.four_bit import weight_name
from lightning_safety.checkpoint.base.source import Source, SourceFiles
from lightning_safety.compat.bitsandbytes import Format

_FORMAT_KEYS = ("quant_type", "double", "dtype", "blocksize", "transposed")


@dataclass(frozen=True)
class Excluded:
    """A tensor that equals the source's ``name``, once that is ``cast``. The module calls it ``weight``.

    The codes and scales of a 4-bit weight also have their ``format``, and the fingerprint of what was quantized.
    """

    source: Source
    name: str
    weight: str
    shape: torch.Size
    dtypes: tuple[torch.dtype, ...]
    format: Format | None = None
    fingerprint: str = ""
    unquantized: str = ""

    @property
    def stored_name(self) -> str:
        return self.name if self.format is None else weight_name(self.name)

    def is_in(self, files: SourceFiles, stored_name: str) -> bool:
        """Whether they have a weight that could be the right one."""
        shape = files.shape_of(stored_name)
        return shape == self.shape if self.format is None else shape is not None

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        for dtype in self.dtypes:
            values = values.to(dtype)
        return values


def to_json(excluded: Mapping[str, Excluded]) -> bytes:
    sources = list(dict.fromkeys(entry.source for entry in excluded.values()))

    def stored(entry: Excluded) -> dict[str, Any]:
        form = entry.format and {key: getattr(entry.format, key) for key in _FORMAT_KEYS}
        return vars(entry) | {"source": sources.index(entry.source), "format": form}

    tensors = {key: stored(entry) for key, entry in excluded.items()}
    record = {"sources": list(map(vars, sources)), "tensors": tensors}
    return json.dumps(record, default=lambda dtype: str(dtype).removeprefix("torch.")).encode()


def from_json(content: bytes) -> dict[str, Excluded]:
    record = json.loads(content)
    sources = [Source(**fields) for fields in record["sources"]]
    excluded = {}
    for key, entry in record["tensors"].items():
        dtypes = tuple(getattr(torch, name) for name in entry["dtypes"])
        parsed = {"source": sources[entry["source"]], "shape": torch.Size(entry["shape"]), "dtypes": dtypes}
        if form := entry["format"]:
            parsed["format"] = Format(**form | {"dtype": getattr(torch, form["dtype"])})
        excluded[key] = Excluded(**entry | parsed)
    return excluded
