"""The files that a model was loaded from, and how to read a weight from them again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_safety.checkpoint.base import four_bit
from lightning_safety.checkpoint.hf.hub import weight_files
from lightning_safety.checkpoint.hf.meta import on_meta
from lightning_safety.checkpoint.hf.models import config_files, loaded_from
from lightning_safety.checkpoint.hf.pretrained import OWN_FOLDER, _contents
from lightning_safety.checkpoint.hf.quantized import Folder
from lightning_safety.compat.bitsandbytes import Format
from lightning_safety.compat.torch.regions import Region
from lightning_safety.compat.transformers import weights as hf
from lightning_safety.compat.transformers.models import named_models
from lightning_safety.parallel.four_bit.loading import pack_whole
from lightning_safety.parallel.four_bit.packed import entries


@dataclass(frozen=True)
class Source:
    """An absolute path, or a name and a commit on the Hub. The ``config`` says how the files' keys become names."""

    name: str
    revision: str | None
    config: Mapping[str, Any] = field(hash=False)

    def __str__(self) -> str:
        return self.name + (f" at revision {self.revision}" if self.revision else "")


class SourceFiles:
    """Raises an ``OSError`` or a ``ValueError`` if they cannot be read. Only with ``may_fetch`` is the Hub asked."""

    def __init__(self, source: Source, may_fetch: bool = False) -> None:
        name, options = source.name, {"revision": source.revision, "local_files_only": not may_fetch}
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise FileNotFoundError("there is no such folder on this machine")
        self._files = list(map(Path, weight_files(name, options)))
        if not self._files:
            raise FileNotFoundError("there are no safetensors files")
        # The Hub's cache names each folder after its commit.
        self.source = source if Path(name).is_dir() else replace(source, revision=self._files[0].parent.name)
        self._stamps = self._stamp()
        stored = {key: entry for file in self._files for key, entry in _contents(str(file)).items()}
        self._folder, model = Folder(stored), on_meta(source.config)
        self._weights = self._folder.stored if model is None else hf.sources_by_name(model, self._folder.stored, None)
        self._packed: dict[str, torch.Tensor] = {}  # of the latest weight
        self._packed_as: tuple[Format, torch.device] | None = None

    def are_unchanged(self) -> bool:
        try:
            return self._stamp() == self._stamps
        except OSError:
            return False

    def shape_of(self, name: str) -> torch.Size | None:
        return self._weights[name][0].shape if name in self._weights else None

    def read(self, name: str, region: Region = ()) -> torch.Tensor:
        return self._weights[name][1](region)

    def read_packed(self, entry: str, form: Format, device: torch.device) -> torch.Tensor:
        """All the codes or all the scales of a weight, as the files have them or else quantized on ``device``."""
        if entry not in self._packed or self._packed_as != (form, device):
            _, read = self._weights[name := four_bit.weight_name(entry)]
            if (mark := self._folder.mark_of(read)) is None:
                values = read() if self._folder.is_in_4_bits else read().to(form.dtype)
                mark = four_bit.quantized(values.t() if form.transposed else values, form, device)
            self._packed = dict(zip(entries(name)[:2], pack_whole(mark), strict=False))
            self._packed_as = form, device
        return self._packed.pop(entry)

    def _stamp(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self._files)]


def sourced_models(module: nn.Module) -> Iterator[tuple[Source, Any, dict[str, str]]]:
    """Each model that says where it came from, with what its source calls each parameter of the module."""
    for path, model in named_models(module):
        folder = vars(model).get(OWN_FOLDER)
        if origin := {"name": folder, "revision": None} if folder else loaded_from(model):
            own = (name for name, _ in model.named_parameters(remove_duplicate=False))
            names = {f"{path}.{name}".lstrip("."): hf.without_adapters(name) for name in own}
            yield Source(**origin, config=config_files(model)["config.json"]), model, names
