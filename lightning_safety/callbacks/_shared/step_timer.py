"""Where one rank's time goes in Lightning's training loop."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop.steps import around_fetch, interruptions
from lightning_safety.measure.timing import Arrivals, Stopwatch


class StepTimer:
    """Times the steps after the first, which compiles, allocates and starts the loader. Only ``take`` waits."""

    def __init__(self, trainer: Trainer, until_the_end: ExitStack) -> None:
        self._device = trainer.strategy.root_device
        self._models = list(trainer.lightning_module.children()) if trainer.world_size > 1 else []
        self._stopwatch: Stopwatch | None = None
        self._arrivals = Arrivals(self._device)
        self._steps, self._waiting, self._asked_at = 0, 0.0, 0.0
        self._awaits_forward = False
        self._forward_hooks = until_the_end.enter_context(ExitStack())
        before_fetch, after_fetch = around_fetch(trainer)
        until_the_end.enter_context(intercepted(*before_fetch, self._fetch_begins))
        until_the_end.enter_context(intercepted(*after_fetch, self._fetch_ends))
        # Not ``on_before_backward``: by then, a strategy may have made the ranks wait for each other.
        until_the_end.enter_context(intercepted(trainer.strategy, "backward", self._backward))
        for method in interruptions(trainer):
            until_the_end.enter_context(intercepted(*method, self._interruption))

    @property
    def is_warm(self) -> bool:
        return self._stopwatch is not None

    def batch_arrived(self) -> None:
        self._arrivals.reach("batch")
        # A sharded model makes the ranks meet as soon as it is called. The hooks last for one forward, so that a model
        # that is copied or pickled never carries them.
        self._forward_hooks.close()
        self._awaits_forward = True
        for model in self._models if self.is_warm else []:
            self._forward_hooks.enter_context(model.register_forward_pre_hook(self._forward_begins, prepend=True))

    def batch_ended(self, is_step: bool) -> None:
        self._forward_hooks.close()
        if is_step:
            self._arrivals.reach("end")
            self._steps += self.is_warm

    def step_ended(self) -> None:
        self._stopwatch = self._stopwatch or Stopwatch(self._device)

    def ranks_have_met(self) -> None:
        if self.is_warm:
            self._arrivals.start()

    def take(self) -> dict[str, float]:
        """The steps since the last call, their seconds, those spent waiting for the loader, and the arrivals."""
        seconds = self._stopwatch.lap() if self._stopwatch else 0.0
        taken = {"steps": self._steps, "seconds": seconds, "waiting": self._waiting, **self._arrivals.take()}
        self._steps, self._waiting = 0, 0.0
        return taken

    def _forward_begins(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._awaits_forward:
            self._awaits_forward = False
            self._arrivals.reach("forward")

    def _backward(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._forward_hooks.close()
        self._arrivals.reach("backward")
        return method(*args, **kwargs)

    def _fetch_begins(self, method: Callable[[], None]) -> None:
        method()
        self._asked_at = time.perf_counter()

    def _fetch_ends(self, method: Callable[[], None]) -> None:
        if self.is_warm:
            self._waiting += time.perf_counter() - self._asked_at
        self._arrivals.reach("fetched")
        method()

    def _interruption(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._arrivals.cancel()
        with self._stopwatch.paused() if self._stopwatch else nullcontext():
            return method(*args, **kwargs)
