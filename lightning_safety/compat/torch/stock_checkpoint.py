"""The private parts of what ``torch.save`` and ``torch.distributed.checkpoint`` write with their defaults."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

# The attributes under which torch's wrappers keep a module, and which so get into the names of its weights.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# What the pickle of a tensor names if the tensor has attributes, as FSDP's do, or is of a subclass.
REBUILD_FROM_TYPE, rebuild_from_type = "torch._tensor._rebuild_from_type_v2", torch._tensor._rebuild_from_type_v2
TENSOR_PARTS = {
    "torch.Tensor": torch.Tensor,
    "torch._utils._rebuild_wrapper_subclass": torch._utils._rebuild_wrapper_subclass,
}


def is_tensor(index: Metadata, key: str) -> bool:
    """Any other value is stored as one piece, which ``torch.save`` wrote."""
    return isinstance(index.state_dict_metadata[key], TensorStorageMetadata)


def piece_of(key: str) -> MetadataIndex:
    return MetadataIndex(key)


def unflatten(values: Mapping[str, Any], index: Metadata) -> dict[str, Any]:
    return unflatten_state_dict(dict(values), index.planner_data)


def file_sizes(index: Metadata) -> dict[str, int]:
    """How long each file must at least be."""
    sizes: dict[str, int] = {}
    for place in index.storage_data.values():
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    return sizes
