"""Telling what kind of part a module is, from its shape, its name and the words in its code. No family is named."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from lightning_safety.compat.transformers_attention import uses_attention_interface
from lightning_safety.compat.transformers_models import is_transposed_linear

_ATTENTION = re.compile(r"(Attention|Attn)\d*$")
_OTHER_MIXERS = re.compile(r"(Mixer|Indexer|Compressor)$")
_WORDS_OF_A_LINEAR = {"weight", "bias", "T", "F", "nn", "functional", "linear", "to", "dtype"}
# NeMo's LoRA does not wrap a linear layer, but gives it the adapter as children and a longer forward.
_WORDS_OF_INLINE_LORA = {"lora_a", "lora_b", "scale", "dropout", "dropout_position", "getattr", "forward"}


def mentions(module: nn.Module, words: str) -> bool:
    """Whether the module's forward, or a method that it calls, uses attributes whose names match, in a row."""
    return re.search(f" (?:{words}) ", _words(module)) is not None


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """The modules whose attention function can be reached, and so be split."""
    return list(filter(uses_attention_interface, module.modules()))


def is_attention(module: nn.Module) -> bool:
    return uses_attention_interface(module) or _ATTENTION.search(type(module).__name__) is not None


def needs_whole_sequence(branch: nn.Module) -> bool:
    """Whether anything in it relates tokens to each other or counts them, other than an attention function."""
    return any(map(_relates_tokens, branch.modules()))


def unadapted(projection: nn.Module) -> Any:
    """The layer under a PEFT adapter."""
    return getattr(projection, "base_layer", projection)


def features(projection: nn.Module) -> tuple[int, int] | None:
    """The output and the input width of a linear layer, with adapters or without. None for any other module."""
    base = unadapted(projection)
    if is_transposed_linear(base):
        return base.weight.shape[1], base.weight.shape[0]
    allowed = _WORDS_OF_A_LINEAR | (_WORDS_OF_INLINE_LORA if hasattr(base, "lora_a") else set())
    if isinstance(base, nn.Linear) and set(_words(base).split()) <= allowed:
        return base.weight.shape[0], base.weight.shape[1]
    return None


def is_experts(module: nn.Module) -> bool:
    """Whether it stacks the weights of experts, and is called with tokens, their experts and the weights of those."""
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    if not any(len(shape) == 3 for shape in shapes) or len(shapes) < len([*module.parameters(), *module.buffers()]):
        return False
    arguments = " ".join(inspect.signature(module.forward).parameters)
    stacked = all(shape[:1] == (getattr(module, "num_experts", None),) for shape in shapes)
    return stacked and re.fullmatch(r"\w+ \w*(index|indices|experts) \w*(weights|scores)", arguments) is not None


def _relates_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d | nn.RNNBase) or _OTHER_MIXERS.search(type(module).__name__):
        return True
    if uses_attention_interface(module):
        return mentions(module, "arange|cumsum|roll|topk|masked_fill")
    return is_attention(module) and not attention_modules(module)


def _words(module: nn.Module) -> str:
    kind: type = type(module)
    return _words_of_class(kind)


@cache
def _words_of_class(kind: type) -> str:
    return f" {' '.join(_names_in(kind, 'forward', set()))} "


def _names_in(kind: type, method: str, seen: set[str]) -> Iterator[str]:
    seen.add(method)
    function = inspect.unwrap(getattr(kind, method))
    for instruction in dis.get_instructions(function) if inspect.isfunction(function) else ():
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            yield (name := instruction.argval)
            if name not in seen and inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name):
                yield from _names_in(kind, name, seen)
