import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightning_safety.compat import torch_fsdp
from tests.support import ranks


def drive_by_hand():
    dist.init_process_group("gloo")
    unit, used = nn.Linear(2, 2), []
    fully_shard(unit, mesh=init_device_mesh("cpu", (1,)))
    torch_fsdp.reduce_missing_gradients(unit, used.append)
    torch_fsdp.enter(unit)
    assert not isinstance(unit.weight, DTensor)
    torch_fsdp.leave(unit, unit.weight.sum()).backward()
    assert list(map(id, used)) == [id(unit.weight)]
    assert unit.weight.grad.full_tensor().equal(torch.ones(2, 2))
    assert unit.bias.grad.full_tensor().equal(torch.zeros(2))


def enter_as_on_a_gpu():
    dist.init_process_group("gloo")
    unit = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    unit._get_fsdp_state()._lazy_init()
    unit._get_fsdp_state()._device = torch.device("cuda")  # to which a root moves its arguments
    assert torch_fsdp.enter(unit) == ()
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
    assert torch_fsdp.trained_dtypes(unit) == set()
    unit.requires_grad_(True)
    torch_fsdp.expect_gradients(unit)
    unit(torch.ones(2)).sum().backward()
    assert torch_fsdp.trained_dtypes(unit) == {unit.weight.grad.dtype} == {torch.float32}


def test_a_unit_that_was_frozen_at_its_first_use_gets_gradients_of_its_own_dtype():
    ranks.run(1, thaw)
