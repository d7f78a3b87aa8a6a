"""Keeping the ranks' Trainers of one mind: on what was logged, how to step, and when to validate, save and stop."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import decisions
from lightning_safety.compat.lightning.loop.results import Results
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import Message, Phase, checksum, sync_check
from lightning_safety.strategies.sync.hyperparameters import hyperparameters, require_equal
from lightning_safety.strategies.sync.logged_values import fingerprint, match_keys, sync_values

_SCHEDULER = "the learning rate scheduler"
_BY_HAND = "given to ReduceLROnPlateau.step"


class SyncChecks:
    """Follows one run on several ranks, until ``close``.

    A training batch has two checks, one before the optimizer's step or in its phase, and one at its end. Each is one
    message between the hosts, and carries ``trainer.should_stop``, which holds for all ranks if any has set it.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, finish_blocks: Callable[[], None]) -> None:
        self._trainer, self._mesh, self._finish_blocks = trainer, mesh, finish_blocks
        self._results = Results(trainer)
        self._undo, self._until_next_check = ExitStack(), ExitStack()
        self._optimizers: list[Optimizer] = []
        self._is_optimizing = self._has_stepped = False
        self._announced: set[str] = set()

        self._undo.enter_context(self._results.held_back(self._before_read))
        points = decisions.Points(trainer)
        for point in points.before_metrics_are_collected:
            self._intercept(point, partial(_before, self._sync))
        self._intercept(points.end_of_batches, partial(_after, self._sync))
        for point in points.may_stop:
            self._intercept(point, partial(_after, partial(self._check, Phase.LOOP)))
        for point in points.optimization:
            self._intercept(point, self._optimize)
        for point in points.timed_validation:
            self._intercept(point, self._is_validation_due)
        self._intercept(points.scheduler_monitor, self._scheduler_monitor)
        # On the class: a scheduler saves whatever is set on it, and one that is stepped by hand may be unknown to us.
        self._intercept((ReduceLROnPlateau, "step"), self._step_on_plateau)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, either(ModelCheckpoint)):
                self._intercept((callback, decisions.CHECKPOINT_METRICS), partial(self._checkpoint_metrics, callback))
        for stopper in trainer.early_stopping_callbacks:
            self._intercept((stopper, decisions.STOPPING_METRICS), partial(self._stopping_metrics, stopper))

    def close(self) -> None:
        self._undo.close()

    def _intercept(self, point: tuple[Any, str], around: Callable[..., Any]) -> None:
        self._undo.enter_context(intercepted(*point, around))

    def _check(self, phase: Phase, **fields: int) -> list[Message]:
        self._until_next_check.close()
        self._finish_blocks()
        messages = sync_check(
            self._mesh, Message(phase, stopping=bool(self._trainer.should_stop), **fields), self._when
        )
        if any(message.stopping for message in messages):
            self._trainer.should_stop = True
        return messages

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            rank_zero_warn(message)

    @property
    def _when(self) -> str:
        return f" at step {self._trainer.global_step}"

    # Logged values

    def _sync(self) -> None:
        """All ranks come here. One that reads an epoch's values on its way gets them from those that are waiting."""
        phase = Phase.BATCH_END if self._results.on_step else Phase.EPOCH_END
        while any(message.payload for message in self._sync_once(phase)):
            pass

    def _before_read(self) -> None:
        """In a batch the reader may be alone while the others go on into backward, so it cannot start a collective."""
        if not self._results.on_step:
            while self._results.pending():
                self._sync_once(Phase.EPOCH_END, payload=True)
        elif self._is_optimizing and self._results.pending():
            self._warn_once(
                "reader",
                "The Trainer's metrics were read in the middle of a step, where a value that it has logged with "
                "sync_dist=True is still this rank's own. Read them in on_train_batch_end, or get the mean at once "
                "from self.trainer.strategy.reduce(value.detach().clone()).",
            )

    def _sync_once(self, phase: Phase, **fields: int) -> list[Message]:
        pending = self._results.pending()
        messages = self._check(phase, logged=fingerprint(pending), **fields)
        if len({message.logged for message in messages}) > 1:
            pending = match_keys(self._results, pending, self._mesh, any(message.payload for message in messages))
        sync_values(self._results, pending, self._mesh)
        return messages

    # The optimizer's step

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        for optimizer in self._trainer.optimizers:  # a callback may have replaced them
            if optimizer not in self._optimizers:
                self._optimizers.append(optimizer)
                self._intercept((optimizer, "step"), partial(self._step, optimizer))
        self._is_optimizing, self._has_stepped = True, False
        output = run(*args)
        self._is_optimizing = False
        if not (self._has_stepped and self._trainer.lightning_module.automatic_optimization):
            self._sync()
        return output

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = self._optimizers.index(optimizer), hyperparameters(optimizer)
        messages = self._sync_once(Phase.OPTIMIZER, settings=checksum(ascii(own)))
        if len({message.settings for message in messages}) > 1:
            require_equal(self._mesh.hosts.gather(own), self._when)
        self._has_stepped = True
        return step(*args, **kwargs)

    # Decisions that follow a metric, or the clock

    def _scheduler_monitor(self, read: Callable[[str], Any], name: str) -> Any:
        self._sync()
        return self._agree({name: read(name)}, [name], _SCHEDULER).get(name)

    def _step_on_plateau(self, step: Callable[..., None], scheduler: Any, metrics: Any, *args: Any, **kw: Any) -> None:
        if getattr(scheduler.optimizer, "optimizer", scheduler.optimizer) in self._trainer.optimizers:
            metrics = self._agree({_BY_HAND: metrics}, [_BY_HAND], _SCHEDULER).get(_BY_HAND)
        step(scheduler, metrics, *args, **kw)

    def _checkpoint_metrics(self, callback: ModelCheckpoint, read: Callable[..., Any], trainer: Trainer) -> Any:
        self._sync()
        metrics = read(trainer)
        return metrics | self._agree(metrics, decisions.metrics_used_by(callback), "ModelCheckpoint")

    def _stopping_metrics(self, callback: EarlyStopping, validate: Callable[..., bool], metrics: Any) -> bool:
        self._sync()
        agreed = self._agree(self._trainer.callback_metrics, [callback.monitor], "EarlyStopping")
        if callback.monitor not in metrics:  # or it would pass for this rank's own the next time
            self._until_next_check.callback(metrics.pop, callback.monitor, None)
        metrics.update(agreed)
        return validate(metrics)

    def _agree(self, metrics: Mapping[str, Any], names: Iterable[str], user: str) -> dict[str, Any]:
        """The named metrics as all ranks are to see them: where they differ, the mean of the ranks that have one."""
        chosen = {name: metrics[name] for name in names if metrics.get(name) is not None}
        own = {name: float(value) for name, value in chosen.items()}
        if len({message.settings for message in self._check(Phase.MONITOR, settings=checksum(ascii(own)))}) == 1:
            return chosen
        everyone = self._mesh.hosts.gather(own)
        for name in sorted(set().union(*everyone)):
            if len({ascii(values.get(name)) for values in everyone}) > 1:
                mean = sum(held := [values[name] for values in everyone if name in values]) / len(held)
                chosen[name] = torch.tensor(mean, device=self._mesh.device)
                self._warn_once(
                    user,
                    f"The metric {name} differs between the ranks, so {user} gets its mean on all of them. To choose "
                    "the reduction yourself, log it with sync_dist=True.",
                )
        return chosen

    def _is_validation_due(self, by_own_clock: Callable[..., bool], *args: Any) -> bool:
        return any(message.payload for message in self._check(Phase.LOOP, payload=by_own_clock(*args)))


def _before(action: Callable[[], Any], method: Callable[[], Any]) -> Any:
    action()
    return method()


def _after(action: Callable[[], Any], method: Callable[[], Any]) -> Any:
    result = method()
    action()
    return result
