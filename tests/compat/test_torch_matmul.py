import pytest
import torch

from lightning_safety.compat.torch_matmul import add_product
from tests.support.ranks import ON_GPU


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_small_product_is_not_lost_in_a_large_total(dtype):
    device = "cuda" if ON_GPU else "cpu"
    total, ones = torch.full((8, 8), 1e6, device=device), torch.ones(8, 16, device=device, dtype=dtype)
    add_product(total, ones, ones.T)
    assert (total == 1e6 + 16).all()
