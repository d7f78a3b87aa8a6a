"""The chunked cross-entropy against torch's own on whole logits, in double precision."""

import pytest
import torch
import torch.nn.functional as F

from lightning_safety.parallel.loss.chunks import Curve, summed_cross_entropy
from tests.support.ranks import DEVICE


def operands(tokens, dtype, size=1.0):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in [(tokens, 16), (56, 16), (56,)])
    leaves = [tensor.to(DEVICE, dtype).requires_grad_() for tensor in (hidden * size, weight / size / 4, bias)]
    return leaves, torch.randint(56, (tokens,), generator=generator).to(DEVICE)


def errors(leaves, targets, curve, factor=0.3):
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    logits = F.linear(*exact) * curve.scale
    expected = F.cross_entropy(logits if curve.cap is None else logits.tanh() * curve.cap, targets, reduction="sum")
    got = summed_cross_entropy(*leaves, targets, curve)
    pairs = zip(
        (got, *torch.autograd.grad(got * factor, leaves)),
        (expected, *torch.autograd.grad(expected * factor, exact)),
        strict=True,
    )
    return [float((a.detach() - b.detach()).norm() / b.detach().norm()) for a, b in pairs]


@pytest.mark.parametrize("curve", [Curve(), Curve(0.25), Curve(0.5, 2.0)], ids=["plain", "scaled", "capped"])
@pytest.mark.parametrize("tokens", [1, 8, 61])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)],
)
def test_loss_and_gradients_are_torchs(curve, tokens, dtype, tolerance):
    assert all(error < tolerance for error in errors(*operands(tokens, dtype), curve))


def test_sums_that_fp16_cannot_hold_do_not_overflow():
    leaves, targets = operands(4000, torch.float16, size=200)
    leaves[0].data.abs_()
    assert all(error < 5e-3 for error in errors(leaves, targets * 0, Curve(), factor=0.05))


def test_a_nearly_right_model_keeps_its_small_gradient_in_bf16():
    (hidden, weight, bias), targets = operands(32, torch.bfloat16)
    bias.data.zero_()[0] = 12
    assert all(error < 5e-2 for error in errors([hidden, weight, bias], targets * 0, Curve()))


def test_no_tokens_give_zero_gradients():
    leaves, targets = operands(0, torch.float32)
    loss = summed_cross_entropy(*leaves, targets, Curve())
    loss.backward()
    assert loss == 0
    assert not any(leaf.grad.any() for leaf in leaves)


def test_a_second_backward_gives_the_same_gradients():
    leaves, targets = operands(20, torch.float32)
    loss = summed_cross_entropy(*leaves, targets, Curve()) * 3
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)
