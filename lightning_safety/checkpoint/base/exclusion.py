"""Choosing the tensors that a save may leave out.

Nothing is taken on trust: not that a frozen weight was never changed, nor that a model came from where its config
says. A tensor is left out only if it has, at this save, the fingerprint of what a reader would get from the source.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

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
from lightning_safety.checkpoint.base.record import Excluded, to_json
from lightning_safety.checkpoint.base.source import Source, SourceFiles, sourced_models
from lightning_safety.checkpoint.contents import Contents
from lightning_safety.checkpoint.storage.manifest import BASE
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup


class FrozenBase:
    """Reads each weight of a source once, and again only if the files have changed."""

    def __init__(self) -> None:
        self._files: dict[Source, SourceFiles] = {}
        self._shares: dict[tuple[Excluded | Source, str], Share] = {}
        self._obstacles: dict[Source, str] = {}

    def prepare(self, module: nn.Module, hosts: HostGroup) -> list[str]:
        """Read the sources now, so that no save has to, not even a hurried one. Returns a line for each of them."""
        sizes: Counter[Source] = Counter()
        for entry in self._excluded(module, dict(module.named_parameters()), hosts).values():
            sizes[entry.source] += entry.shape.numel() * entry.dtypes[-1].itemsize
        return [
            f"checkpoints leave out {size / 1e6:,.1f} MB of frozen weights, and need them to stay in {source}"
            for source, size in sizes.items()
        ] + [
            f"checkpoints hold frozen weights of {source}, since they cannot be read from there: {obstacle}"
            for source, obstacle in self._obstacles.items()
        ]

    def leave_out(self, contents: Contents, module: nn.Module, hosts: HostGroup) -> None:
        if excluded := self._excluded(module, contents.tensors, hosts):
            contents.tensors = {key: tensor for key, tensor in contents.tensors.items() if key not in excluded}
            if hosts.rank == 0:
                contents.files[BASE] = to_json(excluded)

    def _excluded(self, module: nn.Module, tensors: Mapping[str, Tensor], hosts: HostGroup) -> dict[str, Excluded]:
        """Those of a checkpoint's tensors that their sources hold, by key. All ranks call this, and get the same."""
        if not (left := hosts.first(lambda: self._candidates(module, tensors))):
            return {}

        def live(key: str) -> Share:
            return share_of(local(tensors[key]), local_region(tensors[key])) if key in tensors else NO_SHARE

        def stored(key: str) -> Share:
            with self._or_stored_whole(left[key].source):
                if left[key].format is not None:
                    return self._packed_shares(left[key], tensors.get(key), hosts)[0]
                return self._share(left[key], tensors[key]) if key in tensors else NO_SHARE
            return MISSING

        def unquantized(key: str) -> Share:
            return self._packed_shares(found[key], tensors.get(key), hosts)[1]

        if hosts.rank:
            for source in {entry.source for entry in left.values()}:
                self._open(source)
        now = fingerprints({key: entry.shape.numel() for key, entry in left.items()}, live, hosts)
        found: dict[str, Excluded] = {}
        # A weight that is kept in fp32 may have been loaded in half precision.
        for rounding in ((), (torch.bfloat16,), (torch.float16,)):
            left = {
                key: replace(entry, dtypes=(*rounding, entry.dtypes[-1]))
                for key, entry in left.items()
                if key not in found and (not rounding or entry.dtypes[-1] == torch.float32)
            }
            then = fingerprints({key: entry.shape.numel() for key, entry in left.items()}, stored, hosts)
            found |= {key: entry for key, entry in left.items() if now[key] and now[key] == then[key]}
        before = fingerprints({key: 1 for key, entry in found.items() if entry.format}, unquantized, hosts)
        return {
            key: replace(entry, fingerprint=now[key] or "", unquantized=before.get(key) or "")
            for key, entry in found.items()
        }

    def _candidates(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Excluded]:
        """Under a weight's name, wherever in the checkpoint: an average of the weights holds the base once more."""
        frozen: dict[str, tuple[SourceFiles, str]] = {}
        for source, model, names in sourced_models(module):
            if _is_a_base(model) and (files := self._open(source)):
                frozen |= {w: (files, name) for w, name in names.items() if not module.get_parameter(w).requires_grad}
        candidates, formats = {}, four_bit.formats(module)
        for key, tensor in tensors.items():
            if (weight := key.rpartition("/")[2]) in frozen:
                files, name = frozen[weight]
                entry = Excluded(files.source, name, weight, tensor.shape, (tensor.dtype,), formats.get(weight))
                if entry.is_in(files, entry.stored_name):
                    candidates[key] = entry
        return candidates

    def _open(self, source: Source) -> SourceFiles | None:
        if source in self._files and not self._files[source].are_unchanged():
            self._files.clear()
            self._shares.clear()
        if source not in self._files:
            with self._or_stored_whole(source):
                files = SourceFiles(source)
                self._files[source] = self._files[files.source] = files
        return self._files.get(source)

    def _share(self, entry: Excluded, like: Tensor) -> Share:
        region, files = local_region(like), self._files.get(entry.source)
        if files is None or not entry.is_in(files, entry.name):
            return MISSING
        if (key := (entry, str(region))) not in self._shares:
            self._shares[key] = share_of(entry.cast(files.read(entry.name, region).to(local(like).device)), region)
        return self._shares[key]

    def _packed_shares(self, entry: Excluded, like: Tensor | None, hosts: HostGroup) -> tuple[Share, Share]:
        """After and before it is quantized. That needs the whole weight, so each rank takes some of the weights."""
        name, files = entry.stored_name, self._files.get(entry.source)
        if zlib.crc32(name.encode()) % hosts.size != hosts.rank:
            return NO_SHARE, NO_SHARE
        if files is None or like is None or entry.format is None or not entry.is_in(files, name):
            return MISSING, MISSING
        if (entry, "") not in self._shares:
            packed = files.read_packed(entry.name, entry.format, four_bit.device_of(like))
            self._shares[entry, ""] = share_of(packed) if packed.shape == entry.shape else MISSING
        if (entry.source, name) not in self._shares:
            self._shares[entry.source, name] = share_of_whole(files.read(name).to(four_bit.device_of(like)))
        return self._shares[entry, ""], self._shares[entry.source, name]

    @contextmanager
    def _or_stored_whole(self, source: Source) -> Iterator[None]:
        """Whatever keeps a source from being read must not keep a checkpoint from being saved."""
        try:
            yield
        except Exception as error:
            self._obstacles[source] = str(error).partition("\n")[0] or type(error).__name__


def _is_a_base(model: nn.Module) -> bool:
    """A checkpoint of a model that is mostly trained would save little by depending on other files."""
    frozen = sum(p.numel() * (-1 if p.requires_grad else 1) for p in model.parameters())
    return frozen > 0 or hasattr(model, "peft_config")
