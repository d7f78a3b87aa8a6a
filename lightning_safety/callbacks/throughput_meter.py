"""How fast the whole job trains."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_safety.callbacks._shared.monitor import UNKNOWN, Monitor, Step, require_positive
from lightning_safety.callbacks._shared.records.journal import journal
from lightning_safety.callbacks._shared.reports import RankReport, Reports
from lightning_safety.callbacks._shared.step_timer import StepTimer
from lightning_safety.compat.lightning.loop.fetching import step_fetches
from lightning_safety.compat.lightning.loop.steps import is_accumulating, steps_left
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.measure import peaks
from lightning_safety.measure.flops import FlopModel, flop_model
from lightning_safety.measure.timing import Arrivals
from lightning_safety.measure.tokens import count_samples, find_rows
from lightning_safety.measure.work import Batch, Tally, Work

UNSEEN = Batch(None, [])


class ThroughputMeter(Monitor):
    """Logs the speed of the whole job, without padding, and with ranks that share a batch counted once.

    ================================================  ==========================================================
    ``throughput/``
    ================================================  ==========================================================
    ``tokens``, ``samples``                           totals, kept over a resume
    ``tokens_per_sec``, ``samples_per_sec``           since the last logged step, as are all below
    ``tokens_per_sec_per_device``, ``step_time_sec``  the first step, validation and saving are not counted
    ``data_wait_fraction``                            the worst rank's share of time spent waiting for its loader
    ``padding_fraction``                              the share of the batches that was padding
    ``tflops_per_device``, ``mfu``                    the model's useful work, and its share of the 16-bit peak
    ``slowest_rank``, ``eta_sec``                     the rank that others wait for, and the training time left
    ``goodput``                                       the share of all attempts' wall time in steps that were kept
    ================================================  ==========================================================

    Args:
        count_tokens: Gives the real tokens in a batch where they are not found. It may return a tensor.
        flops_per_token: Forward and backward together, for a model whose FLOPs do not follow from a config.
        peak_tflops: One device's peak, for a device that is not in our table.

    >>> trainer = Trainer(callbacks=[ThroughputMeter(count_tokens=lambda batch: batch["lengths"].sum())])
    """

    def __init__(
        self,
        count_tokens: Callable[[Any], int | Tensor] | None = None,
        *,
        flops_per_token: float | None = None,
        peak_tflops: float | None = None,
    ) -> None:
        super().__init__()
        if count_tokens is not None and not callable(count_tokens):
            raise ValueError(f"count_tokens must be a function of the batch or None, not {count_tokens!r}.")
        require_positive("flops_per_token", flops_per_token)
        require_positive("peak_tflops", peak_tflops)
        self.count_tokens = count_tokens
        self.flops_per_token = flops_per_token
        self.peak_tflops = peak_tflops

    @override
    def _forget(self) -> None:
        self._totals = {"tokens": 0.0, "samples": 0.0}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"version": self._state_version, **self._totals}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._totals = {name: state_dict[name] for name in self._totals}

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # The ranks have not added up the batches since the last logged step. All of them are here, unlike in
        # ``state_dict``, which anyone may call.
        if self._hosts is not None:
            self._add_to_totals(*Reports.share(self._hosts, [vars(self._take_uncounted())]))
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    @override
    def _begin(self, trainer: Trainer) -> None:
        self._timer = StepTimer(trainer, self._until_the_end)
        self._until_the_end.callback(delattr, self, "_timer")
        self._batch, self._warm_up, self._tally = UNSEEN, Tally(), Tally()
        self._timed = self._all_timed = Work()
        self._all_steps, self._all_seconds, self._all_waiting = 0, 0.0, 0.0
        self._devices, self._goodput = trainer.world_size, UNKNOWN
        sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        sharing = trainer.world_size // sampling.get("num_replicas", trainer.world_size)
        self._counts = trainer.global_rank % sharing == 0  # for the ranks that share its batches, which are neighbours
        self._peak = self.peak_tflops or self._known_peak(trainer.strategy.root_device)
        self._meets_after_forward = self._control is not None
        self._sees_batches = not step_fetches(trainer)
        if not self._sees_batches:
            self._explain("tokens and samples", "training_step takes dataloader_iter, so callbacks see no batches.")
        self._study_model(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._study_model(trainer)  # fine-tuning schedules unfreeze weights between epochs

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._timer.batch_arrived()
        # Noted now, since a step may take its batch apart.
        self._batch = self._note(batch) if self._sees_batches else UNSEEN

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._meets_after_forward:
            self._timer.ranks_have_met()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts and (batch is not None or not self._sees_batches):  # a loader's None is passed over
            (self._tally if self._timer.is_warm else self._warm_up).add(self._batch)
        self._batch = UNSEEN
        self._timer.batch_ended(is_step=not is_accumulating(trainer))
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    @override
    def _is_due(self, step: Step) -> bool:
        return False

    @override
    def _report(self, step: Step) -> RankReport:
        if not (step.is_logged or step.is_final):
            return {}
        uncounted = self._take_uncounted()
        timed, self._timed = self._timed, Work()
        work = vars(uncounted) | {f"timed_{name}": value for name, value in vars(timed).items()}
        return self._timer.take() | work | {"goodput": journal(step.trainer).goodput()}

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        self._timer.step_ended()
        if step.is_shared or not self._meets_after_forward:
            self._timer.ranks_have_met()
        if not reports:
            return
        self._add_to_totals(reports)
        self._goodput = reports.highest("goodput")  # which only rank 0 knows
        metrics = self._totals | {"goodput": self._goodput}
        if steps := int(reports.highest("steps")):
            work = Work(*(reports.total(f"timed_{name}") for name in vars(Work())))
            seconds, waiting = reports.highest("seconds"), reports.highest("waiting")
            metrics |= self._rates(work, steps, seconds, waiting)
            lag, point = max((reports.highest(point) - reports.lowest(point), point) for point in Arrivals.POINTS)
            metrics["slowest_rank"] = reports.highest_rank(point)
            journal(step.trainer).add(step.number, {"throughput/slowest_rank_lag_sec": lag}, is_thinned=True)
            metrics["eta_sec"] = steps_left(step.trainer) * seconds / steps
            self._all_timed += work
            self._all_steps += steps
            self._all_seconds += seconds
            self._all_waiting += waiting
            unit = "tokens" if math.isfinite(work.tokens) else "samples"
            if math.isfinite(rate := metrics[f"{unit}_per_sec"]):
                step.trainer.progress_bar_metrics[f"{unit}/s"] = rate
        step.metrics |= {f"throughput/{key}": value for key, value in metrics.items()}

    @override
    def _summary(self) -> str | None:
        figures = {name: total for name, total in self._totals.items() if total} | {"goodput": self._goodput}
        if self._all_steps:
            figures |= self._rates(self._all_timed, self._all_steps, self._all_seconds, self._all_waiting)
        wording = {
            "tokens": "{:,.0f} tokens",
            "samples": "{:,.0f} samples",
            "tokens_per_sec": "{:,.0f} tokens/s",
            "step_time_sec": "{:.3g} s a step",
            "mfu": "MFU {:.1%}",
            "padding_fraction": "{:.0%} padding",
            "data_wait_fraction": "{:.0%} of the time waiting for data",
            "goodput": "goodput {:.0%}",
        }
        parts = [text.format(figures[key]) for key, text in wording.items() if math.isfinite(figures.get(key, UNKNOWN))]
        return f"Throughput: {', '.join(parts)}" if parts else None

    def _rates(self, work: Work, steps: int, seconds: float, waiting: float) -> dict[str, float]:
        flops = work.flops if self.flops_per_token is None else work.tokens * self.flops_per_token
        tflops = flops / seconds / self._devices / 1e12
        return {
            "tokens_per_sec": work.tokens / seconds,
            "tokens_per_sec_per_device": work.tokens / seconds / self._devices,
            "samples_per_sec": work.samples / seconds,
            "step_time_sec": seconds / steps,
            "data_wait_fraction": min(1.0, waiting / seconds),
            "padding_fraction": 1 - work.tokens / work.padded_tokens if work.padded_tokens else UNKNOWN,
            "tflops_per_device": tflops,
            "mfu": tflops / self._peak,
        }

    def _add_to_totals(self, reports: Reports) -> None:
        self._totals = {name: total + reports.total(name) for name, total in self._totals.items()}
        if math.isnan(self._totals["tokens"]):
            self._explain("tokens", "a batch had no input_ids. If it has tokens, pass count_tokens=.")
        if math.isnan(self._totals["samples"]):
            self._explain("samples", "a batch had no tensor whose rows are plainly its samples.")

    def _take_uncounted(self) -> Work:
        """This rank's work that is not in the totals yet."""
        timed = self._tally.take()
        self._timed += timed
        return self._warm_up.take() + timed

    def _note(self, batch: Any) -> Batch:
        given = None if self.count_tokens is None else self._ask(self.count_tokens, batch)
        flops_of = None if self._flops is None else self._flops.of
        return Batch(count_samples(batch), find_rows(batch, self._pad_token_id), given, flops_of)

    def _ask(self, count_tokens: Callable[[Any], int | Tensor], batch: Any) -> Any:
        try:
            tokens = count_tokens(batch)
            return tokens.detach().reshape(()).long() if isinstance(tokens, Tensor) else int(tokens)
        except Exception as error:  # a figure is not worth the run
            self._explain("tokens", f"count_tokens did not give one number ({error!r}).")
            return UNKNOWN

    def _study_model(self, trainer: Trainer) -> None:
        configs = [model.config for model in find_models(trainer.lightning_module)]
        self._pad_token_id = getattr(configs[0].get_text_config(), "pad_token_id", None) if configs else None
        self._flops: FlopModel | None = None
        if self.flops_per_token is None:
            try:
                self._flops = flop_model(trainer.model or trainer.lightning_module)
            except LookupError as error:
                self._explain("TFLOP/s and MFU", f"{error}. Pass flops_per_token= to get them.")

    def _known_peak(self, device: torch.device) -> float:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
        if (peak := peaks.peak_tflops(name)) is None:
            self._explain("MFU", f"the peak speed of {name} is not known. Pass peak_tflops= to get it.")
        return peak or UNKNOWN
