"""Taking over what bitsandbytes has quantized: each ``Linear4bit`` becomes a plain layer with a marked weight."""

from typing import Any

import torch
from torch import nn

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import Format
from lightning_safety.compat.transformers import quantization
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.parallel.four_bit.marks import Mark, quantize, set_mark


def adopt(module: nn.Module) -> None:
    """The codes and scales stay as they are, and so do the adapters around the layers."""
    for layer in list(filter(bitsandbytes.is_linear_4bit, module.modules())):
        _adopt(layer)
    for model in find_models(module):
        quantization.retire_quantizer(model)


def _adopt(layer: Any) -> None:
    weight = layer.weight
    if weight.is_meta:  # offloaded by a device_map, which is refused as any weight without values is
        return
    if weight.quant_state is not None:
        quantized, form, shape = bitsandbytes.take_apart(weight)
    else:  # built by hand, and never moved to a device
        form = Format(weight.quant_type, weight.compress_statistics, weight.dtype, None, weight.blocksize)
        quantized, shape = quantize(weight.data, form), weight.shape
    is_conv1d = not issubclass(getattr(layer, "source_cls", nn.Linear), nn.Linear)
    form = form._replace(compute_dtype=layer.compute_dtype, transposed=is_conv1d)
    if hasattr(layer, "_hf_hook"):  # accelerate's, which moves inputs to the device that the weight was loaded on
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(layer)
        vars(layer).pop("forward", None)
    layer.__class__, layer.quant_state = nn.Linear, None
    layer.weight = nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"), requires_grad=False)
    set_mark(layer.weight, Mark.of(quantized, form, shape))
