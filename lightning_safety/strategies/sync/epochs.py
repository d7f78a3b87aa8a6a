"""Training data of uneven length: the epoch ends on all ranks when the first one runs out."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop.fetching import Fetched, Fetcher, TrainingLoop, step_fetches
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import ranks_by
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import seeded
from lightning_safety.distributed.steady_state import Routine
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, checksum, urgent_check

_NONE, _LAST, _MORE = range(3)  # what a rank has fetched
_COUNTED_BATCHES, _COUNTING_SECONDS = 1000, 5  # the rest of a stream is read to be counted, but it may have no end


class EvenEpochs:
    """Loaders with a length are cut to the shortest, so that schedules see the true number of steps.

    A stream has no length that can be trusted, so the ranks say before each batch whether they have one.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, undo: ExitStack) -> None:
        self._trainer, self._mesh, self._loop = trainer, mesh, TrainingLoop(trainer)
        self._is_streaming = self._has_reported = False
        undo.enter_context(intercepted(*self._loop.limits_are_known, self._cut_to_shortest))
        undo.enter_context(intercepted(*self._loop.batch, self._advance))

    def _cut_to_shortest(self, go_on: Callable[[], None]) -> None:
        loaders = self._loop.loaders
        own_limits, hosts = loaders.limits, self._mesh.hosts
        digest = checksum(ascii(own_limits))
        highest, lowest, is_streaming = hosts.reduce(
            np.array([digest, -digest, any(map(_is_stream, loaders.flattened))])
        )
        self._is_streaming = bool(is_streaming)
        limits = [own_limits] if highest == -lowest else hosts.gather(own_limits)
        loaders.limits = [min(of_loader) for of_loader in zip(*limits, strict=True)]
        shortest = max(loaders.limits)
        if longer := {rank: str(max(own) - shortest) for rank, own in enumerate(limits) if max(own) > shortest}:
            self._report(shortest, longer)
        go_on()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        advance(Fetcher(fetcher, self._agree) if self._is_streaming and not step_fetches(self._trainer) else fetcher)

    def _agree(self, fetcher: Fetcher) -> Fetched:
        fetched = fetcher.fetch()
        own = _NONE if fetched is None else _LAST if fetcher.stock.done else _MORE
        message, when = Message(Phase.FETCH, payload=own), f" at step {self._trainer.global_step}"
        replies = urgent_check(self._mesh, Routine.FETCH, message, when)
        least = replies.lowest.payload
        if replies.differ("payload") and not self._has_reported:
            left = self._count_rest(fetcher, int(least == _NONE)) if own > least else ""
            longer = {rank: count for rank, count in enumerate(self._mesh.hosts.gather(left)) if count}
            self._report(self._loop.batches_begun + (least == _LAST), longer)
        fetcher.done = fetcher.stock.done = least != _MORE
        if fetched is None or least == _NONE:
            raise StopIteration
        return fetched

    def _count_rest(self, fetcher: Fetcher, count: int) -> str:
        deadline = time.monotonic() + _COUNTING_SECONDS
        with seeded(0, self._mesh.device):  # the run's own random numbers must not depend on how far this gets
            while count < _COUNTED_BATCHES and time.monotonic() < deadline:
                if fetcher.fetch() is None:
                    return str(count)
                count += 1
        return f"{count} or more"

    def _report(self, batches: float, longer: Mapping[int, str]) -> None:
        shortest = name_ranks([rank for rank in range(self._mesh.hosts.size) if rank not in longer])
        if not batches:
            raise RanksOutOfStep(
                f"The ranks are out of step: {shortest} ran out of training batches before the first step of epoch "
                f"{self._trainer.current_epoch}. Split the data into at least as many parts as there are data-parallel "
                "ranks, by trainer.distributed_sampler_kwargs."
            )
        if self._has_reported or math.isinf(batches):
            return
        self._has_reported, ranks = True, list(longer)
        counts = ranks_by(longer.values())
        left = "; ".join(f"{count} on {name_ranks([ranks[at] for at in places])}" for count, places in counts.items())
        rank_zero_warn(
            f"The training data of {shortest} ends after batch {batches}, so the epoch ends there on all ranks. "
            f"Batches left out: {left}. Later epochs end alike; shuffle in each, so that other rows are left out."
        )


def _is_stream(loader: object) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
