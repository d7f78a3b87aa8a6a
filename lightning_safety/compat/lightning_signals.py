"""Lightning's signal handlers, and its convention for resuming a requeued SLURM job."""

from typing import Any

from lightning.pytorch import Trainer


def handler_registration(trainer: Trainer) -> tuple[Any, str]:
    """The method that installs Lightning's handlers, after ``on_fit_start``.

    It first notes the handlers of all signals, and Lightning puts those back however the run ends.
    """
    return trainer._signal_connector, "register_signal_handlers"


def next_requeue_path(trainer: Trainer) -> str:
    """The checkpoint that Lightning will load by itself when SLURM starts the job again."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def cluster_environment(trainer: Trainer) -> Any:
    """The strategy of a single device has none, though Lightning requeues its job all the same."""
    return trainer._accelerator_connector.cluster_environment
