import runpy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from lightning_safety.compat.torch.sharding import fsdp
from tests.support import ranks


def drive_by_hand():
    dist.init_process_group("gloo")
    unit, used = nn.Linear(2, 2), []
    fully_shard(unit, mesh=init_device_mesh("cpu", (1,)))
    fsdp.reduce_missing_gradients(unit, used.append)
    fsdp.enter(unit)
    assert not isinstance(unit.weight, DTensor)
    fsdp.leave(unit, unit.weight.sum()).backward()
    assert list(map(id, used)) == [id(unit.weight)]
    assert unit.weight.grad.full_tensor().equal(torch.ones(2, 2))
    assert unit.bias.grad.full_tensor().equal(torch.zeros(2))


def enter_as_on_a_gpu():
    dist.init_process_group("gloo")
    unit = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    unit._get_fsdp_state()._lazy_init()
    unit._get_fsdp_state()._device = torch.device("cuda")  # to which a root moves its arguments
    assert fsdp.enter(unit) == ()
    assert not isinstance(unit.weight, DTensor)


def test_a_root_on_a_gpu_can_be_entered_without_inputs():
    ranks.run(1, enter_as_on_a_gpu)


def test_a_unit_runs_without_its_forward_and_reduces_zeros_for_what_it_did_not_use():
    ranks.run(1, drive_by_hand)


def thaw():
    dist.init_process_group("gloo")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    unit = fully_shard(nn.Linear(2, 2).requires_grad_(False), mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    unit(torch.ones(2))
    unit.reshard()
    assert fsdp.trained_dtypes(unit) == set()
    unit.requires_grad_(True)
    fsdp.expect_gradients(unit)
    unit(torch.ones(2)).sum().backward()
    assert fsdp.trained_dtypes(unit) == {unit.weight.grad.dtype} == {torch.float32}


def test_a_unit_that_was_frozen_at_its_first_use_gets_gradients_of_its_own_dtype():
    ranks.run(1, thaw)


def gradient_of_rank_plus_one(shape):
    dist.init_process_group("nccl" if ranks.ON_GPU else "gloo")
    mesh = init_device_mesh("cuda" if ranks.ON_GPU else "cpu", shape, mesh_dim_names=("replicate", "shard"))
    fsdp.ensure_mean(mesh)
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
    runpy.run_path(fsdp.__file__)["ensure_mean"](None)
    assert not hasattr(_fsdp_collectives, "_get_gradient_divide_factors")
