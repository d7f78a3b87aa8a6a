"""Reading a checkpoint's tensors, with those that it has left out."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn

from lightning_safety.checkpoint.base.fingerprint import MISSING, NO_SHARE, Region, Share, fingerprints, share_of
from lightning_safety.checkpoint.base.record import Excluded, from_json
from lightning_safety.checkpoint.base.source import Source, SourceFiles, sourced_models
from lightning_safety.checkpoint.load import some
from lightning_safety.checkpoint.storage.manifest import BASE, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.shards import Shards
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup

Read = Callable[[], Tensor]
Find = Callable[[Excluded, Region], Read | None]


class ShardsWithBase(Shards):
    """A tensor that was left out is looked for in the ``module``, and then in the files that the module came from.

    So a base may have moved, and one that was trained since is put back. Only where the module names no files are
    those that the checkpoint names read: a module that was loaded from another base is an error.
    """

    def __init__(self, path: AnyPath, manifest: Manifest, module: nn.Module | None = None) -> None:
        super().__init__(path / manifest.data)
        self._path, self._reads = path, dict[str, Read]()
        self._excluded = from_json((path / manifest.data / BASE).read_bytes()) if BASE in manifest.files else {}
        self._weights, self._origins = {}, dict[str, tuple[Source, str]]()
        if module is not None and self._excluded:
            self._weights = module.state_dict()
            for source, _, names in sourced_models(module):
                self._origins |= {weight: (source, name) for weight, name in names.items()}
        self._open = cache(_open)

    def __contains__(self, key: str) -> bool:
        return key in self._excluded or super().__contains__(key)

    def meta_tensor(self, key: str) -> Tensor:
        if (entry := self._excluded.get(key)) is None:
            return super().meta_tensor(key)
        return torch.empty(entry.shape, dtype=entry.dtypes[-1], device="meta")

    def find_base(self, targets: Mapping[str, Tensor], hosts: HostGroup | None = None) -> None:
        """Raise unless there are values with the right fingerprint for each target. This changes none of them."""
        left = {key: entry for key, entry in self._excluded.items() if hosts is not None or key in targets}

        def share(find: Find, key: str) -> Share:
            if key not in targets:
                return NO_SHARE
            region = local_region(targets[key])
            if (read := find(left[key], region)) is None:
                return MISSING
            self._reads[key] = lambda: self._excluded[key].cast(read())
            return share_of(self._reads[key](), region) if local(targets[key]).numel() else NO_SHARE

        for find in (self._in_module, self._in_files):
            found = fingerprints({key: entry.shape.numel() for key, entry in left.items()}, partial(share, find), hosts)
            left = {key: entry for key, entry in left.items() if found[key] not in (None, entry.fingerprint)}
        if left:
            raise ValueError(self._explain(list(left.values())))

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        self.find_base({key: tensor for key, tensor in tensors.items() if key not in self._reads})
        for key, tensor in tensors.items():
            if key in self._excluded and local(tensor).numel():
                local(tensor).detach().copy_(self._reads.pop(key)())
        super().read_into({key: tensor for key, tensor in tensors.items() if key not in self._excluded})

    def _in_module(self, entry: Excluded, region: Region) -> Read | None:
        weight = self._weights.get(entry.weight)
        fits = isinstance(weight, Tensor) and not weight.is_meta and weight.shape == entry.shape
        return partial(local, weight) if fits and local_region(weight) == region else None

    def _in_files(self, entry: Excluded, region: Region) -> Read | None:
        files, name = self._files_of(entry)
        is_there = isinstance(files, SourceFiles) and files.has(name, entry.shape)
        return partial(files.read, name, region) if is_there else None

    def _files_of(self, entry: Excluded) -> tuple[SourceFiles | str, str]:
        if origin := self._origins.get(entry.weight):
            source, name = origin
            if isinstance(files := self._open(source, may_fetch=False), SourceFiles):
                return files, name
        return self._open(entry.source, may_fetch=True), entry.name

    def _explain(self, entries: list[Excluded]) -> str:
        source, (files, _) = entries[0].source, self._files_of(entries[0])
        start = f"The checkpoint {self._path} leaves out the frozen weights of its base, {source}"
        if isinstance(files, str):
            return f"{start}, and these cannot be read: {files}. Put the base back there, or a link to it."
        here = "what is there now" if files.source.name == source.name else str(files.source)
        return (
            f"{start}, and {here} is another base: it differs in {some(entry.name for entry in entries)}. Use the "
            "base that the checkpoint was trained on. To put an adapter on another one, export the checkpoint and load "
            "the adapter with PEFT."
        )


def _open(source: Source, may_fetch: bool) -> SourceFiles | str:
    """Or the reason why not."""
    try:
        return SourceFiles(source, may_fetch)
    except (OSError, ValueError) as error:
        return str(error).rstrip(".")
