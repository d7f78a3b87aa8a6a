"""Sharded tensors to files and back, through ``torch.distributed.checkpoint``."""

import io
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from lightning_safety.checkpoint.storage.paths import AnyPath, read_range
from lightning_safety.checkpoint.storage.pickles import DataUnpickler
from lightning_safety.checkpoint.storage.streams import Fingerprint, Output, write_file, writing
from lightning_safety.compat.torch.checkpoint import local_region, place_of, save_archive, written_at
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup

T = TypeVar("T")
INDEX = ".metadata"
FILE_BYTES = 2**30


def fill(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Copy this rank's part of ``whole`` into ``target``, without a word to other ranks."""
    if local(target).numel():
        local(target).copy_(whole.detach()[local_region(target)])
    return target


def pack(sized: Iterable[tuple[T, int]], limit: int) -> Iterator[list[T]]:
    """The items in order, in runs whose sizes add up to ``limit`` at most. A larger item is a run of its own."""
    run: list[T] = []
    total = 0
    for item, size in sized:
        if run and total + size > limit:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def write_shards(folder: AnyPath, tensors: Mapping[str, torch.Tensor], hosts: HostGroup) -> dict[str, Fingerprint]:
    """Write each rank's shards, and rank 0's copy of what is not sharded. Returns this rank's files."""
    writer = _Writer(folder, hosts.rank)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer, planner=planner, process_group=hosts.group)
    except dcp.CheckpointException as failure:  # which every rank gets, with the traceback of every rank
        rank, (error, _) = min(failure.failures.items())
        raise (OSError if isinstance(error, OSError) else RuntimeError)(f"{error} (on rank {rank})") from None
    return writer.files


class _Writer(dcp.StorageWriter):
    """Writes what ``FileSystemWriter`` does, but to any place, with checksums, and without a rename.

    One tensor at a time is on the host. A new file starts every GiB, so that ranks can share the work of checking them.
    """

    def __init__(self, folder: AnyPath, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self.files: dict[str, Fingerprint] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        results = []
        for number, items in enumerate(pack(((item, _bytes(item)) for item in plan.items), FILE_BYTES)):
            name = f"__{self._rank}_{number}_0.distcp"
            with writing(self._folder / name) as output:
                for item in items:
                    start = output.size
                    _write_tensor(planner.resolve_data(item), output)
                    results.append(written_at(item.index, name, start, output.size - start))
            self.files[name] = output.fingerprint
        done: torch.futures.Future = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        self.files[INDEX] = write_file(self._folder / INDEX, pickle.dumps(metadata, protocol=4))

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        """It is ready."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """It is used once."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


def _write_tensor(tensor: Any, output: Output) -> None:
    tensor = tensor.detach().cpu()
    if tensor.untyped_storage().nbytes() != tensor.nbytes:  # a view, of which torch would save the whole storage
        tensor = tensor.clone()
    try:
        save_archive(tensor, output)
    except RuntimeError as error:  # torch buries a full disk under "unexpected pos"
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _bytes(item: Any) -> int:
    return math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize


class Shards:
    """The tensors in a folder, to be read into any layout. Each rank reads for itself."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder
        self.index = DataUnpickler(io.BytesIO((folder / INDEX).read_bytes())).load()

    def __contains__(self, key: str) -> bool:
        return key in self.index.state_dict_metadata

    def meta_tensor(self, key: str) -> torch.Tensor:
        """Of the stored shape and type."""
        stored = self.index.state_dict_metadata[key]
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")

    def read_into(self, tensors: Mapping[str, torch.Tensor]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(dict(tensors), self.index)
        # Each stored piece is read whole, then copied. So one at a time, the largest while memory is still free.
        for item in sorted(planner.create_local_plan().items, key=lambda item: -math.prod(item.lengths)):
            piece = torch.load(self.stored_bytes(item.storage_index), map_location="cpu", weights_only=True)
            region = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
            planner.resolve_tensor(item).detach().copy_(piece[region])
            del piece

    def stored_bytes(self, piece: MetadataIndex) -> io.BytesIO:
        """What ``torch.save`` wrote for one piece."""
        name, start, length = place_of(self.index, piece)
        return io.BytesIO(read_range(self._folder / name, start, length))

    def read(self, key: str) -> torch.Tensor:
        whole = torch.empty_like(self.meta_tensor(key), device="cpu")
        self.read_into({key: whole})
        return whole
