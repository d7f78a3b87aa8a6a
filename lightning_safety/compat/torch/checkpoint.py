"""The private parts of ``torch.distributed.checkpoint`` and of torch's pickles and tensor subclasses."""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.tensor import DTensor

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
SHALLOW_COPY_TEST = "_has_compatible_shallow_copy_type"  # what Module.to() asks of a parameter

# What the pickle of a tensor names, and that of a distributed checkpoint's index. An older SWALR saves a formula.
PICKLED_NAMES = {
    "torch.Size",
    "torch.device",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
    "torch.optim.swa_utils.SWALR._cosine_anneal",
    "torch.optim.swa_utils.SWALR._linear_anneal",
    "torch.serialization._get_layout",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.StorageMeta",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
}


def load_archive(source: Path | BinaryIO, unpickler: type[pickle.Unpickler]) -> Any:
    """What ``torch.save`` wrote, on the CPU. A file is mapped, not read.

    ``torch.load`` would first look at the kind of file, and hand a TorchScript archive to an interpreter.
    """
    mapped = (
        torch.UntypedStorage.from_file(str(source), False, source.stat().st_size) if isinstance(source, Path) else None
    )
    with torch.serialization._open_zipfile_reader(str(source) if isinstance(source, Path) else source) as archive:
        return torch.serialization._load(archive, "cpu", SimpleNamespace(Unpickler=unpickler), overall_storage=mapped)


def save_archive(tensor: torch.Tensor, stream: Any) -> None:
    """``torch.save`` without the zip format's checksums, which take most of its time and which no load looks at.

    ``torch.serialization.set_crc32_options`` would also take them from what the program saves in another thread.
    """
    archive = torch._C.PyTorchFileWriter(stream, False)
    try:
        torch.serialization._save(tensor, archive, pickle, torch.serialization.DEFAULT_PROTOCOL, False)
    finally:
        archive.write_end_of_file()


def written_at(file: str, offset: int, length: int) -> Any:
    """The entry for the index by which ``FileSystemReader`` finds a piece."""
    return _StorageInfo(file, offset, length)


def place_of(index: Metadata, piece: MetadataIndex) -> tuple[str, int, int]:
    """The name of the file that holds a piece, and its offset and length there."""
    place = index.storage_data[piece]
    return place.relative_path, place.offset, place.length


def local_region(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Which part of the whole tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return (slice(None),) * tensor.ndim
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
