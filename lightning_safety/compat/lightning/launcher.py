"""Lightning's own launcher. It lives in the first rank of a node, and kills them all within 5 s of one's failure."""

import subprocess
import threading
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer


def launched_ranks() -> list[subprocess.Popen]:
    """The ranks that this process has started."""
    return [process for observer in _observers() for process in observer._child_processes]


def killing_of_ranks() -> tuple[Any, str] | None:
    """The method by which the launcher's thread kills the other ranks, and then its own. None in other processes."""
    return next(((observer, "_terminate_all") for observer in _observers()), None)


def let_ranks_exit() -> None:
    """Have the launcher take no rank's status for a reason to kill the others."""
    for observer in _observers():
        observer._run = lambda: True


def close_progress_bars(trainer: Trainer) -> None:
    """Lightning leaves its tqdm bars open after an error."""
    for name in ("val", "test", "predict", "train"):
        with suppress(AttributeError):
            getattr(trainer.progress_bar_callback, f"_{name}_progress_bar").close()


def _observers() -> list[Any]:
    return [thread for thread in threading.enumerate() if thread.name == "child-process-observer"]
