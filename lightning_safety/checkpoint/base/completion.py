"""Reading a checkpoint's tensors, with those that it has left out."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from lightning_safety.checkpoint.base import four_bit
from lightning_safety.checkpoint.base.fingerprint import (
    MISSING,
    NO_SHARE,
    Share,
    fingerprints,
    share_of,
    share_of_whole,
)
from lightning_safety.checkpoint.base.record import Excluded, from_json
from lightning_safety.checkpoint.base.source import Source, SourceFiles, sourced_models
from lightning_safety.checkpoint.storage.manifest import BASE, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.shards import Shards
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup

Read = Callable[[], Tensor]
Find = Callable[[str, Tensor], Share]
_AT_ONCE = 64  # tensors, so that another base is refused long before all of it is read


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
            self._weights = module.state_dict() | four_bit.packed_state(module)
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

        def unmatched(keys: Sequence[str], find: Find, expected: Callable[[Excluded], tuple[str, int]]) -> list[str]:
            sizes = {key: expected(self._excluded[key])[1] for key in keys}
            found = fingerprints(sizes, lambda key: find(key, targets[key]) if key in targets else NO_SHARE, hosts)
            return [key for key in keys if found[key] not in (None, expected(self._excluded[key])[0])]

        def as_saved(entry: Excluded) -> tuple[str, int]:
            return entry.fingerprint, entry.shape.numel()

        def as_in_files(entry: Excluded) -> tuple[str, int]:
            return as_saved(entry) if entry.format is None else (entry.unquantized, 1)

        wanted = [key for key in self._excluded if hosts is not None or key in targets]
        left = unmatched(wanted, self._in_module, as_saved)
        for start in range(0, len(left), _AT_ONCE):
            if wrong := unmatched(left[start : start + _AT_ONCE], self._in_files, as_in_files):
                raise ValueError(self._explain(self._excluded[wrong[0]]))

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        self.find_base({key: tensor for key, tensor in tensors.items() if key not in self._reads})
        for key, tensor in tensors.items():
            if key in self._excluded and local(tensor).numel():
                local(tensor).detach().copy_(self._reads.pop(key)())
        super().read_into({key: tensor for key, tensor in tensors.items() if key not in self._excluded})

    def _in_module(self, key: str, target: Tensor) -> Share:
        entry, region = self._excluded[key], local_region(target)
        weight = self._weights.get(entry.weight)
        if not isinstance(weight, Tensor) or weight.is_meta:
            return MISSING
        if weight.shape != entry.shape or local_region(weight) != region:
            return MISSING
        self._reads[key] = lambda: entry.cast(local(weight))
        return share_of(self._reads[key](), region)

    def _in_files(self, key: str, target: Tensor) -> Share:
        entry, region = self._excluded[key], local_region(target)
        files, name = self._files_of(entry)
        if isinstance(files, str) or not entry.is_in(files, name):
            return MISSING
        if (form := entry.format) is None:
            self._reads[key] = lambda: entry.cast(files.read(name, region))
            return share_of(self._reads[key](), region)
        # This device may round otherwise than the run's did, so the weight is known by what it is quantized from.
        packed = name + entry.name.removeprefix(entry.stored_name)
        self._reads[key] = lambda: files.read_packed(packed, form, four_bit.device_of(target))[region]
        return share_of_whole(files.read(name))

    def _files_of(self, entry: Excluded) -> tuple[SourceFiles | str, str]:
        """With the name that the weight has there."""
        weight = entry.weight if entry.format is None else four_bit.weight_name(entry.weight)
        if origin := self._origins.get(entry.weight) or self._origins.get(weight):
            source, name = origin
            if isinstance(files := self._open(source, may_fetch=False), SourceFiles):
                return files, name.removesuffix(entry.weight.removeprefix(weight))
        return self._open(entry.source, may_fetch=True), entry.stored_name

    def _explain(self, entry: Excluded) -> str:
        source, (files, _) = entry.source, self._files_of(entry)
        start = f"The checkpoint {self._path} leaves out the frozen weights of its base, {source}"
        if isinstance(files, str):
            return f"{start}, and these cannot be read: {files}. Put the base back there, or a link to it."
        here = "what is there now" if files.source.name == source.name else str(files.source)
        return (
            f"{start}, and {here} is another base: it differs in {entry.stored_name}. Use the base that the checkpoint "
            "was trained on. To put an adapter on another one, export the checkpoint and load the adapter with PEFT."
        )


def _open(source: Source, may_fetch: bool) -> SourceFiles | str:
    """Or the reason why not."""
    try:
        return SourceFiles(source, may_fetch)
    except (OSError, ValueError) as error:
        return str(error).rstrip(".")
