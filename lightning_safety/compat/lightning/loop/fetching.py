"""How Lightning's loops get their batches. A point is an object and the name of its method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_safety.compat.lightning.loop.decisions import Point

REPEATS_ROWS = "Using `DistributedSampler` with the dataloaders"  # how Lightning's warning begins


class Fetched(NamedTuple):
    batch: Any
    number: int
    loader: int


class Fetcher:
    """Stands before a loop's fetcher, and lets ``choose`` give each batch. ``done`` is set with the last one."""

    def __init__(self, stock: Any, choose: Callable[["Fetcher"], Fetched]) -> None:
        self.stock, self.done, self._choose = stock, stock.done, choose

    def __next__(self) -> Fetched:
        return self._choose(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def fetch(self) -> Fetched | None:
        fetched = next(self.stock, None)
        return None if fetched is None else Fetched(*fetched)


def step_fetches(trainer: Trainer) -> bool:
    """Whether the running loop's step takes ``dataloader_iter``, in which case callbacks do not see its batches."""
    loops = {"training_step": trainer.training, "test_step": trainer.testing, "predict_step": trainer.predicting}
    step = getattr(trainer.lightning_module, next(filter(loops.get, loops), "validation_step"))
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


class TrainingLoop:
    def __init__(self, trainer: Trainer) -> None:
        self._fit: Any = trainer.fit_loop
        self.limits_are_known: Point = self._fit, "_load_combined_loader_states"  # and no iterator is made yet
        self.batch: Point = self._fit.epoch_loop, "advance"  # takes the fetcher

    @property
    def loaders(self) -> Any:
        """The ``CombinedLoader``."""
        return self._fit._combined_loader

    @property
    def batches_begun(self) -> int:
        return self._fit.epoch_loop.batch_progress.current.ready


class EvaluationLoop:
    def __init__(self, trainer: Trainer, loop: Any) -> None:
        self._trainer: Any = trainer
        self._loop = loop
        self.run: Point = loop, "run"
        self.start: Point = loop, "reset"  # makes the fetcher and its first iterator
        self.batch: Point = loop, "_evaluation_step"  # takes the batch, its index and its loader's index

    @classmethod
    def all_of(cls, trainer: Trainer) -> list["EvaluationLoop"]:
        loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        return [cls(trainer, loop) for loop in loops]

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def takes_loaders_in_turn(self) -> bool:
        """False for a ``CombinedLoader`` that joins their batches, and for a step that fetches for itself."""
        return self._loop._is_sequential and not step_fetches(self._trainer)

    @property
    def fetcher(self) -> Any:
        return self._loop._data_fetcher

    @fetcher.setter
    def fetcher(self, fetcher: Any) -> None:
        self._loop._data_fetcher = fetcher

    @contextmanager
    def batch_without_hooks(self, loader: int) -> Iterator[None]:
        """The logging that goes around a batch, in which this rank learns what the others have logged."""
        loop, logs = self._loop, self._trainer._logger_connector
        logs.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        yield
        logs.on_batch_end()
        if not self._trainer.sanity_checking:
            loop._has_run = True
            logs.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1


def end_of_batch(trainer: Trainer) -> Point:
    """Follows the last hook of a batch in every loop that logs, also on a rank that had no batch."""
    return trainer._logger_connector, "on_batch_end"


def choice_of_sampler(trainer: Trainer) -> Point:
    return trainer._data_connector, "_resolve_sampler"
