import pytest
import torch
import torch.distributed as dist

from lightning_safety.compat.torch import memory
from lightning_safety.compat.torch.memory import pinned_bytes
from tests.support import ranks

aten = torch.ops.aten


def test_fake_ranks_take_fake_tensors_and_leave_nothing_behind():
    with memory.fake_ranks(64), memory.FakeTensorMode():
        assert (dist.get_backend(), dist.get_world_size()) == ("fake", 64)
        dist.all_gather_into_tensor(torch.empty(64), torch.empty(1))
    assert not dist.is_initialized()


def test_only_operators_that_change_no_shape_count_as_mere_writes():
    assert all(map(memory.only_writes, [aten.add_.Tensor, aten._foreach_copy_.default]))
    assert not any(map(memory.only_writes, [aten.add.Tensor, aten.squeeze_.dim, aten.resize_.default]))


def test_unfused_attention_is_attention():
    states = torch.randn(1, 2, 3, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(states, states, states, is_causal=True)
    torch.testing.assert_close(memory.unfused_attention(states, states, states, None, is_causal=True), expected)


def pin_and_free():
    torch.cuda.init()
    before = pinned_bytes()
    torch.empty(40 * 2**20, dtype=torch.uint8, pin_memory=True)
    return pinned_bytes() - (before or 0)


@pytest.mark.gpu
def test_pinned_memory_counts_while_the_allocator_keeps_it():
    [kept] = ranks.run(1, pin_and_free)
    assert 40 * 2**20 <= kept <= 64 * 2**20
