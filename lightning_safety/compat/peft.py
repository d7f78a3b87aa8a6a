"""How PEFT wraps a model's modules. As with transformers, a process that has not imported it has no such modules."""

import sys
from typing import Any

from torch import nn


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_peft_model(module: object) -> bool:
    return _is_a(module, "peft", "PeftModel")


def is_tuner(module: object) -> bool:
    """Whether it is the part of a ``PeftModel`` that has ``merge_and_unload`` and its kin."""
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTuner")


def is_adapted_layer(module: object) -> bool:
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_for_bitsandbytes(layer: object) -> bool:
    """Whether the adapted layer expects a ``Params4bit`` when it merges, and leaves a new one."""
    return any(kind.__module__.startswith("peft.") and kind.__module__.endswith(".bnb") for kind in type(layer).__mro__)


def is_wrapper(module: object) -> bool:
    """Whether unloading takes it out of the model: an adapted layer, or one of ``modules_to_save``."""
    return is_adapted_layer(module) or _is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def is_unloaded(model: Any) -> bool:
    """Whether no adapter is left in the model, though its ``peft_config`` may be. Prompt tuning never had a wrapper."""
    uses_wrappers = is_tuner(model.base_model) if is_peft_model(model) else True
    return uses_wrappers and not any(map(is_wrapper, model.modules()))


def merged(wrapper: Any) -> nn.Module:
    """What ``merge_and_unload`` puts in a wrapper's place."""
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    wrapper.merge(safe_merge=True)
    return wrapper.get_base_layer()


def hand_on_hooks(wrapper: nn.Module, successor: nn.Module, package: str) -> None:
    """Unloading drops the forward hooks on a wrapper. This keeps those whose code is in ``package``."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        for key, hook in getattr(wrapper, table).items():
            if getattr(getattr(hook, "func", hook), "__module__", "").startswith(f"{package}."):
                getattr(successor, table)[key] = hook
                if key in getattr(wrapper, f"{table}_with_kwargs"):
                    getattr(successor, f"{table}_with_kwargs")[key] = True
