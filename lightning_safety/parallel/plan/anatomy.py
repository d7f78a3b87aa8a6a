"""Telling what kind of part a module is, from its shape, its name and the names in its code."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from torch import nn

from lightning_safety.compat.transformers.attention import uses_attention_interface
from lightning_safety.parallel.plan import traits

_ACROSS_POSITIONS = (nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm)


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The attributes and globals that the module's forward uses, in order, with those of the methods that it calls."""
    kind: type = type(module)
    return _names_of_class(kind)


def mentions(module: nn.Module, words: str) -> bool:
    """Whether a run of those names matches."""
    return re.search(f" (?:{words}) ", f" {' '.join(names_in_forward(module))} ") is not None


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """The modules whose attention function can be reached, and so be split."""
    return list(filter(uses_attention_interface, module.modules()))


def is_attention(module: nn.Module) -> bool:
    return uses_attention_interface(module) or traits.ATTENTION.search(type(module).__name__) is not None


def needs_whole_sequence(branch: nn.Module) -> bool:
    """Whether anything in it relates tokens to each other or counts them, other than an attention function."""
    return any(map(_relates_tokens, branch.modules()))


def drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if traits.DROPOUT_RATE in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def is_experts(module: nn.Module) -> bool:
    """Whether it stacks the weights of experts, and is called with tokens, their experts and the weights of those."""
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    if not any(len(shape) == 3 for shape in shapes) or len(shapes) < len([*module.parameters(), *module.buffers()]):
        return False
    arguments = " ".join(inspect.signature(module.forward).parameters)
    stacked = all(shape[:1] == (getattr(module, "num_experts", None),) for shape in shapes)
    return stacked and traits.EXPERTS_ARGUMENTS.fullmatch(arguments) is not None


def has_stacked_weights(module: nn.Module) -> bool:
    """Whether it holds a stack of matrices, as experts do, however it is called."""
    is_convolution = isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
    return not is_convolution and any(weight.ndim == 3 for weight in module.parameters(recurse=False))


def is_dense_mlp(module: nn.Module) -> bool:
    """Whether it is a library's MLP that takes the hidden states alone, and treats each token by itself."""
    if not traits.MLP.search(type(module).__name__) or not type(module).__module__.startswith(traits.MODEL_LIBRARIES):
        return False
    parts = dict(module.named_modules())
    routes = any(traits.ROUTER.search(path) or traits.EXPERT_LIST in path for path in parts)
    may_mix = any(
        mentions(part, traits.COUNTS_TOKENS) or isinstance(part, _ACROSS_POSITIONS) or has_users_forward(part)
        for part in parts.values()
    )
    return len(inspect.signature(module.forward).parameters) == 1 and not (
        routes or may_mix or needs_whole_sequence(module)
    )


def has_users_forward(module: nn.Module) -> bool:
    """Whether its forward, or a wrapper around that, is not a library's. ``wraps`` copies a name, but no globals."""
    layer: Any = module.forward
    while layer is not None:
        function = layer.func if isinstance(layer, partial) else layer
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in traits.LAYER_LIBRARIES:
            return True
        layer = getattr(layer, "__wrapped__", None)
    return False


def has_activated_lora(module: nn.Module) -> bool:
    """Such an adapter counts tokens from the end of its input, which must therefore be the caller's whole rows."""
    variants = (variant for part in module.modules() for variant in vars(part).get("lora_variant", {}).values())
    return any(type(variant).__name__.startswith(traits.ACTIVATED_LORA) for variant in variants)


def _relates_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d | nn.RNNBase) or traits.TOKEN_MIXERS.search(type(module).__name__):
        return True
    if uses_attention_interface(module):
        return mentions(module, traits.COUNTS_TOKENS)
    return is_attention(module) and not attention_modules(module)


@cache
def _names_of_class(kind: type) -> tuple[str, ...]:
    return tuple(_names_in(kind, "forward", set()))


def _names_in(kind: type, method: str, seen: set[str]) -> Iterator[str]:
    seen.add(method)
    function = inspect.unwrap(getattr(kind, method))
    for instruction in dis.get_instructions(function) if inspect.isfunction(function) else ():
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            yield (name := instruction.argval)
            if name not in seen and inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name):
                yield from _names_in(kind, name, seen)
