import torch
import torch.nn.functional as F

from lightning_safety.compat.torch_autograd import cross_entropy_count, edits, in_backward, note_count, scale_all


def test_the_count_is_read_from_behind_a_cast_and_an_auxiliary_loss():
    logits = torch.randn(4, 3, requires_grad=True)
    loss = F.cross_entropy(logits, torch.tensor([0, -100, 2, 1])).double() + 0.1 * logits.square().mean()
    assert cross_entropy_count(loss) == 3
    assert cross_entropy_count(logits.mean()) is None


def test_a_noted_count_is_found_like_torchs_own():
    mean = note_count(torch.ones((), requires_grad=True) / 3, torch.tensor(3.0))
    assert cross_entropy_count(mean.double() + 1) == 3


def test_backward_is_told_from_forward():
    tensor, seen = torch.ones((), requires_grad=True), [in_backward()]
    tensor.register_hook(lambda _: seen.append(in_backward()))
    tensor.backward()
    assert seen == [False, True]


def test_scaling_in_place_counts_as_an_edit():
    tensor = torch.ones(2)
    before = edits(tensor)
    scale_all([tensor], torch.tensor(3.0))
    assert (tensor.tolist(), edits(tensor) > before) == ([3, 3], True)
