"""torch's functional collectives, which the compiler can trace. Only the operators keep their names."""

import torch
import torch.distributed._functional_collectives
from torch import Tensor

_ops = torch.ops._c10d_functional


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(tensor, "sum", group))


def all_gather(tensor: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.all_gather_into_tensor(tensor, size, group))


def reduce_scatter(tensor: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(tensor, "sum", size, group))


def all_to_all(tensor: Tensor, group: str, size: int) -> Tensor:
    shares = [tensor.shape[0] // size] * size
    return _ops.wait_tensor(_ops.all_to_all_single(tensor, shares, shares, group))
