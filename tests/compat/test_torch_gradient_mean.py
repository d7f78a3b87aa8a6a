import runpy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.torch_version import TorchVersion

from lightning_safety.compat import torch_gradient_mean
from tests.support import ranks


def gradient_of_rank_plus_one(shape):
    dist.init_process_group("nccl" if ranks.ON_GPU else "gloo")
    mesh = init_device_mesh("cuda" if ranks.ON_GPU else "cpu", shape, mesh_dim_names=("replicate", "shard"))
    torch_gradient_mean.ensure_mean(mesh)
    layer = torch.nn.Linear(1, 2, bias=False)
    fully_shard(layer, mesh=mesh)
    layer(torch.tensor([dist.get_rank() + 1.0])).sum().backward()
    return layer.weight.grad.to_local().unique().tolist()


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=["shards", "replicas"])
def test_gradients_are_averaged_over_the_ranks(shape):
    assert ranks.run(2, gradient_of_rank_plus_one, shape) == [[1.5], [1.5]]


def test_a_later_torch_needs_none_of_the_names_that_are_patched(monkeypatch):
    monkeypatch.delattr(_fsdp_collectives, "_get_gradient_divide_factors", raising=False)
    monkeypatch.setattr(torch, "__version__", TorchVersion("3.0"))
    runpy.run_path(torch_gradient_mean.__file__)["ensure_mean"](None)
    assert not hasattr(_fsdp_collectives, "_get_gradient_divide_factors")
