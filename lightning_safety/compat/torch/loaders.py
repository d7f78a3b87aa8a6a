"""The rows that ``DistributedSampler`` repeats, so that every rank gets equally many."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class Unrepeated:
    """A ``DistributedSampler`` without the repeated row, which is a rank's last. Its length still counts that row."""

    def __init__(self, sampler: DistributedSampler) -> None:
        self.sampler = sampler
        self.padded: list[Any] = []

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.padded = list(self.sampler)
        return iter(self.padded[: own_rows(self.sampler)])


def own_rows(sampler: Any) -> int:
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def repeated_rows(loader: Any) -> int:
    """Over all ranks."""
    sampler: Any = getattr(_holder(loader), "sampler", None)
    is_distributed = isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
    return max(0, sampler.total_size - len(sampler.dataset)) if is_distributed else 0


def can_drop_repeats(loader: Any) -> bool:
    """Whether the rows are dealt out and batched by torch's own rules, so that we know where the repeated one is."""
    if not isinstance(loader, DataLoader):
        return False
    in_order = loader.batch_sampler is None or _is_from_library(loader.batch_sampler, BatchSampler)
    return in_order and _is_from_library(_holder(loader).sampler, DistributedSampler)


@contextmanager
def without_repeats(loader: Any) -> Iterator[Unrepeated]:
    holder = _holder(loader)
    # Persistent workers' iterator keeps the sampler that it was made with.
    kept = getattr(loader._iterator, "_index_sampler", None)
    unrepeated = kept if isinstance(kept, Unrepeated) else Unrepeated(holder.sampler)
    vars(holder)["sampler"] = unrepeated  # past DataLoader.__setattr__, which forbids it
    try:
        yield unrepeated
    finally:
        vars(holder)["sampler"] = unrepeated.sampler


def last_padded_batch(loader: Any, unrepeated: Unrepeated) -> Any:
    """The loader's last batch as it would have been with the repeated row."""
    once = copy(loader)
    vars(once).update(_iterator=None, persistent_workers=False, num_workers=min(1, loader.num_workers))
    if (batches := loader.batch_sampler) is None:
        vars(once)["sampler"] = unrepeated.padded[-1:]
    else:
        vars(once)["batch_sampler"] = list(BatchSampler(unrepeated.padded, batches.batch_size, batches.drop_last))[-1:]
    return next(iter(once))


def _holder(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return loader if batches is None else batches


def _is_from_library(sampler: object, kind: type) -> bool:
    package = getattr(type(sampler), "__iter__", kind).__module__.split(".")[0]
    return isinstance(sampler, kind) and package in ("torch", "torchdata", "lightning", "lightning_fabric")
