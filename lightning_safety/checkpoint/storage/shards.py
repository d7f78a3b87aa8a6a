"""Sharded tensors to files and back, through ``torch.distributed.checkpoint``."""

import io
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor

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
    """Write each rank's shards, and the first rank's copy of what is replicated. Returns this rank's files.

    The files are those of ``dcp.save``, which would send the index of all ranks' pieces back to every rank.
    """
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    with hosts.fail_together():
        own = {key: tensor for key, tensor in tensors.items() if _is_written_by(hosts.rank, key, tensor)}
        planner.set_up_planner(own, is_coordinator=hosts.rank == 0)
        plan = planner.create_local_plan()
        files, places = _write_pieces(folder, hosts.rank, plan, planner)
    written = hosts.gather_to_first((plan, places))
    with hosts.fail_together():
        if hosts.rank == 0:
            _, index = planner.create_global_plan([plan for plan, _ in written])
            index.storage_data = {piece: place for _, places in reversed(written) for piece, place in places.items()}
            files[INDEX] = write_file(folder / INDEX, pickle.dumps(index, protocol=4))
    return files


def own_prefix(rank: int) -> str:
    """How the key of a whole tensor begins if that rank's is not as rank 0's."""
    return f"rank-{rank}/"


def _is_written_by(rank: int, key: str, tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return rank == 0 or key.startswith(own_prefix(rank))
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return not any(placement.is_replicate() and at for placement, at in places)


def _write_pieces(
    folder: AnyPath, rank: int, plan: dcp.SavePlan, planner: dcp.SavePlanner
) -> tuple[dict[str, Fingerprint], dict[MetadataIndex, Any]]:
    """One tensor at a time is on the host. A new file starts every GiB, so that ranks can share the checking."""
    files, places = {}, {}
    for number, items in enumerate(pack(((item, _bytes(item)) for item in plan.items), FILE_BYTES)):
        name = f"__{rank}_{number}_0.distcp"
        with writing(folder / name) as output:
            for item in items:
                start = output.size
                _write_tensor(planner.resolve_data(item), output)
                places[item.index] = written_at(name, start, output.size - start)
        files[name] = output.fingerprint
    return files, places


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
