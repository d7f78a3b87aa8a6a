import pytest
import torch

from lightning_safety.compat.torch_memory import pinned_bytes
from tests.support import ranks


def pin_and_free():
    torch.cuda.init()
    before = pinned_bytes()
    torch.empty(40 * 2**20, dtype=torch.uint8, pin_memory=True)
    return pinned_bytes() - (before or 0)


@pytest.mark.gpu
def test_pinned_memory_counts_while_the_allocator_keeps_it():
    [kept] = ranks.run(1, pin_and_free)
    assert 40 * 2**20 <= kept <= 64 * 2**20
