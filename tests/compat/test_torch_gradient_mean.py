import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lightning_safety.compat.torch_gradient_mean import ensure_mean
from tests.support import ranks


def gradient_of_rank_plus_one(shape):
    dist.init_process_group("nccl" if ranks.ON_GPU else "gloo")
    mesh = init_device_mesh("cuda" if ranks.ON_GPU else "cpu", shape, mesh_dim_names=("replicate", "shard"))
    ensure_mean(mesh)
    layer = torch.nn.Linear(1, 2, bias=False)
    fully_shard(layer, mesh=mesh)
    layer(torch.tensor([dist.get_rank() + 1.0])).sum().backward()
    return layer.weight.grad.to_local().unique().tolist()


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=["shards", "replicas"])
def test_gradients_are_averaged_over_the_ranks(shape):
    assert ranks.run(2, gradient_of_rank_plus_one, shape) == [[1.5], [1.5]]
