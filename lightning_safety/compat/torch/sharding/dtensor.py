"""Making ``x.data`` work on DTensors as it does on plain tensors.

torch takes ``x.data = y`` without an error, but leaves the local part of ``x`` as it was. And an edit of ``x.data``
leaves no trace, so nobody could tell that a gathered copy of ``x`` has gone stale.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

_STOCK: Any = vars(torch._C.TensorBase)["data"]
_records: WeakValueDictionary[int, Any] = WeakValueDictionary()  # FSDP's, by the id of their shard


def own_part(whole: Tensor, like: DTensor | DTensorSpec, dims: Iterable[int] | None = None) -> Tensor:
    """This rank's part of a tensor, were it spread as ``like`` is along these dimensions of its mesh, or along all."""
    mesh = like.device_mesh
    for dim in sorted(range(mesh.ndim) if dims is None else dims, reverse=True):  # FSDP cuts what was split before
        if (axis := getattr(like.placements[dim], "dim", None)) is not None:
            width = -(-whole.shape[axis] // mesh.size(dim))
            start = min(width * mesh.get_local_rank(dim), whole.shape[axis])
            whole = whole.narrow(axis, start, min(width, whole.shape[axis] - start))
    return whole


def spread_like(whole: Tensor, like: DTensor, dtype: torch.dtype | None = None) -> DTensor:
    """A tensor that all ranks have, as a DTensor with the layout and the device of another. It sends nothing."""
    spread = torch.empty_like(like, dtype=dtype, requires_grad=False)
    spread._local_tensor.copy_(own_part(whole.detach(), like))  # type: ignore[attr-defined]
    return spread  # type: ignore[return-value]


def laid_out_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The same values, spread as another tensor is. A collective call, unless they are so already."""
    if not isinstance(like, DTensor):
        return full(tensor)
    is_alike = isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements) == (
        like.device_mesh,
        like.placements,
    )
    return tensor if is_alike else spread_like(full(tensor), like, tensor.dtype)


def as_gradient(whole: Tensor, of: DTensor) -> DTensor:
    """A tensor that all ranks have, as the gradient of a DTensor in any layout that an operator may have given it."""
    dims = [p.dim for p in of.placements if hasattr(p, "dim") and not hasattr(p, "split_factor")]
    is_as_fsdp_cuts = len(set(dims)) == len(dims) and not hasattr(of.placements[-1], "split_factor")
    if is_as_fsdp_cuts and not any(placement.is_partial() for placement in of.placements):
        return spread_like(whole, of)
    return DTensor.from_local(whole, of.device_mesh, [Replicate()] * of.device_mesh.ndim)


def with_local(like: DTensor, part: Tensor, shape: Sequence[int] | None = None) -> DTensor:
    """A DTensor that is spread as another is, around this rank's part. ``from_local`` would undo an offload."""
    stride = like.stride() if shape is None else torch.empty(shape, device="meta").stride()
    meta = TensorMeta(like.shape if shape is None else torch.Size(shape), stride, part.dtype)
    return DTensor(part, DTensorSpec(like.device_mesh, like.placements, tensor_meta=meta), requires_grad=False)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor. It shares its memory, and is outside autograd."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def full(tensor: Tensor) -> Tensor:
    """The whole of a tensor, on the device of its mesh even if it is offloaded. A collective call."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def quiet_gathers() -> None:
    """torch warns of "inconsistent results" when it gathers a weight that is cut twice, though that adds nothing."""
    logging.getLogger("torch.distributed.tensor._redistribute").addFilter(_is_not_about_gathers)


def _is_not_about_gathers(record: logging.LogRecord) -> bool:
    return "non-ascending order all_gather" not in record.getMessage()


def repair_data(records: Iterable[Any]) -> None:
    """From now on, in this process. ``records`` are FSDP's, which must follow when their shard gets new contents."""
    _records.update({id(record.sharded_param): record for record in records})
    DTensor.data = property(_get_data, _set_data)  # type: ignore[assignment]


def _record_of(tensor: DTensor) -> Any:
    record = _records.get(id(tensor))
    return record if record is not None and record.sharded_param is tensor else None


def _get_data(self: DTensor) -> Tensor:
    return _STOCK.__get__(self) if _record_of(self) is None else self.detach()


@torch.no_grad()
def _set_data(self: DTensor, new: Tensor) -> None:
    record = _record_of(self)
    if (new.shape, new.dtype) != (self.shape, self.dtype):
        if record is None:
            return _STOCK.__set__(self, new)
        raise ValueError(
            f"A sharded parameter of {tuple(self.shape)} in {self.dtype} cannot take .data of {tuple(new.shape)} in "
            f"{new.dtype}. Change shapes and dtypes before the module is sharded: in __init__ or configure_model."
        )
    # The old contents are let go of, not overwritten: the caller may keep them, to put them back later.
    part = local(laid_out_like(new, self)).to(self._local_tensor.device)
    self._local_tensor = part if record is None else _adopt(record, part)
    torch.autograd.graph.increment_version(self)
    return None


def _adopt(record: Any, part: Tensor) -> Tensor:
    """FSDP sends a flat buffer, padded to the size of the largest shard, of which the local part is a view."""
    size, dim = record.padded_sharded_param_size, record.fsdp_placement.dim
    fits = part.is_contiguous() and part.untyped_storage().nbytes() == size.numel() * part.itemsize
    if fits and not part.storage_offset() and (part.is_pinned() or not record.pin_memory):
        record._sharded_param_data = part.as_strided((size.numel(),), (1,))
        return part
    padded = torch.zeros(size, dtype=part.dtype, device=part.device, pin_memory=record.pin_memory)
    record._sharded_param_data = padded.view(-1)
    return padded.narrow(dim, 0, part.shape[dim]).copy_(part).contiguous() if part.numel() else part


class Watched(nn.Parameter):
    """A class to give a plain parameter for a while, so that writes through ``.data`` count as edits."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        self.detach().copy_(new)
