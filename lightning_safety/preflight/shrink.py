"""A config of the same architecture at toy size. Every layer stays, so every kind of layer is there, in its place.

Settings are recognised by their names. One that is not recognised keeps its value, which costs time at worst.
"""

import copy
import math
import re
from typing import Any

from lightning_safety.compat.transformers.config import is_config, layer_overrides

VOCABULARY, SPECIAL_TOKENS, HEAD, SPAN, POSITIONS = 128, 16, 16, 8, 512

_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KINDS = {
    "token": r"token_(id|index)$",
    "kept": r"layer|image|patch|crop|kernel|stride|bucket|expand|expansion|multipl|factor|axial|index_pool|^n_group$",
    "vocabulary": r"vocab(_size)?($|_per|_size_base)",
    "key heads": r"(key_value|kv|key)_heads|query_groups",
    "heads": r"heads$|n_head$",
    "both halves of a head": r"^qk_head_dim$",
    "head": r"head_?(dim|size)$|d_head$|dim_head$|d_kv$|kv_channels",
    "half a head": r"^rotary_dim$",
    "choices": r"per_tok|top_?k$|moe_k$|^n_groups$|^o_groups$|shared_experts$",
    "experts": r"experts$|expert_num$",
    "span": r"window|chunk|floor|local_attention|block_size$|budget|local_tokens",
    "positions": r"positions$|position_embeddings$|max_seq_len|n_ctx",
    "width": r"size|dim|rank|width|inner|d_?ff|channels|d_state|d_ssm|d_model|n_embd",
}


def shrink(config: Any, parts: int = 1, holders: int = 1) -> Any:
    """A small copy, whose heads and widths ``parts`` tensor-parallel ranks can divide, and its experts ``holders``."""
    small = copy.deepcopy(config)
    _shrink(small, max(parts, 2), holders)
    return small


def _shrink(config: Any, parts: int, holders: int) -> None:
    settings = vars(config)
    real = copy.copy(settings)
    for table in (settings, *layer_overrides(config)):
        for name, value in table.items():
            if is_config(value):
                _shrink(value, parts, holders)
            elif isinstance(value, dict) and "rope" in name:
                _shrink_rotary(value)
            elif isinstance(value, list | tuple):
                table[name] = type(value)(_small(name, item, real, parts, holders) for item in value)
            else:
                table[name] = _small(name, value, real, parts, holders)


def _small(name: str, value: Any, real: dict[str, Any], parts: int, holders: int) -> Any:
    if type(value) is not int or value <= 1:
        return value
    heads = 2 * parts
    if name == "mamba_d_ssm":
        return heads * HEAD
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, name.replace("per_layer", "per")))
    match next(kinds, None):
        case "token":
            return value if value < VOCABULARY else VOCABULARY - 1 - value % SPECIAL_TOKENS
        case "vocabulary":
            return min(value, VOCABULARY)
        case "key heads":
            return heads if value == _first(real, _HEAD_COUNTS) else parts
        case "heads":  # those of a state-space layer fill a multiple of the hidden size
            expands = ("mamba" in name and "mamba_d_ssm" not in real) or (name == "num_heads" and "expand" in real)
            return heads * (_first(real, ("mamba_expand", "expand")) or 1) if expands else heads
        case "both halves of a head":
            return 2 * HEAD
        case "head":
            return HEAD
        case "half a head":
            return HEAD // 2
        case "choices":
            return min(value, SPAN if name.startswith("index") else 2)
        case "experts":  # at least two in each group that the router ranks
            groups = _first(real, ("n_group", "num_expert_group")) or 1
            return min(value, math.lcm(4, parts, holders, 2 * groups))
        case "span":
            return min(value, SPAN)
        case "positions":
            return min(value, POSITIONS)
        case "width":
            return _width(value, _first(real, _HIDDEN), heads * HEAD, parts)
    return value


def _width(value: int, real_hidden: int | None, hidden: int, parts: int) -> int:
    """Layers tie widths to once or twice the hidden size. The others only need to differ from it."""
    if real_hidden and value in (real_hidden, 2 * real_hidden):
        return hidden * value // real_hidden
    return value if value <= HEAD else parts * HEAD * (3 if value > (real_hidden or value) else 1)


def _shrink_rotary(table: dict[str, Any]) -> None:
    """Fit what is listed per frequency to the small heads."""
    frequencies = int(HEAD * table.get("partial_rotary_factor", 1)) // 2
    for name, value in table.items():
        if isinstance(value, dict):
            _shrink_rotary(value)
        elif name.endswith("_section"):
            table[name] = [len(range(axis, frequencies, len(value))) for axis in range(len(value))]
        elif isinstance(value, list):
            table[name] = value[:frequencies]


def _first(settings: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((settings[name] for name in names if settings.get(name)), None)
