"""A model without values, built from a config that a checkpoint holds, and without running code that it names."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_safety.checkpoint.hf.pretrained import parameters_on_meta
from lightning_safety.compat.transformers import weights as hf


def on_meta(config: Mapping[str, Any]) -> Any:
    """The model, which knows in what form its weights are published. None if it brings its own code."""
    import transformers

    kind = getattr(transformers, config["architectures"][0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    with parameters_on_meta(), torch.random.fork_rng(devices=[]):
        return hf.from_config(kind, transformers.AutoConfig.for_model(**without_code(config)), torch.float32, {})


def without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Less the fields by which a config has transformers or PEFT import code, such as a kernel from the Hub."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not re.search("_implementation|auto_map|remote_code|^megatron_co", key)
    }
