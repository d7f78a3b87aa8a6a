"""Keeping the ranks' Trainers of one mind: on what was logged, how to step, and when to validate, save and stop."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import decisions, sigterm
from lightning_safety.compat.lightning.loop.fetching import step_fetches
from lightning_safety.compat.lightning.loop.results import Entry, Results
from lightning_safety.compat.lightning.loop.steps import is_accumulating, is_last_of_its_loop
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.compat.lightning.signals import sigterm_poll
from lightning_safety.compat.torch.distributed import default_collectives_begun
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.steady_state import ALL, Routine
from lightning_safety.distributed.sync_check import Message, Phase, Replies, checksum, routine_check, sync_check
from lightning_safety.strategies.sync.hyperparameters import Agreed
from lightning_safety.strategies.sync.logged_values import fingerprint, match_keys, sync_values
from lightning_safety.strategies.sync.user_code import may_set_should_stop

_SCHEDULER = "the learning rate scheduler"
_BY_HAND = "given to ReduceLROnPlateau.step"


class SyncChecks:
    """Follows one run on several ranks, until ``close``.

    A training batch has two routine checks, one before the optimizer's step or in its place, and one at its end. What
    they would say rides in the message after forward, so they have news only if it changes later. Each check carries
    ``trainer.should_stop``, which holds for all ranks if any has set it, and likewise a SIGTERM.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, finish_blocks: Callable[[], None]) -> None:
        self._trainer, self._mesh, self._finish_blocks = trainer, mesh, finish_blocks
        self._results = Results(trainer)
        self._undo, self._until_next_check = ExitStack(), ExitStack()
        self._optimizers: list[Optimizer] = []
        self._is_optimizing = self._has_stepped = False
        self._announced: set[str] = set()
        self._hyperparameters = Agreed()
        self._all_stop = self._wants_to_stop = self._has_sigterm = False
        self._collectives_before_batch = 0

        self._undo.enter_context(self._results.held_back(self._before_read))
        points = decisions.Points(trainer)
        self._intercept(points.end_of_batch, partial(_before, partial(self._sync, Routine.BATCH_END)))
        self._intercept(points.end_of_epoch, partial(_before, self._sync))
        self._intercept(points.end_of_batches, partial(_after, self._sync))
        for point in points.may_stop:
            self._intercept(point, partial(_after, partial(self._check, Phase.LOOP)))
        for point in points.optimization:
            self._intercept(point, self._optimize)
        for point in points.timed_validation:
            self._intercept(point, self._is_validation_due)
        self._intercept(sigterm.notifier(trainer), self._note_sigterm)
        if poll := sigterm_poll(trainer):
            self._intercept(poll, lambda _: None)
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
        if self._has_sigterm:
            sigterm.mark_as_received(self._trainer)

    def _intercept(self, point: tuple[Any, str], around: Callable[..., Any]) -> None:
        self._undo.enter_context(intercepted(*point, around))

    def batch_begins(self) -> None:
        self._collectives_before_batch = self._own_collectives()

    def after_forward(self, message: Message, send: Callable[[Message], Replies]) -> Replies:
        """Have the message after an automatic step's forward speak for the checks that follow it."""
        pending, due = self._results.pending(), self._mesh.steady.wanted()
        if step_fetches(self._trainer):
            due = ALL
        if self._own_collectives() > self._collectives_before_batch:  # a dummy forward could not get past them
            due |= Routine.BATCH | Routine.STACKS
        if is_last_of_its_loop(self._trainer):  # there may be no next message for news to wait for
            due |= Routine.OPTIMIZER | Routine.BATCH_END
        if self._may_stop_alone:
            due |= Routine.BATCH_END
        settings = 0 if is_accumulating(self._trainer) else self._hyperparameters.propose(self._trainer.optimizers[0])
        message = message._replace(returned=True, logged=fingerprint(pending), settings=settings, due=due)
        replies = send(self._with_stops(message))
        if replies.differ("settings"):
            self._mesh.steady.follow(self._mesh.steady.due | Routine.OPTIMIZER)
        self._share_stop(replies)
        self._share_values(pending, replies, more_to_come=False)
        return replies

    @cached_property
    def _may_stop_alone(self) -> bool:
        return may_set_should_stop(self._trainer)

    def _own_collectives(self) -> int:
        """FSDP and the model's collectives have groups of their own, so those of the default group are the user's."""
        return 0 if self._mesh.hosts.channel is None else default_collectives_begun()

    def _note_sigterm(self, _: object, number: int, __: object) -> None:
        """Lightning learns of it with the other ranks, so that all raise after the same batch."""
        if not self._has_sigterm:
            self._has_sigterm = True
            sigterm.pass_on(self._trainer, number)

    def _check(self, phase: Phase, **fields: int) -> Replies:
        replies = sync_check(self._mesh, self._message(phase, **fields), self._when)
        self._share_stop(replies)
        return replies

    def _message(self, phase: Phase, **fields: int) -> Message:
        if self._trainer.interrupted:  # at another place on each rank, and now they save
            self._mesh.steady.reset()
        self._until_next_check.close()
        self._finish_blocks()
        return self._with_stops(Message(phase, **fields))

    def _routine(self, check: Routine, phase: Phase, has_news: bool = False, **fields: int) -> Replies | None:
        pending, is_batch_end = self._results.pending(), check is Routine.BATCH_END
        has_news = has_news or bool(pending) or (is_batch_end and self._has_unshared_stop)
        message = self._message(phase, logged=fingerprint(pending), **fields)
        if (replies := routine_check(self._mesh, check, message, has_news, self._when)) is not None:
            self._share_stop(replies)
            self._share_values(pending, replies, more_to_come=bool(replies.highest.payload))
        elif is_batch_end:  # the others have begun the next batch
            self._wants_to_stop, self._trainer.should_stop = self._stopping, self._all_stop
        return replies

    @property
    def _stopping(self) -> bool:
        return bool(self._trainer.should_stop) or self._wants_to_stop

    @property
    def _has_unshared_stop(self) -> bool:
        trainer = self._trainer
        return bool(trainer.should_stop) != self._all_stop or (self._has_sigterm and not trainer.received_sigterm)

    def _with_stops(self, message: Message) -> Message:
        return message._replace(stopping=self._stopping, sigterm=self._has_sigterm)

    def _share_stop(self, replies: Replies) -> None:
        self._all_stop, self._wants_to_stop = bool(replies.highest.stopping), False
        if self._all_stop:
            self._trainer.should_stop = True
        if replies.highest.sigterm:
            sigterm.mark_as_received(self._trainer)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            rank_zero_warn(message)

    @property
    def _when(self) -> str:
        return f" at step {self._trainer.global_step}"

    # Logged values

    def _sync(self, check: Routine | None = None) -> None:
        """All ranks come here. One that reads an epoch's values on its way gets them from those that are waiting."""
        phase = Phase.BATCH_END if self._results.on_step else Phase.EPOCH_END
        once = self._sync_once if check is None else partial(self._routine, check)
        while (replies := once(phase)) and replies.highest.payload:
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

    def _sync_once(self, phase: Phase, **fields: int) -> Replies:
        pending = self._results.pending()
        replies = self._check(phase, logged=fingerprint(pending), **fields)
        self._share_values(pending, replies, more_to_come=bool(replies.highest.payload))
        return replies

    def _share_values(self, pending: dict[str, Entry], replies: Replies, more_to_come: bool) -> None:
        if replies.differ("logged"):
            pending = match_keys(self._results, pending, self._mesh, more_to_come)
        sync_values(self._results, pending, self._mesh)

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
            self._sync(Routine.OPTIMIZER)
        return output

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        agreed = self._hyperparameters
        settings, has_changed = agreed.before_step(self._optimizers.index(optimizer), optimizer)
        replies = self._routine(Routine.OPTIMIZER, Phase.OPTIMIZER, has_changed, settings=settings)
        if replies is not None and replies.differ("settings"):
            agreed.require_equal(self._mesh.hosts, self._when)
        self._has_stepped = True
        with agreed.restored(optimizer) if replies is None and has_changed else nullcontext():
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
        if not self._check(Phase.MONITOR, settings=checksum(ascii(own))).differ("settings"):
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
        return bool(self._check(Phase.LOOP, payload=by_own_clock(*args)).highest.payload)


def _before(action: Callable[[], Any], method: Callable[[], Any]) -> Any:
    action()
    return method()


def _after(action: Callable[[], Any], method: Callable[[], Any]) -> Any:
    result = method()
    action()
    return result
