"""The parts of a transformers config that have no public name."""

import sys
from typing import Any


def is_config(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.configuration_utils"), "PretrainedConfig", ()))


def layer_overrides(config: Any) -> list[dict[str, Any]]:
    """The settings in which single layers differ from the config, to be edited in place."""
    spec = vars(config).get("_heterogeneity_spec")
    return [] if spec is None else list(spec.per_layer_overrides.values())


def attention_of(config: Any) -> str:
    return config._attn_implementation or "eager"


def use_eager_attention(config: Any) -> None:
    config._attn_implementation_internal = "eager"
