"""The start of a ``fit``: which run it belongs to, what a restarted job resumes from, and whether it gives up."""

import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_safety.callbacks._shared.stopping import RunStopped, Stop
from lightning_safety.checkpoint.storage.folder import canonical, follow
from lightning_safety.checkpoint.storage.paths import changed_at, is_inside, locate
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.restoring import Choice, resolve_last, restoration
from lightning_safety.compat.torch.distributed import first_proposal
from lightning_safety.diagnosis.rendering import printable
from lightning_safety.report import restarts, summary
from lightning_safety.report.reading import Run, read_folder, run_folders
from lightning_safety.report.writing import FOLDER, new_name

log = logging.getLogger(__name__)

_fits, _names = count(), count()


class GaveUp(RunStopped):
    """Raised on every rank of a restarted job that would only fail as before."""


@dataclass(frozen=True)
class Beginning:
    """What rank 0 has found out."""

    name: str  # of this attempt's record, and of its folder of crash records
    folder: Path  # of the run's record
    time: float
    launch: restarts.Launch
    checkpoint: str | None
    is_restart: bool = False
    own_checkpoints: tuple[str, ...] = ()  # to choose from, if the script's choice would lose the job's progress
    refusal: Stop | None = None

    @property
    def fields(self) -> dict[str, Any]:
        return {"checkpoint": self.checkpoint, "is_restart": self.is_restart, "launch": asdict(self.launch)}


def local_root(trainer: Trainer) -> Path:
    """Where records are kept. A dying rank cannot wait for an upload, and a store cannot append."""
    root = locate(trainer.default_root_dir)
    return root if isinstance(root, Path) else Path.cwd()


def shared_name(trainer: Trainer) -> str:
    """A new name that is the same on all ranks, for which none waits."""
    name = new_name()
    if trainer.world_size > 1:
        with suppress(RuntimeError):  # the store's host may be the rank that failed
            name = first_proposal(f"lightning_safety/records/{next(_names)}", name)
    return name


def begin(trainer: Trainer, choice: Choice, earlier_fit: Path | None, until_the_end: ExitStack) -> Beginning:
    """All ranks call this, before the checkpoint is read. ``earlier_fit`` is the folder of this Trainer's last run."""
    launch, root = restarts.Launch.of(next(_fits)), local_root(trainer)
    name = new_name() if launch.can_restart else shared_name(trainer)  # torchrun's store holds earlier attempts' names
    folder = earlier_fit if earlier_fit and trainer.global_step and not choice.path else root / FOLDER / name
    beginning = Beginning(
        name, folder, _start_time(launch), launch, choice.path and str(canonical(locate(choice.path)))
    )
    if trainer.is_global_zero:
        try:
            beginning = _continuing(beginning, choice, root)
        except Exception as error:  # whatever is in those files, it must not fail the run
            log.warning("The records in %s cannot be read, so this fit counts as a new run: %s", root / FOLDER, error)
    if not launch.can_restart:
        return beginning
    beginning = trainer.strategy.broadcast(beginning)
    if beginning.own_checkpoints and not beginning.refusal:
        beginning = replace(beginning, checkpoint=_latest_of(beginning.own_checkpoints, trainer))
        rank_zero_info(f"This job was restarted, so it resumes from its own latest checkpoint, {beginning.checkpoint}.")
        until_the_end.enter_context(intercepted(*restoration(trainer), _from(beginning.checkpoint)))
    elif beginning.is_restart and not (choice.path or beginning.refusal):
        rank_zero_info("This job was restarted before it had saved a checkpoint, so it begins at step 0.")
    elif (launch.restarts or launch.requeues) and not (beginning.is_restart or choice.path or launch.fit):
        rank_zero_warn(
            f"This job was restarted, and begins at step 0, since {root / FOLDER} does not tell of an earlier attempt "
            'with the same command line. If there was one, stop the job, and pass ckpt_path="last" to trainer.fit.'
        )
    return beginning


def give_up(trainer: Trainer, stop: Stop) -> NoReturn:
    """torchrun restarts a job whatever its status, so it is told to stop. Each node has its own."""
    if launcher := restarts.torchrun_process():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which it passes on, and this rank has yet to say why
        trainer.strategy.barrier()
        if trainer.local_rank == 0:
            with suppress(OSError):
                os.kill(launcher.pid, signal.SIGTERM)
    error = GaveUp(stop.message)
    error.stop = stop
    raise error


def _start_time(launch: restarts.Launch) -> float:
    """A script's imports and loading are lost again in every attempt. A notebook's past is no part of the run."""
    if launch.fit or not hasattr(sys.modules["__main__"], "__file__"):
        return time.time()
    is_launchers_first = launch.torchrun_job and not launch.restarts and not restarts.has_other_nodes()
    launcher = restarts.torchrun_process() if is_launchers_first else None
    return (launcher or psutil.Process()).create_time()


def _continuing(beginning: Beginning, choice: Choice, root: Path) -> Beginning:
    launch = beginning.launch
    if not (choice.path or launch.restarts or launch.requeues or launch.torchrun_job):
        return beginning
    runs = [run for run in map(read_folder, run_folders(root)) if run.attempts]
    restarted = restarts.restarted_run(runs, launch)
    if (run := restarted or (_owner_of(choice.path, runs, root) if choice.path else None)) is None:
        return beginning
    restarts.note_how_it_ended(run.attempts[-1])
    beginning = replace(beginning, folder=run.folder, is_restart=restarted is not None)
    if restarted is None:
        return beginning
    job = restarts.since_launch(read_folder(run.folder))
    # The script names no checkpoint, or a fixed one, or "last" where no callback keeps a last one.
    goes_back = choice.asked != "last" and beginning.checkpoint == job.attempts[0].start.fields.get("checkpoint")
    if choice.asked is None or choice.path is None or goes_back:
        beginning = replace(beginning, own_checkpoints=tuple(path for path, _ in summary.checkpoints(job)))
    return replace(beginning, refusal=_refusal(job))


def _owner_of(checkpoint: str, runs: list[Run], root: Path) -> Run | None:
    """The last run that saved under this name. For a save after ``fit``, the last one that had begun by then."""
    path = locate(checkpoint)
    names = {str(canonical(path)), str(follow(path))}
    for run in runs:
        if any(event.kind == "save" and event.fields.get("path") in names for event in run.events):
            return run
    if not (isinstance(path, Path) and path.exists() and is_inside(canonical(path), root.resolve())):
        return None
    saved_at = changed_at(path)
    starts = {attempt.start.time: run for run in runs for attempt in run.attempts if attempt.start.time <= saved_at}
    return starts[max(starts)] if starts else None


def _refusal(job: Run) -> Stop | None:
    if (repeated := restarts.repeated_failure(job)) is None:
        return None
    end, times = repeated
    lines = [
        f"This job stops trying: {times} attempts have failed in the same way at the same step.",
        *(f"  | {printable(line)}" for line in end.message.splitlines()),
        "Fix the cause, and start a new job. That is never refused.",
    ]
    return Stop(end.fields["outcome"], end.fields.get("ranks", []), "\n".join(lines), save=False)


def _latest_of(own: tuple[str, ...], trainer: Trainer) -> str:
    """What ``"last"`` means, since that knows of damage and of divergence, unless it is none of this job's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is none
        last = resolve_last(trainer)
    is_own = last is not None and not {str(canonical(locate(last))), str(follow(locate(last)))}.isdisjoint(own)
    return trainer.strategy.broadcast(str(last) if is_own else own[0])


def _from(checkpoint: str | None) -> Callable[..., None]:
    return lambda restore, _, *args, **kwargs: restore(checkpoint, *args, **kwargs)
