"""Rewriting a recipe: a tree of ``nemo_run.Config`` objects, none of which is built yet."""

import importlib.metadata
import inspect
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy

from lightning_safety.callbacks import safety_callbacks
from lightning_safety.compat.nemo import given_arguments
from lightning_safety.integrations.nemo.strategy import AutomodelStrategy
from lightning_safety.strategies import FSDP2SafeStrategy

SUPPORTED = (
    "apply() supports the recipes of nemo-toolkit 2.3 to 2.5 whose model is HFAutoModelForCausalLM, such as "
    "llm.recipes.hf_auto_model_for_causal_lm.finetune_recipe()."
)
CALLBACKS_ONLY = "Any other NeMo job gets the callbacks with LIGHTNING_SAFETY=1."


def apply(recipe: Any, **strategy_options: Any) -> Any:
    """Give a NeMo 2 automodel recipe our strategy and callbacks, in place, and return it.

    ``strategy_options`` are the arguments of ``FSDP2SafeStrategy``. They win over the recipe's own parallel sizes,
    offload and activation checkpointing, which are otherwise carried over. A recipe that is refused stays as it was.
    """
    _require_automodel(recipe)
    trainer, model = recipe.trainer, recipe.model
    trainer.strategy = strategy_config(**_merged_options(recipe, strategy_options))
    if strategy_options.get("activation_checkpointing") is False:
        model.enable_grad_ckpt = False

    given = getattr(trainer, "callbacks", None) or []
    given = list(given) if isinstance(given, list | tuple) else [given]
    missing = [ours for ours in callback_configs() if not any(_is_a(theirs, _built_by(ours)) for theirs in given)]
    trainer.callbacks = given + missing
    return recipe


def strategy_config(**options: Any) -> Any:
    """The config of our strategy. Bad options fail here, and not once the job has left the cluster's queue."""
    import fiddle
    import nemo_run

    if unknown := sorted(options.keys() - _option_names()):
        raise ValueError(f"fsdp2_safe has no option {', '.join(unknown)}. It takes {', '.join(_option_names())}.")
    config = nemo_run.Config(AutomodelStrategy, **options)
    fiddle.build(config)
    return config


def callback_configs() -> list[Any]:
    import nemo_run

    return [nemo_run.Config(type(callback)) for callback in safety_callbacks()]


def _require_automodel(recipe: Any) -> None:
    try:
        version = importlib.metadata.version("nemo-toolkit")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"NeMo is not installed. {SUPPORTED} Install this package's `nemo` extra.") from None
    try:
        from nemo.collections.llm import HFAutoModelForCausalLM
    except ImportError as error:
        raise ImportError(
            f"nemo-toolkit {version} gives no automodel ({error}). {SUPPORTED} {CALLBACKS_ONLY}"
        ) from error
    from nemo.lightning import MegatronStrategy

    if not (hasattr(recipe, "model") and hasattr(getattr(recipe, "trainer", None), "__fn_or_cls__")):
        raise ValueError(f"{_name(recipe)} is not a recipe with a model and the config of a trainer. {SUPPORTED}")
    if _is_a(recipe.trainer.strategy, MegatronStrategy):
        raise ValueError(
            f"This is a Megatron recipe, whose {_name(recipe.model)} only MegatronStrategy can train. {SUPPORTED}"
        )
    if not _is_a(recipe.model, HFAutoModelForCausalLM):
        raise ValueError(f"This recipe's model is {_name(recipe.model)}. {SUPPORTED} {CALLBACKS_ONLY}")


def _merged_options(recipe: Any, chosen: dict[str, Any]) -> dict[str, Any]:
    """The chosen options over the recipe's own layout. NeMo's strategy and ours spell most of it alike."""
    own = given_arguments(recipe.trainer.strategy)
    options = {name: value for name, value in own.items() if name in _option_names() and value not in (None, "auto")}
    if _is_a(own.get("offload_policy"), CPUOffloadPolicy):
        options["cpu_offload"] = True
    if (options | chosen).get("tensor_parallel_size", 1) == 1:
        options.pop("sequence_parallel", None)  # NeMo ignores it then
    if getattr(recipe.model, "enable_grad_ckpt", False):
        options.setdefault("activation_checkpointing", True)
    return options | chosen


def _option_names() -> list[str]:
    return list(inspect.signature(FSDP2SafeStrategy).parameters)


def _built_by(part: Any) -> Any:
    """The class or function behind a part of a recipe, which is either a config or the finished object."""
    return getattr(part, "__fn_or_cls__", type(part))


def _is_a(part: Any, kind: type) -> bool:
    builder = _built_by(part)
    return isinstance(builder, type) and issubclass(builder, kind)


def _name(part: Any) -> str:
    return _built_by(part).__name__
