"""Evaluation in which each row counts once.

The rows that ``DistributedSampler`` repeats are left out, and streams are read to their ends. A rank that has no batch
in a round is *idle*: it runs no hook, and only lends its shards to the others. That cannot serve a step that makes
collectives of its own, so such a step keeps the repeated rows, after a warning.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import fetching
from lightning_safety.compat.lightning.loop.fetching import EvaluationLoop, Fetched, Fetcher
from lightning_safety.compat.torch import loaders
from lightning_safety.compat.torch.distributed import default_collectives_begun
from lightning_safety.compat.torchmetrics import sync_uneven_lists
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import seeded
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, sync_check
from lightning_safety.strategies.collectives import Collectives

_IDLE = object()
_NO_LOADER = 2**30
_OWN_COLLECTIVES = "the step or its hooks need all ranks, as self.all_gather and merge_adapter do"


class EachRowOnce:
    def __init__(
        self, trainer: Trainer, mesh: Mesh, idle_step: Callable[[], None], collectives: Collectives, undo: ExitStack
    ) -> None:
        self._trainer, self._mesh, self._idle_step, self._collectives = trainer, mesh, idle_step, collectives
        self._until_the_end = ExitStack()
        self._unrepeated: dict[int, tuple[Any, loaders.Unrepeated, int]] = {}  # by index: loader, sampler, repeats
        self._at_batch_start: int | None = None
        self._needs_all_ranks = self._has_warned = False  # judged by the last batch that this rank ran
        self._held: Fetched | None = None
        self._round = Fetched(None, -1, -1)
        sync_uneven_lists()
        undo.enter_context(intercepted(*fetching.choice_of_sampler(trainer), _without_warning))
        undo.enter_context(intercepted(*fetching.end_of_batch(trainer), self._end_batch))
        for loop in EvaluationLoop.all_of(trainer):
            undo.enter_context(intercepted(*loop.run, self._run))
            undo.enter_context(intercepted(*loop.start, partial(self._start, loop)))
            undo.enter_context(intercepted(*loop.batch, partial(self._batch, loop)))

    def _run(self, run: Callable[[], Any]) -> Any:
        with self._until_the_end:
            return run()

    def _start(self, loop: EvaluationLoop, make_fetcher: Callable[[], None]) -> None:
        self._unrepeated, self._held, self._round = {}, None, Fetched(None, -1, -1)
        for index, loader in enumerate(loop.loaders):
            if not (repeats := loaders.repeated_rows(loader)):
                continue
            if loop.takes_loaders_in_turn and loaders.can_drop_repeats(loader):
                sampler = self._until_the_end.enter_context(loaders.without_repeats(loader))
                self._unrepeated[index], self._collectives.rows_are_uneven = (loader, sampler, repeats), True
            else:
                self._warn(repeats, "a sampler of your own, a CombinedLoader or dataloader_iter makes the batches")
        make_fetcher()
        if not fetching.step_fetches(self._trainer):
            self._until_the_end.callback(setattr, loop, "fetcher", loop.fetcher)
            loop.fetcher = Fetcher(loop.fetcher, self._next_round)

    def _next_round(self, fetcher: Fetcher) -> Fetched:
        """All ranks stay with a loader until none of them has a batch of it left."""
        own = self._held = self._held or fetcher.fetch()
        message = Message(Phase.FETCH, payload=own.loader if own else _NO_LOADER, settings=self._needs_all_ranks)
        replies = sync_check(self._mesh, message)
        self._collectives.has_idle_ranks = False
        if (loader := replies.lowest.payload) == _NO_LOADER:
            fetcher.done = True
            raise StopIteration
        self._round = Fetched(_IDLE, self._round.number + 1 if loader == self._round.loader else 0, loader)
        everyone = replies.by_rank("payload") if replies.differ("payload") else []
        idle = [rank for rank, theirs in enumerate(everyone) if theirs != loader]
        if own and own.loader == loader:
            self._round, self._held = own, None
        fetcher.done = fetcher.stock.done and not self._held
        if replies.highest.settings:
            return self._with_all_ranks(idle)
        self._collectives.has_idle_ranks = bool(idle)
        self._collectives.rows_are_uneven |= bool(idle)
        return self._round

    def _with_all_ranks(self, idle: list[int]) -> Fetched:
        loader, sampler, repeats = self._unrepeated.get(self._round.loader, ((), None, 0))
        if sampler is not None and self._round.number == len(loader) - 1:
            self._warn(repeats, _OWN_COLLECTIVES)
            if loaders.own_rows(sampler.sampler) < len(sampler):
                with seeded(0, self._mesh.device):
                    return self._round._replace(batch=loaders.last_padded_batch(loader, sampler))
        elif idle:
            raise RanksOutOfStep(
                f"The ranks are out of step: {name_ranks(idle)} ran out of evaluation batches, but {_OWN_COLLECTIVES}. "
                "Collect results with torchmetrics or at the epoch's end, or give every rank equally many batches."
            )
        return self._round

    def _batch(
        self, loop: EvaluationLoop, run: Callable[..., None], batch: Any, index: int, loader: int, *more: Any
    ) -> None:
        if batch is _IDLE:
            with loop.batch_without_hooks(loader):
                self._idle_step()
        else:
            self._at_batch_start = self._own_collectives()
            run(batch, index, loader, *more)

    def _end_batch(self, sync_logged_values: Callable[[], None]) -> None:
        if self._at_batch_start is not None:
            self._needs_all_ranks, self._at_batch_start = self._own_collectives() > self._at_batch_start, None
        sync_logged_values()

    def _own_collectives(self) -> int:
        """FSDP and the model's collectives have groups of their own, so those of the default group are the user's."""
        return default_collectives_begun() + self._mesh.checks[Phase.CALL]

    def _warn(self, repeats: int, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"Evaluation counts {repeats} of its rows twice, to give all ranks equally many, because {reason}. For "
                "the metrics of one process, use a plain DataLoader, and collect results with self.log or torchmetrics."
            )


def _without_warning(choose_sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", fetching.REPEATS_ROWS)
        return choose_sampler(*args, **kwargs)
