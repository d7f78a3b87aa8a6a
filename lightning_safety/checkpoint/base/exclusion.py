"""Choosing the tensors that a save may leave out.

Nothing is taken on trust: not that a frozen weight was never changed, nor that a model came from where its config
says. A tensor is left out only if it has, at this save, the fingerprint of what a reader would get from the source.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_safety.checkpoint.base.fingerprint import MISSING, NO_SHARE, Share, fingerprints, share_of
from lightning_safety.checkpoint.base.record import Excluded, to_json
from lightning_safety.checkpoint.base.source import Source, SourceFiles, sourced_models
from lightning_safety.checkpoint.contents import Contents
from lightning_safety.checkpoint.storage.manifest import BASE
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup

log = logging.getLogger(__name__)


class FrozenBase:
    """Reads each weight of a source once, and again only if the files have changed."""

    def __init__(self) -> None:
        self._files: dict[Source, SourceFiles] = {}
        self._shares: dict[tuple[Excluded, str], Share] = {}

    def prepare(self, module: nn.Module, hosts: HostGroup) -> list[str]:
        """Read the sources now, so that no save has to, not even a hurried one. Returns a line for each of them."""
        sizes: Counter[Source] = Counter()
        for entry in self._excluded(module, dict(module.named_parameters()), hosts).values():
            sizes[entry.source] += entry.shape.numel() * entry.dtypes[-1].itemsize
        return [
            f"checkpoints leave out {size / 1e6:,.1f} MB of frozen weights, and need them to stay in {source}"
            for source, size in sizes.items()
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
            return self._share(left[key], tensors[key]) if key in tensors else NO_SHARE

        if hosts.rank:
            for source in {entry.source for entry in left.values()}:
                self._open(source)
        now, found = fingerprints({key: entry.shape.numel() for key, entry in left.items()}, live, hosts), {}
        # A weight that is kept in fp32 may have been loaded in half precision.
        for rounding in ((), (torch.bfloat16,), (torch.float16,)):
            left = {
                key: replace(entry, dtypes=(*rounding, entry.dtypes[-1]))
                for key, entry in left.items()
                if key not in found and (not rounding or entry.dtypes[-1] == torch.float32)
            }
            then = fingerprints({key: entry.shape.numel() for key, entry in left.items()}, stored, hosts)
            found |= {
                key: replace(entry, fingerprint=fingerprint)
                for key, entry in left.items()
                if (fingerprint := now[key]) and fingerprint == then[key]
            }
        return found

    def _candidates(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Excluded]:
        """Under a weight's name, wherever in the checkpoint: an average of the weights holds the base once more."""
        frozen: dict[str, tuple[SourceFiles, str]] = {}
        for source, model, names in sourced_models(module):
            if _is_a_base(model) and (files := self._open(source)):
                frozen |= {w: (files, name) for w, name in names.items() if not module.get_parameter(w).requires_grad}
        candidates = {}
        for key, tensor in tensors.items():
            if (weight := key.rpartition("/")[2]) in frozen:
                files, name = frozen[weight]
                if files.has(name, tensor.shape):
                    candidates[key] = Excluded(files.source, name, weight, tensor.shape, (tensor.dtype,))
        return candidates

    def _open(self, source: Source) -> SourceFiles | None:
        if source in self._files and not self._files[source].are_unchanged():
            self._files.clear()
            self._shares.clear()
        if source not in self._files:
            try:
                files = SourceFiles(source)
            except Exception as error:  # whatever keeps the source from being read, the weights can still be stored
                log.debug(f"The weights from {source} are stored whole: {error!r}")
                return None
            self._files[source] = self._files[files.source] = files
        return self._files[source]

    def _share(self, entry: Excluded, like: Tensor) -> Share:
        region, files = local_region(like), self._files.get(entry.source)
        if files is None or not files.has(entry.name, entry.shape):
            return MISSING
        if (key := (entry, str(region))) not in self._shares:
            self._shares[key] = share_of(entry.cast(files.read(entry.name, region).to(local(like).device)), region)
        return self._shares[key]


def _is_a_base(model: nn.Module) -> bool:
    """A checkpoint of a model that is mostly trained would save little by depending on other files."""
    frozen = sum(p.numel() * (-1 if p.requires_grad else 1) for p in model.parameters())
    return frozen > 0 or hasattr(model, "peft_config")
