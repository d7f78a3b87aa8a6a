"""How transformers describes its models. The library is never imported here: without it, there is no such model."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

IGNORE_INDEX = -100  # the label of a token that no loss counts


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model(module: object) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def find_models(module: nn.Module) -> list[Any]:
    """The outermost Hugging Face models, each once."""
    return list(dict.fromkeys(model for _, model in named_models(module)))


def named_models(module: nn.Module, name: str = "", with_peft: bool = False) -> Iterator[tuple[str, Any]]:
    """The outermost Hugging Face models under each of their names. ``with_peft`` counts PEFT's wrapper as one."""
    if is_model(module) or (with_peft and _is_a(module, "peft", "PeftModel")):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from named_models(child, f"{name}.{child_name}".lstrip("."), with_peft)


def is_cache(value: object) -> bool:
    return _is_a(value, "transformers.cache_utils", "Cache")


def caches_in(arguments: Mapping[str, Any]) -> list[Any]:
    """Among a model's arguments. transformers 4 also takes a past as a tuple, with each layer's keys and values."""
    caches, past = list(filter(is_cache, arguments.values())), arguments.get("past_key_values")
    is_legacy = isinstance(past, tuple | list) and any(layer is not None for layer in past)
    return [*caches, past] if is_legacy else caches


def has_past(cache: Any) -> bool:
    return not is_cache(cache) or cache.get_seq_length() > 0


def converts_cache(model: nn.Module) -> bool:
    """Whether it makes a tuple of the cache that its blocks return, as some models of transformers 4 do."""
    forward = inspect.unwrap(type(model).forward)
    return inspect.isfunction(forward) and "to_legacy_cache" in forward.__code__.co_names


def keep_from_converting(cache: Any) -> None:
    """Have the model return the cache itself, where transformers 4 would make a tuple of it."""
    if hasattr(cache, "to_legacy_cache"):
        cache.to_legacy_cache = lambda: cache


def hollowed(cache: Any) -> Any:
    """The cache, which now keeps nothing. None unless it is empty, and of a kind that blocks only update."""
    if not _is_a(cache, "transformers.cache_utils", "DynamicCache") or has_past(cache):
        return None
    cache.update = _hand_back
    return cache


def _hand_back(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return keys, values


def setting(config: Any, name: str) -> Any:
    """A config's value, or None. Where layers differ in it, transformers would raise instead of giving the default."""
    try:
        return getattr(config, name, None)
    except RuntimeError:
        return vars(config).get(name)


def is_block(module: nn.Module, model: Any) -> bool:
    """Whether ``model`` regards the module as one of its layers."""
    listed = type(module).__name__ in (model._no_split_modules or ())
    return listed or _is_a(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


def mask_inputs(block: nn.Module) -> set[str]:
    """Inputs that look like positions, but by which the block trims its mask, as Gemma's do before 4.53."""
    return {"cache_position"} if getattr(block, "is_sliding", False) else set()


def tensor_parallel_plan(model: Any) -> dict[str, str]:
    """The model's own plan, with patterns that match the ends of module names."""
    plan: dict[str, str] = {}
    for part in filter(is_model, model.modules()):
        plan |= getattr(part.config, "base_model_tp_plan", None) or {}
    return plan


def take_over_checkpointing(module: Any) -> None:
    """Have a module that would checkpoint its layers just call them, but otherwise act as if it did."""
    if getattr(module, "gradient_checkpointing", False):
        module._gradient_checkpointing_func = _call


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
