"""LoRA as NeMo builds it, inside the linear layer. NeMo's own is tested on its stack; this one runs on every stack."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import models, parity, ranks
from tests.support.layouts import TP


class AdaptedLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + self.lora_b(self.lora_a(x)) * self.scale


def adapted_model():
    model = models.model().requires_grad_(False)
    torch.manual_seed(0)
    for layer in [module for module in model.model.layers.modules() if isinstance(module, nn.Linear)]:
        layer.__class__, layer.scale = AdaptedLinear, 2.0
        layer.lora_a = nn.Linear(layer.in_features, 4, bias=False)
        layer.lora_b = nn.Linear(4, layer.out_features, bias=False)
    return model


def check():
    parity.assert_parity(TP, build=adapted_model)


def test_tensor_parallelism_splits_an_adapter_with_its_layer():
    ranks.run(2, check)
