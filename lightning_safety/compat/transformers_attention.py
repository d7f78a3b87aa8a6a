"""Getting between an attention module and its attention function."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and hasattr(module, "config")


def implementation(module: Any) -> str:
    return module.config._attn_implementation or "eager"


def redirect(module: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the module call ``function`` for attention, and return the function that it called until now.

    The module gets a config of its own, so that the model still builds the masks of the real implementation.
    """
    namespace = inspect.unwrap(type(module).forward).__globals__
    registry, real = namespace["ALL_ATTENTION_FUNCTIONS"], implementation(module)
    # Models look for "flash" in the name, so the real one stays part of it.
    name = f"lightning_safety_{real}"
    registry[name] = function
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = name
    return namespace["eager_attention_forward"] if real == "eager" else registry[real]
