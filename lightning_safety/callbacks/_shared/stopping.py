"""Ending a run on all ranks together, with a checkpoint that ``ckpt_path="last"`` finds and a status other than 0."""

import logging
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_safety.callbacks._shared.last_checkpoint import save_last
from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.checkpoint.finite import NonFiniteError
from lightning_safety.checkpoint.storage import folder
from lightning_safety.checkpoint.storage.paths import AnyPath, is_inside, locate
from lightning_safety.compat.lightning.checkpoints import supersedes
from lightning_safety.compat.lightning.launcher import let_ranks_exit
from lightning_safety.compat.lightning.namespaces import extends_both
from lightning_safety.compat.lightning.signals import next_requeue_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    """A decision that all ranks share. ``cause`` is one of those that ``lightning-safety diagnose`` knows."""

    cause: str
    ranks: list[int]
    message: str
    save: bool = True
    signal: int | None = None
    requeue: bool = False


class RunStopped(RuntimeError):
    """Raised on every rank when a monitor ends a run that cannot go on."""

    stop: Stop


@extends_both
class Preempted(SIGTERMException):
    """Raised on every rank after a signal. It is a ``SystemExit``, with the status that shells give to that signal."""

    stop: Stop

    def __str__(self) -> str:
        return self.stop.message


def stop_together(trainer: Trainer, stop: Stop) -> None:
    """Every rank calls this at the end of the same step. It does not return."""
    message = stop.message
    if stop.save:
        if trainer.is_global_zero:  # said first, since the save may be what is killed
            log.warning("%s Saving a checkpoint.", message)
        if control := step_control(trainer):
            control.save_in_foreground()
        try:
            path = save_last(trainer)
        except NonFiniteError as refusal:  # on all ranks. The run still ends for its own reason, and is not requeued.
            message += f" {refusal}"
        else:
            message += f" The checkpoint is {path}; resume with trainer.fit(..., ckpt_path={path!r})."
            if stop.requeue:
                _requeue(trainer, path)
    error = RunStopped(message) if stop.signal is None else Preempted(128 + stop.signal)
    error.stop = stop
    if trainer.is_global_zero and stop.signal is not None:  # Python prints nothing for a SystemExit
        log.warning(message)
    # Launchers kill all ranks when one has ended, so none ends before rank 0 is done.
    trainer.strategy.barrier()
    let_ranks_exit()  # all are leaving, and the launcher's own rank may yet have logs to upload
    raise error


def _requeue(trainer: Trainer, checkpoint: str) -> None:
    """Do what Lightning's handler of SLURM's signal would have done, without writing the checkpoint twice."""
    resumed = trainer.strategy.broadcast(next_requeue_path(trainer))
    link, is_ours = locate(resumed), step_control(trainer) is not None
    if not trainer.strategy.broadcast(trainer.is_global_zero and _link(link, locate(checkpoint), is_ours)):
        trainer.save_checkpoint(resumed, weights_only=False)
    if (earlier := trainer.ckpt_path) and trainer.strategy.broadcast(supersedes(link, locate(earlier))):
        if not trainer.strategy.broadcast(locate(earlier).is_symlink()):
            trainer.strategy.remove_checkpoint(earlier)
        elif trainer.is_global_zero:
            locate(earlier).unlink()
    if not trainer.is_global_zero:
        return
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("SLURM job %s could not be requeued: %s", job, error)
    else:
        log.warning("SLURM job %s is requeued.", job)


def _link(path: AnyPath, to: AnyPath, is_ours: bool) -> bool:
    """Whether a link could be made. Where there are no symbolic ones, only our strategy can follow another kind."""
    with suppress(OSError):
        if isinstance(path, Path) and isinstance(to, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(to)
            return True
    with suppress(OSError):
        if is_ours and is_inside(to, path.parent):
            folder.link(path, to)
            return True
    return False
