import torch
from torch import nn

from lightning_safety.compat.torch.hooks import after_forward, before_forward


def test_the_hooks_get_keywords_and_run_after_earlier_ones():
    module = nn.Identity()
    module.register_forward_hook(lambda _, __, output: output + 1)
    before_forward(module, lambda _, args, kwargs: (args, {"input": kwargs["input"] * 2}))
    after_forward(module, lambda _, __, kwargs, output: output * kwargs["input"])
    assert module(input=torch.tensor(3)) == (3 * 2 + 1) * 6
