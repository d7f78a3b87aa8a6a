"""Whether a mixture of experts still uses its experts."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_safety.callbacks._routers.listening import Router, find_routers
from lightning_safety.callbacks._routers.tally import Tally
from lightning_safety.callbacks._shared.monitor import Monitor, Reports, Step
from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.callbacks._shared.records.journal import journal
from lightning_safety.measure.expert_load import ExpertLoad

RECORD_GROWTH = 1.25


class RouterMonitor(Monitor):
    """Logs how evenly the routers of a mixture of experts spread their tokens, and warns once if one collapses.

    ========================  ===============================================================================
    ``moe/``
    ========================  ===============================================================================
    ``max_load``              the busiest expert's tokens over an even share, in the worst layer
    ``dead_fraction``         the share of experts that got no token, in the worst layer
    ``max_load/<block>``      the first of these for each block
    ========================  ===============================================================================

    Each counts the real tokens of the whole job's training batches since the last logged step. On a dense model the
    callback does nothing.

    >>> trainer = Trainer(callbacks=[RouterMonitor()])
    """

    _tally: Tally | None = None

    @override
    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen(trainer)  # a graph that is compiled without the hooks would be compiled again

    @override
    def _begin(self, trainer: Trainer) -> None:
        self._unjudged: dict[Router, ExpertLoad] = {}
        self._unrecorded: dict[Router, ExpertLoad] = {}
        self._next_record = 0.0
        self._collapsed: set[str] = set()
        self._listen(trainer)

    def _listen(self, trainer: Trainer) -> None:
        if self._tally is None and (routers := list(find_routers(trainer.lightning_module))):
            control, sampling = step_control(trainer), getattr(trainer.strategy, "distributed_sampler_kwargs", None)
            sharing = trainer.world_size // (sampling or {}).get("num_replicas", trainer.world_size)
            counts = control is not None or trainer.global_rank % sharing == 0  # a group's ranks are neighbours
            self._tally = Tally(routers, control, counts, self._until_the_end)
            self._until_the_end.callback(self._let_go)

    def _let_go(self) -> None:
        self._tally, self._unjudged, self._unrecorded = None, {}, {}

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._tally is not None:
            self._tally.start(batch)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._tally is not None:
            self._tally.stop()
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    @override
    def _is_due(self, step: Step) -> bool:
        return False

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        if self._tally is None or not (step.is_logged or step.is_final):
            return
        assert self._hosts is not None
        loads = self._tally.take(self._hosts)
        for router, load in loads.items():
            busiest = load.loads.max()
            figures = {"max_load": busiest, "dead_fraction": load.dead_fraction, f"max_load/{router.block}": busiest}
            for key, value in figures.items():
                step.metrics[f"moe/{key}"] = max(value, step.metrics.get(f"moe/{key}", 0))
            self._judge(router, load, step)
        self._record(loads, step)

    @override
    def _summary(self) -> str | None:
        if not self._collapsed:
            return None
        first, *others = sorted(self._collapsed)
        return f"Routers: collapsed in {first}" + f" and {len(others)} more" * bool(others)

    def _record(self, loads: dict[Router, ExpertLoad], step: Step) -> None:
        """Every expert's load, for the run's report. There are thousands, so the intervals grow with the run."""
        for router, load in loads.items():
            self._unrecorded[router] = self._unrecorded[router] + load if router in self._unrecorded else load
        if self._unrecorded and (step.is_final or step.number >= self._next_record):
            by_block = {router.block: load.loads.round(2).tolist() for router, load in self._unrecorded.items()}
            journal(step.trainer).event("expert_loads", step.number, loads=by_block)
            self._unrecorded, self._next_record = {}, step.number * RECORD_GROWTH

    def _judge(self, router: Router, load: ExpertLoad, step: Step) -> None:
        if router in self._unjudged:
            load += self._unjudged.pop(router)
        if not load.is_enough_to_judge:
            self._unjudged[router] = load
        elif collapse := load.collapse():
            self._collapsed.add(router.block)
            self._warn_once(
                step,
                "collapse",
                f"The routing of {router.block} has collapsed by step {step.number}: {collapse}. Idle experts get no "
                "gradient, so it seldom recovers. Train with the balance loss, by calling the model with "
                "output_router_logits=True in training_step, or raise its router_aux_loss_coef. Or lower the router's "
                "learning rate, or freeze it. moe/max_load/<block> shows every layer.",
            )
