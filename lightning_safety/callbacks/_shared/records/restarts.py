"""The start of a ``fit``: which run it belongs to, what a restarted job resumes from, and whether it gives up."""

import logging
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_safety.callbacks._shared.last_checkpoint import lasting_callbacks
from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.callbacks._shared.stopping import RunStopped, Stop
from lightning_safety.callbacks._shared.terminal import say
from lightning_safety.checkpoint.storage.folder import canonical, follow
from lightning_safety.checkpoint.storage.paths import changed_at, is_inside, locate
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.restoring import Choice, resolve_last, restoration
from lightning_safety.compat.torch.distributed import first_proposal
from lightning_safety.diagnosis.rendering import printable
from lightning_safety.report import restarts, summary
from lightning_safety.report.reading import Run, read_folder, run_folders
from lightning_safety.report.writing import FOLDER, SUFFIX, new_name

log = logging.getLogger(__name__)

LAUNCHER_ENDS = 30.0  # seconds that a rank waits for it, since its own exit would set off another restart

_fits, _names = count(), count()
_records: list[Path] = []  # of this process's latest fit, if it has a launcher that restarts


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
    def record(self) -> Path:
        return self.folder / f"{self.name}{SUFFIX}"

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
    launch, root = restarts.Launch.of(_settings(trainer), next(_fits)), local_root(trainer)
    name = new_name() if launch.can_restart else shared_name(trainer)  # torchrun's store holds earlier attempts' names
    folder = earlier_fit if earlier_fit and trainer.global_step and not choice.path else root / FOLDER / name
    beginning = Beginning(
        name, folder, _start_time(launch), launch, choice.path and str(canonical(locate(choice.path)))
    )
    if trainer.is_global_zero:
        try:
            if _records:
                restarts.note_if_caught(_records.pop())
            beginning = _continuing(beginning, choice, root)
        except Exception as error:  # whatever is in those files, it must not fail the run
            log.warning("The records in %s cannot be read, so this fit counts as a new run: %s", root / FOLDER, error)
    if not launch.can_restart:
        return beginning
    beginning = trainer.strategy.broadcast(beginning)
    _records[:] = [beginning.record]
    if beginning.own_checkpoints and not beginning.refusal:
        beginning = replace(beginning, checkpoint=_latest_of(beginning.own_checkpoints, trainer))
        rank_zero_info(f"This job was restarted, so it resumes from its own latest checkpoint, {beginning.checkpoint}.")
        until_the_end.enter_context(intercepted(*restoration(trainer), _from(beginning.checkpoint)))
    elif beginning.is_restart and not (choice.path or beginning.refusal):
        rank_zero_info("This job was restarted before it had saved a checkpoint, so it begins at step 0.")
    elif (launch.restarts or launch.requeues) and not (beginning.is_restart or choice.path):
        rank_zero_warn(
            f"This job was restarted, and this fit begins at step 0, since {root / FOLDER} does not tell of exactly "
            "one earlier fit with the same command line and settings. If it has checkpoints, stop the job, and pass "
            "ckpt_path to trainer.fit. Fits that look alike resume by themselves if each has its own default_root_dir."
        )
    return beginning


def give_up(trainer: Trainer, stop: Stop) -> NoReturn:
    """torchrun restarts a job whatever its status, so each node's is told to stop, unless the script catches this."""
    if launcher := restarts.torchrun_process():
        sys.excepthook = partial(_end_launcher, sys.excepthook, launcher if trainer.local_rank == 0 else None)
    error = GaveUp(stop.message)
    error.stop = stop
    raise error


def _end_launcher(
    show: Callable[..., None],
    launcher: psutil.Process | None,
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    if not isinstance(error, GaveUp):
        show(kind, error, trace)
    if not any(isinstance(each, GaveUp) for each in (error, error.__cause__, error.__context__)):
        return
    if launcher is None:
        time.sleep(LAUNCHER_ENDS)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which it passes on, and a script may have more to do at its exit
    say(f"{error}\nThe SIGTERM that torchrun reports below comes from this job, to end its restarts.")
    with suppress(psutil.Error):
        launcher.terminate()


def _settings(trainer: Trainer) -> list[object]:
    """Of the hyperparameters only the numbers, since texts often hold the time."""
    module = trainer.lightning_module
    holders = (module, getattr(trainer, "datamodule", None))
    return [
        type(module).__qualname__,
        [sorted(_numbers(getattr(holder, "hparams", {}))) for holder in holders],
        (trainer.max_steps, trainer.max_epochs),
        sorted(type(callback).__qualname__ for callback in trainer.callbacks),  # type: ignore[attr-defined]
        [str(callback.dirpath) for callback in lasting_callbacks(trainer)],
    ]


def _numbers(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield name, value
    elif isinstance(value, dict):  # another kind of mapping may compute its values, and fail at it
        for key, item in value.items():
            yield from _numbers(item, f"{name}/{key}")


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
    if (job := restarts.earlier_attempts(runs, launch)) is None:
        if choice.path and (run := _owner_of(choice.path, runs, root)):
            restarts.note_how_it_ended(run.attempts[-1])
            return replace(beginning, folder=run.folder)
        return beginning
    restarts.note_how_it_ended(job.attempts[-1])
    job = replace(job, attempts=[replace(attempt) for attempt in job.attempts])  # to be read again
    own = tuple(path for path, _ in summary.checkpoints(job))
    # Under Lightning's strategies, "last" may be a preemption's checkpoint that regular ones have long overtaken.
    outdated = own if choice.asked == "last" else [job.attempts[0].start.fields.get("checkpoint")]
    goes_back = choice.asked is None or choice.path is None or beginning.checkpoint in outdated
    return replace(
        beginning, folder=job.folder, is_restart=True, own_checkpoints=own if goes_back else (), refusal=_refusal(job)
    )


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
    why = f"{times} attempts have failed in the same way at the same step" if times > 1 else "it has no rollback left"
    lines = [
        f"This job stops trying: {why}.",
        *(f"  | {printable(line)}" for line in end.message.splitlines()),
        "Fix the cause, and start a new job. That is never refused.",
        summary.where_to_resume(job),
    ]
    return Stop(end.fields["outcome"], end.fields.get("ranks", []), "\n".join(lines), save=False)


def _latest_of(own: tuple[str, ...], trainer: Trainer) -> str:
    """Our strategy's ``"last"`` is the latest too, and knows of damage. It may be another job's."""
    if not step_control(trainer):
        return own[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is none
        last = resolve_last(trainer)
    is_own = last is not None and not {str(canonical(locate(last))), str(follow(locate(last)))}.isdisjoint(own)
    return trainer.strategy.broadcast(str(last) if is_own else own[0])


def _from(checkpoint: str | None) -> Callable[..., None]:
    return lambda restore, _, *args, **kwargs: restore(checkpoint, *args, **kwargs)
