import math

import torch
import torch.nn.functional as F
from torch.autograd import grad

from lightning_safety.compat.torch.graph import (
    cross_entropy_count,
    cross_entropy_labels,
    engine_intercepted,
    leaves,
    note_count,
    terms,
)


def test_the_count_is_read_from_behind_a_cast_and_an_auxiliary_loss():
    logits = torch.randn(4, 3, requires_grad=True)
    loss = F.cross_entropy(logits, torch.tensor([0, -100, 2, 1])).double() + 0.1 * logits.square().mean()
    assert cross_entropy_count(loss) == 3
    assert cross_entropy_count(logits.mean()) is None


def test_a_noted_count_is_found_like_torchs_own():
    mean = note_count(torch.ones((), requires_grad=True) / 3, torch.tensor(3.0))
    assert cross_entropy_count(mean.double() + 1) == 3


def test_the_terms_of_a_loss_give_the_gradient_that_autograd_does():
    first, second = torch.randn(3, requires_grad=True), torch.randn(2, 2, requires_grad=True)
    loss = (1 - torch.tensor(3.0) * first.mean()).double().view(1).squeeze().mean() / 4 - (
        -second.sum() / torch.tensor(5)
    ) * 2
    slopes = [float(math.prod(term.factors) / math.prod(term.divisors)) for term in terms(loss)]
    expected = [float(gradient.flatten()[0]) for gradient in grad(loss, (first, second))]
    assert torch.allclose(torch.tensor(sorted(slopes)), torch.tensor(sorted(expected)))
    assert terms(first.mean() * second.sum()) is terms(first.mean().exp()) is None


def test_the_labels_behind_a_summed_cross_entropy_are_found():
    losses = F.cross_entropy(torch.randn(3, 2, requires_grad=True), torch.tensor([0, -100, 1]), reduction="none")
    assert cross_entropy_labels(*terms(losses.sum())).tolist() == [True, False, True]


def test_every_way_into_the_engine_is_intercepted():
    tensor, seen = torch.ones((), requires_grad=True), []
    with engine_intercepted(lambda run, given: seen.append(given) or run(given)):
        assert grad(tensor * 2, tensor) == (2,)
        (tensor * 3).backward()
    (tensor * 4).backward()
    assert ([given.accumulate_grad for given in seen], tensor.grad) == ([False, True], 7)
    assert list(map(id, leaves(seen[1].outputs))) == [id(tensor)]
