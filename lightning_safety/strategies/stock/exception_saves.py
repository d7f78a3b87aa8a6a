"""``OnExceptionCheckpoint`` and ``save_on_exception``. A save needs every rank, and an error may be one rank's own."""

import logging
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.stock import callbacks_of
from lightning_safety.compat.torch.store import job_store
from lightning_safety.distributed.host_group import HostGroup

log = logging.getLogger(__name__)

PATIENCE = timedelta(seconds=20)


class ExceptionSaves(ExitStack):
    """Until it is closed, these callbacks save only if training had begun, and has failed on all ranks in one step."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._store: dist.Store | None = None
        self._savers = callbacks_of(trainer, "OnExceptionCheckpoint")
        self._savers += [s for s in callbacks_of(trainer, "ModelCheckpoint") if getattr(s, "save_on_exception", False)]
        for saver in self._savers:
            self.enter_context(intercepted(saver, "on_exception", self._save_together))

    def start(self) -> None:
        if self._savers and self._store is None:
            self._store = job_store(f"lightning_safety/exception/{HostGroup().first(uuid.uuid4)}")

    def _save_together(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._store is not None and self._have_all_failed:
            save(*args, **kwargs)

    @cached_property
    def _have_all_failed(self) -> bool:
        """Asks the store, since a wait on the hosts' channel that times out would end a background save too."""
        assert self._store is not None
        with suppress(RuntimeError):  # a rank did not come in time, or the store's is gone
            if self._store.add(f"at step {self._trainer.global_step}", 1) == self._trainer.world_size:
                self._store.compare_set("verdict", "", "all")
            with suppress(RuntimeError):
                self._store.wait(["verdict"], PATIENCE)
            if self._store.compare_set("verdict", "", "some") == b"all":  # the first verdict holds for a late rank too
                return True
        log.warning(
            "No checkpoint is saved for this exception: each rank holds a part of the weights, and not all of them "
            "have stopped at this step. Earlier checkpoints are intact."
        )
        return False
