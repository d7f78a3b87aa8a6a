"""``OnExceptionCheckpoint`` and ``save_on_exception``. A save needs every rank, and an error may be one rank's own."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.stock import callbacks_of
from lightning_safety.distributed.host_group import HostGroup

log = logging.getLogger(__name__)

PATIENCE = timedelta(seconds=20)


class ExceptionSaves(ExitStack):
    """Until it is closed, these callbacks save only if training had begun, and has failed on all ranks in one step."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._hosts: HostGroup | None = None
        self._savers = callbacks_of(trainer, "OnExceptionCheckpoint")
        self._savers += [s for s in callbacks_of(trainer, "ModelCheckpoint") if getattr(s, "save_on_exception", False)]
        for saver in self._savers:
            self.enter_context(intercepted(saver, "on_exception", self._save_together))

    def start(self) -> None:
        if self._savers and self._hosts is None:
            self._hosts = HostGroup(PATIENCE)  # of its own, since the other ranks may be waiting in any other group

    def _save_together(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._hosts is not None and self._have_all_failed:
            save(*args, **kwargs)

    @cached_property
    def _have_all_failed(self) -> bool:
        assert self._hosts is not None
        try:
            steps = {step for (step,) in self._hosts.exchange([self._trainer.global_step])}
        except RuntimeError:  # a rank did not come in time, or is gone
            steps = set()
        if len(steps) != 1:
            log.warning(
                "No checkpoint is saved for this exception: each rank holds a part of the weights, and not all of them "
                "have stopped at this step. Earlier checkpoints are intact."
            )
        return len(steps) == 1
