import pytest
import torch

from lightning_safety.compat.torch_precision import full_float32
from tests.support import ranks


def older_switch():
    torch.set_float32_matmul_precision("medium")
    with full_float32():
        inside = torch.get_float32_matmul_precision()
    return inside, torch.get_float32_matmul_precision()


def newer_switch():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with full_float32():
        inside = torch.backends.cuda.matmul.fp32_precision
    return inside, torch.backends.cuda.matmul.fp32_precision


def test_the_older_switch_is_overridden_and_restored():
    assert ranks.run(1, older_switch) == [("highest", "medium")]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older switch")
def test_the_newer_switch_is_overridden_and_restored():
    assert ranks.run(1, newer_switch) == [("ieee", "tf32")]
