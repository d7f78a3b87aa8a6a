"""Resuming a run that one of Lightning's own strategies began."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_safety.checkpoint.contents import OPTIMIZERS
from lightning_safety.checkpoint.interop.numbering import by_position
from lightning_safety.checkpoint.optimizer import set_optimizer_state
from lightning_safety.checkpoint.randomness import random_state
from lightning_safety.compat.lightning.loading import progress_at_epoch_end, progress_within_epoch
from lightning_safety.strategies.precision import ShardedPrecision
from lightning_safety.strategies.resume import Position, ResumeState

# Lightning stores a precision plugin's state under the name of its class. These are the ones that have a loss scale.
_SCALING_PLUGINS = ("MixedPrecision", "FSDPPrecision")


def with_our_loss_scale(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state: Any = next((checkpoint[name] for name in _SCALING_PLUGINS if name in checkpoint), {})
    return checkpoint | {ShardedPrecision.__name__: state}


def resume(checkpoint: Mapping[str, Any], trainer: Trainer, state: ResumeState | None) -> None:
    """Restore the optimizers, and the position in the data."""
    module = trainer.lightning_module
    for optimizer, stored in zip(trainer.optimizers, checkpoint[OPTIMIZERS], strict=True):
        set_optimizer_state(optimizer, module, by_position(optimizer, module, stored))
    if state is not None and (position := _position_in(checkpoint, trainer)) is not None:
        state.resume(position, {})


def _position_in(checkpoint: Mapping[str, Any], trainer: Trainer) -> Position | None:
    """As far as Lightning records it: so many batches of unknown size, and no random numbers."""
    within_epoch = progress_within_epoch(checkpoint, trainer.accumulate_grad_batches)
    if (progress := within_epoch or progress_at_epoch_end(checkpoint, trainer)) is None:
        return None
    random = random_state(trainer.strategy.root_device, [])
    return Position(
        **progress,
        out_of_batches=False,
        pending=None,
        random=random,
        random_at_first_iterator=None,
        random_at_epoch_start=random,
        loader_states=None,
        data_ranks=0,
        batch_size=0,
    )
