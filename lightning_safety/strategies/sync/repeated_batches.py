"""Noticing training data that is not split between the data-parallel ranks, or between a loader's workers."""

from collections.abc import Iterable

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import IterableDataset

from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import checksum

_BATCHES = 2  # a loader's first two batches come from two of its workers


class RepeatedBatches:
    """Compares the first batches of a run. It only warns, since a benchmark may well train on constant data."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._checksums: list[int] = []
        self._has_warned = False

    def checksum(self, batch: object) -> int | None:
        """What ``compare`` needs, taken while the batch is on the host. None once there is nothing more to learn."""
        return None if self._has_warned or len(self._checksums) == _BATCHES else checksum(batch)

    def compare(self, own: int, loaders: Iterable[object]) -> None:
        """A collective call. A checksum of 0 is that of a batch into which we cannot look."""
        repeats = bool(own) and own in self._checksums and any(map(_has_streaming_workers, loaders))
        self._checksums.append(own)
        checksums, repeating = self._mesh.hosts.table([own, repeats]).T
        size = self._mesh.topology.model_parallel_size
        values, counts = np.unique(of_groups := checksums[::size], return_counts=True)
        if len(repeated := values[(counts > 1) & (values > 0)]):
            alike = (size * np.flatnonzero(of_groups == repeated[0])).tolist()
            self._warn(
                f"The data-parallel {name_ranks(alike)} get the same batches, so they repeat each other's work. "
                "Lightning splits only a map-style data set, and only with use_distributed_sampler=True. Split an "
                "iterable data set or your own sampler by trainer.distributed_sampler_kwargs (rank, num_replicas)."
            )
        elif repeating.any():
            self._warn(
                "The workers of the training loader yield the same batches, so each row is trained on once per worker. "
                "Split the iterable data set by torch.utils.data.get_worker_info() too, or set num_workers=1."
            )

    def _warn(self, message: str) -> None:
        self._has_warned = True
        rank_zero_warn(message)


def _has_streaming_workers(loader: object) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset) and getattr(loader, "num_workers", 0) > 1
