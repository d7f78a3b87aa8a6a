import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_safety.compat.torch.kernels import matmul
from lightning_safety.compat.torch.kernels.matmul import full_float32
from tests.support import ranks
from tests.support.ranks import DEVICE


def assert_adds(dtype):
    total, ones = torch.full((8, 8), 1e6, device=DEVICE), torch.ones(8, 16, device=DEVICE, dtype=dtype)
    matmul.add_product(total, ones, ones.T)
    assert (total == 1e6 + 16).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_small_product_is_not_lost_in_a_large_total(dtype):
    assert_adds(dtype)


def right(total, left, other):
    total += left.float() @ other.float()


def refusing(*_):
    raise RuntimeError("self and mat2 must have the same dtype")


def rounding(total, left, other):
    total.copy_(total.to(left.dtype).addmm(left, other))


@pytest.fixture
def install(monkeypatch):
    """Put a kernel in the place of this build's, and count its calls."""

    def install(kernel):
        calls = []
        monkeypatch.setattr(matmul, "_add_widened", lambda *operands: calls.append(1) or kernel(*operands))
        return calls

    matmul._widens.cache_clear()
    yield install
    matmul._widens.cache_clear()


@pytest.mark.parametrize(("kernel", "uses"), [(right, 2), (refusing, 0), (rounding, 0)])
def test_the_kernel_is_tried_once_and_used_only_if_it_is_right(install, kernel, uses):
    calls = install(kernel)
    for _ in range(2):
        assert_adds(torch.bfloat16)
    assert len(calls) == 1 + uses


def test_a_flop_counter_counts_the_product_and_never_meets_the_kernel(install):
    calls = install(right)
    with FlopCounterMode(display=False) as counter:
        assert_adds(torch.bfloat16)
    assert (counter.get_total_flops(), calls) == (2 * 8 * 16 * 8, [])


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
