"""What a ``quantization_config`` means to transformers, and what it leaves on a model."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.transformers.models import is_model

FOUR_BITS = "bitsandbytes in 4 bits"


def stored_settings(config: Any) -> Any:
    """The ``quantization_config`` with which a model was saved, as an object or a dictionary, if any."""
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def method(settings: Any) -> str:
    """The name of the quantizer."""
    values = settings if isinstance(settings, dict) else settings.to_dict()
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        return FOUR_BITS if values.get("load_in_4bit") else "bitsandbytes in 8 bits"
    name = values.get("quant_method", "an unknown method")
    return str(getattr(name, "value", name))


def method_of(model: Any) -> str | None:
    """The name of the quantizer that a model was loaded with, if any."""
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        return method(quantizer.quantization_config)
    return method(stored_settings(model.config) or {}) if getattr(model, "is_quantized", False) else None


def stays(settings: Any, given: Any) -> bool:
    """Whether a model is sure to be quantized once it is loaded. ``given`` are the caller's own settings."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    name = method(settings)
    may_be_undone = name in ("fp8", "mxfp4", "compressed-tensors") or getattr(given, "dequantize", False)
    return not may_be_undone and (name in AUTO_QUANTIZER_MAPPING or name.startswith("bitsandbytes"))


def as_object(settings: Any) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig.from_dict(settings) if isinstance(settings, dict) else settings


def quantized_names(model: Any, settings: Any, stacked: Collection[str]) -> list[str]:
    """The weights that transformers would quantize, and those of ``stacked`` that it would if they were linear layers.

    Its rules differ between releases, so it is asked to convert a copy that has no values.
    """
    from transformers.quantizers import AutoHfQuantizer

    bitsandbytes.functional()
    memo: dict[int, Any] = {id(tensor): torch.empty(tensor.shape, device="meta") for tensor in model.buffers()}
    memo |= {id(weight): nn.Parameter(torch.empty(weight.shape, device="meta")) for weight in model.parameters()}
    memo |= {id(layer): nn.Identity() for layer in model.modules() if bitsandbytes.is_linear_4bit(layer)}
    skeleton = copy.deepcopy(model, memo)
    for name in stacked:
        path, _, attribute = name.rpartition(".")
        delattr(owner := skeleton.get_submodule(path), attribute)
        setattr(owner, attribute, nn.Linear(1, 1, bias=False, device="meta"))
    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=False)
    kept = list(model._keep_in_fp32_modules or ())
    quantizer._process_model_before_weight_loading(skeleton, device_map=None, keep_in_fp32_modules=kept)
    found = (path for path, layer in skeleton.named_modules() if bitsandbytes.is_linear_4bit(layer))
    return [path if path in stacked else f"{path}.weight" for path in found]


def announce(model: Any, settings: Any) -> None:
    """Leave the signs by which PEFT, TRL and a model's own code know that it is in 4 bits."""
    model.is_loaded_in_4bit = model.is_quantized = True
    model.quantization_method, model.config.quantization_config = settings.quant_method, settings
    for part in filter(is_model, model.modules()):
        part.config._is_quantized = True


def retire_quantizer(model: Any) -> None:
    """Once a model has no ``Linear4bit`` left, transformers must not save it as if it had."""
    if getattr(model, "hf_quantizer", None) is not None and method_of(model) == FOUR_BITS:
        del model.hf_quantizer
        vars(model).pop("_weight_conversions", None)  # with those that read a folder in 4 bits


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json for the same model, dequantized."""
    dropped = ("quantization_config", "_is_quantized", "_pre_quantization_dtype")
    return {k: without_settings(v) if isinstance(v, dict) else v for k, v in config.items() if k not in dropped}
