import pytest
import torch
from torch import nn

from lightning_safety.compat.torch.parameters import NamedParameters


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].append(nn.Linear(1, 1)),
        lambda model: model[0].pop(0),
        lambda model: model[0].__setitem__(0, nn.Linear(1, 1)),
        lambda model: setattr(model[1], "scale", nn.Parameter(torch.ones(1))),
        lambda model: setattr(model[2], "bias", nn.Parameter(torch.ones(1))),
        lambda model: setattr(model[2], "weight", model[0][0].weight),
    ],
)
def test_the_parameters_follow_changes_to_the_module(change):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.ReLU(), nn.Linear(1, 1, bias=False))
    named = NamedParameters(model)
    assert named() is named()
    change(model)
    assert [(name, id(p)) for name, p in named().items()] == [(name, id(p)) for name, p in model.named_parameters()]
