"""Save and stop when the scheduler asks."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from typing_extensions import override

from lightning_safety.callbacks._shared.last_checkpoint import warn_if_a_stop_cannot_save
from lightning_safety.callbacks._shared.monitor import Monitor, Step
from lightning_safety.callbacks._shared.reports import RankReport, Reports
from lightning_safety.callbacks._shared.stopping import Stop
from lightning_safety.callbacks._shared.worker_shield import shielded_workers
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.compat.lightning.signals import cluster_environment, handler_registration, sigterm_poll
from lightning_safety.diagnosis.ranks import name_ranks


class PreemptionCheckpoint(Monitor):
    """After a SIGTERM or SIGUSR1 to any one rank, all ranks finish the step, save a checkpoint and exit.

    The checkpoint is the ``last.ckpt`` of the run's ``ModelCheckpoint``, and the exit status is 128 plus the signal's
    number. Under ``SLURMEnvironment(auto_requeue=True)``, its requeue signal also requeues the job.

    >>> trainer = Trainer(callbacks=[PreemptionCheckpoint()])
    """

    _received = 0  # the number of the first signal

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # This early, since ``trainer.estimated_stepping_batches`` starts the workers in ``configure_optimizers``.
        if stage == "fit" and threading.current_thread() is threading.main_thread():
            self._until_the_end.enter_context(shielded_workers(_signals(trainer)))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()  # the Tuner's fit has no ``on_fit_end``

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received = 0
        if threading.current_thread() is not threading.main_thread():
            self._explain("signals", "Python delivers them to the main thread, and fit() runs in another.")
            return
        handler = _Handler(self, _signals(trainer))
        self._until_the_end.enter_context(intercepted(*handler_registration(trainer), handler.install_after))
        if poll := sigterm_poll(trainer):  # with Lightning's handler gone, it would only make the host wait for the GPU
            self._until_the_end.enter_context(intercepted(*poll, lambda _: None))

    @override
    def _begin(self, trainer: Trainer) -> None:
        warn_if_a_stop_cannot_save(trainer)

    @override
    def _is_due(self, step: Step) -> bool:
        return False

    @override
    def _has_news(self) -> bool:
        return bool(self._received)

    @override
    def _report(self, step: Step) -> RankReport:
        return {"signal": self._received}

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        if reports and reports.highest("signal"):
            (signals,) = reports.by_rank("signal")
            received = {int(rank): int(signals[rank]) for rank in signals.nonzero()[0]}
            first = signal.Signals(next(iter(received.values())))
            message = f"Preempted: {name_ranks(list(received))} received {first.name} in step {step.number}."
            requeue = _requeue_signal(step.trainer) in received.values()
            step.stop = Stop("preempted", list(received), message, signal=first.value, requeue=requeue)


class _Handler:
    """Only notes the signal. Lightning's own handlers save or broadcast, in the middle of whatever was running."""

    def __init__(self, callback: PreemptionCheckpoint, signals: set[int]) -> None:
        self.callback = callback
        self.signals = signals
        self.earlier: dict[int, Any] = {}

    def install_after(self, install_lightnings: Callable[[], None]) -> None:
        self.earlier = {number: signal.getsignal(number) for number in self.signals}
        install_lightnings()
        for number in self.signals:
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.callback._received = self.callback._received or number
        if callable(earlier := self.earlier[number]):
            earlier(number, frame)


def request_preemption() -> bool:
    """From any thread, have the run save and stop as after a SIGTERM. False if no ``PreemptionCheckpoint`` listens."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, _Handler):
        return False
    if not handler.callback._received:
        os.kill(os.getpid(), signal.SIGTERM)
    return True


def _signals(trainer: Trainer) -> set[int]:
    return {signal.SIGTERM, signal.SIGUSR1, _requeue_signal(trainer) or signal.SIGTERM}


def _requeue_signal(trainer: Trainer) -> int | None:
    environment = cluster_environment(trainer)
    if isinstance(environment, either(SLURMEnvironment)) and environment.auto_requeue:
        return environment.requeue_signal
    return None
