"""What a checkpoint says of the tensors that it leaves out. docs/checkpoints.md describes the file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lightning_safety.checkpoint.base.source import Source


@dataclass(frozen=True)
class Excluded:
    """A tensor that equals the source's ``name``, once that is ``cast``. The module calls it ``weight``."""

    source: Source
    name: str
    weight: str
    shape: torch.Size
    dtypes: tuple[torch.dtype, ...]
    fingerprint: str = ""

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        for dtype in self.dtypes:
            values = values.to(dtype)
        return values


def to_json(excluded: Mapping[str, Excluded]) -> bytes:
    sources = list(dict.fromkeys(entry.source for entry in excluded.values()))
    tensors = {
        key: vars(entry)
        | {"source": sources.index(entry.source), "dtypes": [str(d).removeprefix("torch.") for d in entry.dtypes]}
        for key, entry in excluded.items()
    }
    return json.dumps({"sources": list(map(vars, sources)), "tensors": tensors}).encode()


def from_json(content: bytes) -> dict[str, Excluded]:
    record = json.loads(content)
    sources = [Source(**fields) for fields in record["sources"]]
    excluded = {}
    for key, entry in record["tensors"].items():
        dtypes = tuple(getattr(torch, name) for name in entry["dtypes"])
        parsed = {"source": sources[entry["source"]], "shape": torch.Size(entry["shape"]), "dtypes": dtypes}
        excluded[key] = Excluded(**entry | parsed)
    return excluded
