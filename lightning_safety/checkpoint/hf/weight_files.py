"""Writing a model's safetensors files a layer at a time, from wherever its weights are."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from typing import IO, Any

import safetensors.torch
import torch
from tqdm import tqdm

from lightning_safety.checkpoint.storage.shards import pack
from lightning_safety.distributed.sync_check import as_bytes

Tensors = dict[str, torch.Tensor]
Create = Callable[[str], IO[bytes]]  # opens the file of that name, to be written from front to back


@dataclass
class Weights:
    """Tensors that need not fit into memory together. ``as_stored`` gives one layer the form that the files have."""

    metas: Tensors
    read: Callable[[str], torch.Tensor]
    as_stored: Callable[[Tensors], Tensors] = dict

    def stored(self, get: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        # What transformers splits or fuses for storage lies within one layer.
        for _, layer in groupby(self.metas, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
            tensors = self.as_stored({name: get(name) for name in layer})
            for name in list(tensors):
                yield name, tensors.pop(name)


def write_weights(
    weights: Weights, create: Create, file_bytes: int, title: str, stem: str = "model", variant: str | None = None
) -> None:
    """Write one file, or several and their index, under the names that transformers looks for."""
    metas, values = dict(weights.stored(weights.metas.__getitem__)), weights.stored(weights.read)
    parts = list(pack(((name, meta.nbytes) for name, meta in metas.items()), file_bytes))
    infix, index = f".{variant}" if variant else "", dict[str, str]()
    size = sum(meta.nbytes for meta in metas.values())
    with tqdm(total=size, desc=title, unit="B", unit_scale=True, delay=1) as progress:
        for number, names in enumerate(parts, start=1):
            file = f"{stem}{infix}{f'-{number:05}-of-{len(parts):05}' * (len(parts) > 1)}.safetensors"
            with create(file) as stream:
                _write_safetensors(stream, {n: metas[n] for n in names}, islice(values, len(names)), progress.update)
            index |= dict.fromkeys(names, file)
    if len(parts) > 1:
        content = {"metadata": {"total_size": size}, "weight_map": index}
        write_json({f"{stem}.safetensors.index{infix}.json": content}, create)


def write_json(files: Mapping[str, Any], create: Create) -> None:
    for name, content in files.items():
        with create(name) as stream:
            stream.write(json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


def _write_safetensors(
    stream: IO[bytes], metas: Tensors, values: Iterable[tuple[str, torch.Tensor]], report: Callable[[int], Any]
) -> None:
    """The library's own writer wants all tensors in memory at once. The format is a JSON header and then the bytes."""
    # The rare tensor whose size would leave the next one unaligned is held back for the end.
    widest = max(meta.itemsize for meta in metas.values())
    last = sorted((name for name in metas if metas[name].nbytes % widest), key=lambda name: -metas[name].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in [name for name in metas if name not in last] + last:
        start, end = end, end + metas[name].nbytes
        header[name] = {"dtype": _type_code(metas[name].dtype), "shape": metas[name].shape}
        header[name]["data_offsets"] = [start, end]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)

    def write(tensor: torch.Tensor) -> None:
        stream.write(as_bytes(tensor.contiguous()).numpy().data)
        report(tensor.nbytes)

    held = {}
    for name, tensor in values:
        if name in last:
            held[name] = tensor
        else:
            write(tensor)
        del tensor  # before the next is read
    for name in last:
        write(held[name])


def _type_code(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]
