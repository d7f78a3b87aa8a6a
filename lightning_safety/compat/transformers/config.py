"""A config's private parts, and its attention and experts under the names that families and versions give them."""

import sys
from typing import Any

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv")


def experts(config: Any) -> tuple[int | None, int | None]:
    """How many experts a layer has, and how many of them each token goes through."""
    return _first_integer(config, _EXPERTS), _first_integer(config, _ACTIVE_EXPERTS)


def attention_width(config: Any) -> int:
    """The size of a token's queries plus that of what it gathers, over all query heads."""
    heads = config.num_attention_heads
    if getattr(config, "qk_nope_head_dim", None):  # latent attention, whose values are narrower than its keys
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    return 2 * heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


def attention_windows(config: Any) -> list[int | None]:
    """For each layer, how far back a token sees: None for all the way, and 0 in a layer without attention."""
    layers = range(config.num_hidden_layers)
    if not getattr(config, "num_attention_heads", None):
        return [0 for _ in layers]
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    if kinds := getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None):
        known = {"full_attention": None, "attention": None, "sliding_attention": window}
        known |= dict.fromkeys(_WITHOUT_ATTENTION, 0)
        if unknown := set(kinds) - set(known):
            raise LookupError(f"the model has layers of type {', '.join(sorted(unknown))}")
        return [known[kind] for kind in kinds]
    # Before ``layer_types``, each family had its own way to say which layers slide.
    if period := getattr(config, "sliding_window_pattern", 2 if config.model_type == "gemma2" else None):
        return [window if (layer + 1) % period else None for layer in layers]
    return [window if layer >= getattr(config, "max_window_layers", 0) else None for layer in layers]


def _first_integer(config: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), None)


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
