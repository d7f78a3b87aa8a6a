"""The names that ``nemo llm finetune`` accepts in overrides. Its ``nemo_run.cli`` entry point imports this."""

from typing import Any

import nemo_run
from lightning.pytorch import Callback
from lightning.pytorch.strategies import Strategy

from lightning_safety.integrations.nemo.recipe import callback_configs, strategy_config


@nemo_run.cli.factory(target=Strategy)
def fsdp2_safe(**options: Any) -> Any:
    """``trainer.strategy=fsdp2_safe(tensor_parallel_size=2)``"""
    try:
        return strategy_config(**options)
    except (TypeError, ValueError) as error:
        # NeMo's parser swallows any Exception, and then reads the whole override as the name of a strategy.
        raise SystemExit(str(error)) from error


@nemo_run.cli.factory(target=Callback)
def safety_callbacks() -> list[Any]:
    """``trainer.callbacks+=safety_callbacks()``"""
    return callback_configs()
