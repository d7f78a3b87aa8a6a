"""Callbacks that time a run and find its peak memory, the same way for every contender."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import lightning as L
import torch
from torch.profiler import ProfilerActivity, profile

from lightning_safety.compat.torch import distributed as torch_collectives


def keep_tensors_from_gloo() -> None:
    """Make the profiler's count true in a split layout: it misses what gloo's threads are the last to let go of.

    From here on gloo works on copies, which are made in a thread that the profiler does not watch.
    """
    unwatched = ThreadPoolExecutor(1)

    def on_copies(collective: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: Any) -> torch.Tensor:
        return unwatched.submit(lambda: collective(tensor.detach().clone(), *args)).result().clone()

    for name in ("all_gather", "all_reduce", "all_to_all", "reduce_scatter"):
        setattr(torch_collectives, name, partial(on_copies, getattr(torch_collectives, name)))


class Stopwatch(L.Callback):
    """Times all steps after the warm-up as one stretch, so that it adds no wait for the device to them."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.global_step not in (self.warm_up, trainer.max_steps):
            return
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        if trainer.global_step == self.warm_up:
            self._start = time.perf_counter()
        else:
            self.seconds_per_step = (time.perf_counter() - self._start) / (trainer.max_steps - self.warm_up)
            self.loss = float(outputs["loss"])


class PeakMemory(L.Callback):
    """The most bytes that this rank's tensors held in one step: ``peak``, and ``rise`` over the step's start."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step + 1 != self.step:
            return
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._held = torch.cuda.memory_allocated()
            return
        # The profiler sees only what is allocated while it runs, so the gradients must not be freed under it.
        module.zero_grad()
        states = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
        self._held = sum(getattr(x, "to_local", x.detach)().nbytes for x in (*module.parameters(), *states))
        self._profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self._profile.start()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step != self.step:
            return
        if module.device.type == "cuda":
            self.rise = torch.cuda.max_memory_allocated() - self._held
        else:
            self._profile.stop()
            events = [event for event in self._profile.profiler.kineto_results.events() if event.name() == "[memory]"]
            self.rise = max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
        self.peak = self._held + self.rise
