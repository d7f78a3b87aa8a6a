import torch

from lightning_safety.compat.torch.autograd import edits, in_backward, scale_all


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
