"""Lightning's own handling of SIGTERM, after which its loop raises at the end of a batch or an epoch."""

import logging
from typing import Any

from lightning.pytorch import Trainer

log = logging.getLogger(__name__)


def notifier(trainer: Trainer) -> tuple[Any, str]:
    """The signal's handler. In newer Lightning it begins a broadcast, in the middle of whatever was running."""
    return trainer._signal_connector, "_sigterm_notifier_fn"


def pass_on(trainer: Trainer, number: int) -> None:
    """Say so, and signal the ranks that this one has launched, as that handler does."""
    log.warning("[rank: %d] Received SIGTERM: %d", trainer.global_rank, number)
    if (launcher := trainer.strategy.launcher) is not None:
        launcher.kill(number)


def mark_as_received(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True
