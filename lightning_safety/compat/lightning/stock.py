"""The private parts of the callbacks and loggers that Lightning ships."""

from collections.abc import Iterable
from typing import Any

from lightning.fabric.utilities.throughput import Throughput
from lightning.pytorch import Trainer, callbacks
from torch import nn

from lightning_safety.compat.lightning.namespaces import either


def callbacks_of(trainer: Trainer, *kinds: str) -> list[Any]:
    """The Trainer's callbacks of these classes, which go by name since an older Lightning lacks some."""
    known = tuple(either(getattr(callbacks, kind)) for kind in kinds if hasattr(callbacks, kind))
    return [callback for callback in trainer.callbacks if isinstance(callback, known)]  # type: ignore[attr-defined]


def skips_backward(trainer: Trainer) -> bool:
    """True in the epoch that ``StochasticWeightAveraging`` adds to update BatchNorm's statistics."""
    return trainer.fit_loop._skip_backward


def drop_replaced_scheduler(averaging: Any, trainer: Trainer) -> None:
    """What ``StochasticWeightAveraging`` does in ``on_fit_start`` if it has its state by then."""
    if averaging._scheduler_state is not None:
        averaging._clear_schedulers(trainer)


def average_of(averaging: Any) -> nn.Module | None:
    """The copy of the module in which ``WeightAveraging`` keeps its average."""
    return getattr(averaging._average_model, "module", None)


def drop_average(averaging: Any) -> None:
    """Leave ``WeightAveraging`` as it is where there has been no ``fit``."""
    averaging._average_model = None


def throughputs(monitor: Any) -> Iterable[Throughput]:
    """Those that ``ThroughputMonitor.setup`` has made."""
    return monitor._throughputs.values()


def uploads_checkpoints(logger: Any) -> str | None:
    """The name of the argument that has a logger upload checkpoints, if it is on."""
    return next((name for name in ("log_model", "log_model_checkpoints") if getattr(logger, f"_{name}", False)), None)


def traces_graph(logger: Any) -> bool:
    """Whether a ``TensorBoardLogger`` has ``log_graph`` on."""
    return logger._log_graph


def has_watched_parameters(module: nn.Module) -> bool:
    """Whether wandb's ``watch`` has a hook on the module that reads its weights."""
    return any(name.startswith("parameters/") for name in vars(module).get("_wandb_hook_names", ()))
