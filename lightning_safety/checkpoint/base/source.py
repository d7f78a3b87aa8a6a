"""The files that a model was loaded from, and how to read a weight from them again."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_safety.checkpoint.base.fingerprint import Region
from lightning_safety.checkpoint.hf.meta import on_meta
from lightning_safety.checkpoint.hf.models import config_files, loaded_from
from lightning_safety.checkpoint.hf.pretrained import WEIGHTS_FILE, _contents
from lightning_safety.checkpoint.hf.tokenizer import model_folder
from lightning_safety.compat.transformers import weights as hf
from lightning_safety.compat.transformers.models import named_models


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
        folder = model_folder(source.name, source.revision, ["model*.safetensors*"], may_fetch)
        is_cached = folder != Path(source.name) and re.fullmatch("[0-9a-f]{40}", folder.name)
        self.source = Source(source.name, folder.name, source.config) if is_cached else source
        self._files = _weight_files(folder)
        self._stamps = self._stamp()
        stored = {key: entry for file in self._files for key, entry in _contents(str(file)).items()}
        model = on_meta(source.config)
        self._weights = stored if model is None else hf.sources_by_name(model, stored, None)

    def are_unchanged(self) -> bool:
        try:
            return self._stamp() == self._stamps
        except OSError:
            return False

    def has(self, name: str, shape: torch.Size) -> bool:
        return name in self._weights and self._weights[name][0].shape == shape

    def read(self, name: str, region: Region) -> torch.Tensor:
        return self._weights[name][1]()[region]

    def _stamp(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self._files)]


def sourced_models(module: nn.Module) -> Iterator[tuple[Source, Any, dict[str, str]]]:
    """Each model that says where it came from, with what its source calls each parameter of the module."""
    for path, model in named_models(module):
        if origin := loaded_from(model):
            names = {
                f"{path}.{name}".lstrip("."): hf.without_adapters(name)
                for name, _ in model.named_parameters(remove_duplicate=False)
            }
            yield Source(**origin, config=config_files(model)["config.json"]), model, names


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (index := folder / f"{WEIGHTS_FILE}.index.json").is_file():
        raise FileNotFoundError(f"{folder} has no safetensors files")
    return [folder / part for part in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
