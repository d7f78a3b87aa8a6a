"""Getting between an attention module and its attention function."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_safety.compat.transformers.config import attention_of

_PREFIX = "lightning_safety_"


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and hasattr(module, "config")


class _Alias(str):
    """The name of a redirected implementation, which passes for the real one's where a model asks for that.

    Only ``==`` is changed, which is how a model that builds its own masks asks. The test by which it chooses its
    attention function, ``!= "eager"``, must stay true, or it would go around ours.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.removeprefix(_PREFIX))


def redirect(module: Any, function: Callable[..., Any], builds_masks: bool = False) -> Callable[..., Any]:
    """Make the module call ``function`` for attention, and return the function that it called until now.

    The module gets a config of its own, so that the model still builds the masks of the real implementation. One
    that ``builds_masks`` itself must be told that implementation too. So must one on flash attention, for which latent
    attention pads its values, in transformers 4 only if the name is equal.
    """
    namespace = inspect.unwrap(type(module).forward).__globals__
    registry, real = namespace["ALL_ATTENTION_FUNCTIONS"], attention_of(module.config)
    # Models look for "flash" in the name, so the real one stays part of it.
    name = _PREFIX + real
    registry[name] = function
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = _Alias(name) if builds_masks or "flash" in real else name
    return namespace["eager_attention_forward"] if real == "eager" else registry[real]
