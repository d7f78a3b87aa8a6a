"""What ``self.log`` has collected, with the syncing taken out of Lightning's hands."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric, _Sync
from torch import Tensor
from torchmetrics import Metric

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.namespaces import matching

METRIC = "torchmetrics"


class Entry(NamedTuple):
    """A logged key, as one rank describes it to the others."""

    name: str
    reduction: str  # "mean", "sum", "min", "max" or METRIC
    options: Any


class Results:
    """The running loop's values: those of the step while a batch is under way, and otherwise those of the epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fresh: set[str] = set()

    @contextmanager
    def held_back(self, before_read: Callable[[], None]) -> Iterator[None]:
        """Within the block, ``sync_dist=True`` starts no collective, and leaves the value pending."""

        def read(metrics: Callable[[bool], Any], on_step: bool) -> Any:
            if not self._trainer.interrupted:  # the other ranks may be gone
                before_read()
            return metrics(on_step)

        trainer, training = self._trainer, self._trainer.fit_loop.epoch_loop
        with ExitStack() as stack:
            for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
                stack.enter_context(intercepted(loop._results, "update_metrics", self._update))
                stack.enter_context(intercepted(loop._results, "metrics", read))
                if loop is not training:
                    stack.enter_context(intercepted(loop._results, "log", self._log_for_all_ranks))
            yield

    @property
    def on_step(self) -> bool:
        return self._trainer._logger_connector._first_loop_iter is not None

    def pending(self) -> dict[str, Entry]:
        """The keys whose values have yet to be synced."""
        return {
            key: Entry(result.meta.name, _reduction(result), result.meta)
            for key, result in self._trainer._results.valid_items()
            if (key in self._fresh if self.on_step else _awaits_epoch_sync(result))
        }

    @staticmethod
    def portable(entry: Entry) -> Entry:
        return entry._replace(options=replace(entry.options, _sync=None))

    def adopt(self, key: str, entry: Entry) -> bool:
        """Make room for a key that only other ranks have logged. Returns whether this rank can join its sync."""
        results, options = self._trainer._results, replace(entry.options)
        if key not in results:
            strategy, is_tensor = self._trainer.strategy, entry.reduction != METRIC
            options.sync = matching(self._trainer, _Sync)(fn=strategy.reduce, _should=is_tensor)
            results[key] = matching(self._trainer, _ResultMetric)(options, is_tensor).to(strategy.root_device)
        if entry.reduction == METRIC:
            metric = dict(self._trainer.lightning_module.named_modules()).get(options.metric_attribute)
            if not isinstance(metric, Metric) or metric._computed is not None:
                return False
            results[key].value, results[key]._computed = metric, None  # a reset keeps the last run's result
        results[key].has_reset = False
        return True

    def share(self, key: str) -> Tensor:
        """This rank's value and its weight, which is 0 if it has logged none. A mean's value comes times its weight."""
        result, device = self._trainer._results[key], self._trainer.strategy.root_device
        if not result._update_count or (self.on_step and key not in self._fresh):
            return torch.zeros(2, dtype=torch.float64, device=device)
        value = result._forward_cache if self.on_step else result.value
        by_rows = result.meta.is_mean_reduction and not self.on_step
        weight = result.cumulated_batch_size if by_rows else torch.ones_like(value)
        return torch.stack([part.detach().to(device, torch.float64) for part in (value, weight)])

    def set(self, key: str, value: Tensor) -> None:
        result = self._trainer._results[key]
        setattr(result, "_forward_cache" if self.on_step else "_computed", value.to(result.value.dtype))
        self._fresh.discard(key)

    def compute(self, key: str) -> None:
        """Have a torchmetrics object sync itself."""
        self._trainer._results[key].compute()

    def _log_for_all_ranks(self, log: Callable[..., None], *args: Any, **options: Any) -> None:
        """What an evaluation's batches add up to is the result of all ranks' rows, with or without ``sync_dist``."""
        if self.on_step and options["on_epoch"] and not options["rank_zero_only"]:
            options["sync_dist"] = True
        log(*args, **options)

    def _update(self, update: Callable[..., None], key: str, *args: Any) -> None:
        result = self._trainer._results[key]
        if result.is_tensor and _is_for_all_ranks(result):
            result.meta.sync._fn = _Sync.no_op
            if result.meta.on_step:
                self._fresh.add(key)
        update(key, *args)


def _reduction(result: Any) -> str:
    return result.meta.sync.op if result.is_tensor else METRIC


def _is_for_all_ranks(result: Any) -> bool:
    if result.is_tensor:
        return result.meta.sync.should and not result.meta.sync.rank_zero_only and result.meta.sync.group is None
    return result.value.sync_on_compute and result.value.process_group is None and result.value._computed is None


def _awaits_epoch_sync(result: Any) -> bool:
    return result.meta.on_epoch and result._computed is None and _is_for_all_ranks(result)
