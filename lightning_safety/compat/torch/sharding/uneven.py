"""Having FSDP2 cut a weight along its second dimension although the ranks do not divide it, which it refuses to do.

The shard is a plain DTensor that is cut unevenly. The last ranks pad theirs only to send it, the gathered weight is a
view that leaves the padding out, and its gradient is padded again to be reduced.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from lightning_safety.compat.torch.sharding.dtensor import local, own_part
from lightning_safety.compat.torch.sharding.fsdp import records


@torch.no_grad()
def cut_unevenly(unit: Any, shard: nn.Parameter, before: Tensor) -> None:
    """Cut a parameter of a unit that has not run yet anew. ``before`` is that parameter as FSDP was given it."""
    (record,) = (each for each in records(unit) if each.sharded_param is shard)
    spec, whole, along = record._sharding_spec, local(before), record.mesh_info.shard_mesh_dim
    ranks, placements = spec.mesh.size(along), list(spec.placements)
    record.fsdp_placement = placements[along] = Shard(1)
    record._spmd_placements = tuple(placements)
    record._sharding_spec = spec = DTensorSpec(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)

    part = own_part(whole, spec, [along]).to(local(shard).device, copy=True, memory_format=torch.contiguous_format)
    padded = torch.empty(len(whole), -(-whole.shape[1] // ranks), *whole.shape[2:], device="meta")
    record.sharded_size, record.padded_sharded_param_size = part.shape, padded.shape
    record.contiguous_sharded_stride = padded.stride()  # of the reduced gradient
    record._contiguous_orig_stride = (padded.stride(0) * ranks, *padded.stride()[1:])  # of the gathered weight
    del record._sharded_param_data
    record.__class__ = _padding(record.__class__)
    record.sharded_param = nn.Parameter(record.to_sharded_dtensor(part), shard.requires_grad)
    record._setattr_on_modules(record.sharded_param)
    record.reset_sharded_param()  # which pins it under offload


@cache
def _padding(stock: Any) -> type:
    class PaddedParam(stock):
        padded_sharded_param_size: torch.Size

        @property
        def _sharded_param_data(self) -> Tensor:
            return _padded(self._sharded_local_tensor, self.padded_sharded_param_size[1]).view(-1)

        @_sharded_param_data.setter
        def _sharded_param_data(self, _: Tensor) -> None:
            """It is made from the shard whenever it is sent."""

        def _get_grad_inner_tensor(self, grad: Tensor) -> Tensor:
            length = self.padded_sharded_param_size[1] * self.mesh_info.shard_mesh_size
            return _padded(super()._get_grad_inner_tensor(grad), length)

        def to_sharded_dtensor(self, tensor: Tensor) -> DTensor:
            return super().to_sharded_dtensor(tensor.contiguous())

        def reset_sharded_param(self) -> None:
            padded, self.padded_sharded_param_size = self.padded_sharded_param_size, self.sharded_size
            super().reset_sharded_param()
            self.padded_sharded_param_size = padded

    return PaddedParam


def _padded(tensor: Tensor, length: int) -> Tensor:
    missing = length - tensor.shape[1]
    return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1) if missing else tensor
