"""Lightning's callbacks, where they take the weights for whole ones or each rank for a data-parallel one."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning import stock
from lightning_safety.compat.lightning.namespaces import matching
from lightning_safety.parallel.four_bit.averaging import sparing_packed
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.transforms.precision import keep_master_weights
from lightning_safety.parallel.wrapping import standing_in
from lightning_safety.strategies.stock.exception_saves import ExceptionSaves
from lightning_safety.strategies.stock.loggers import check_loggers, check_watchers


class StockCallbacks:
    """Steps in for the length of each run, and leaves the callbacks as it found them."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def start_run(self, trainer: Trainer) -> None:
        """Call before the callbacks' ``setup``."""
        self._trainer = trainer
        self._put_off: list[Callable[[], None]] = []
        self._exception_saves = self._undo.enter_context(ExceptionSaves(trainer))
        drop_outdated_averages(trainer)
        for averaging in stock.callbacks_of(trainer, "WeightAveraging", "StochasticWeightAveraging"):
            self._intercept(averaging, "setup", self._wait_for_shards)
        for averaging in stock.callbacks_of(trainer, "StochasticWeightAveraging"):
            self._intercept(averaging, "load_state_dict", partial(self._restore_averaging, averaging))
            self._intercept(averaging, "update_parameters", sparing_packed)
        for finetuning in stock.callbacks_of(trainer, "BaseFinetuning"):
            self._intercept(finetuning, "freeze_before_training", self._freeze_for_now)
            base = matching(finetuning, BaseFinetuning)  # on the class, which is where its methods look
            self._undo.callback(setattr, base, "filter_on_optimizer", vars(base)["filter_on_optimizer"])
            base.filter_on_optimizer = staticmethod(_not_yet_optimized)  # type: ignore[method-assign]
        for detection in stock.callbacks_of(trainer, "SpikeDetection"):
            # Its load_state_dict asks for this name, which it does not have.
            self._undo.enter_context(standing_in({(detection, "running"): detection.running_mean}))

    def after_sharding(self, session: Session) -> None:
        self._session = session
        check_loggers(self._trainer)
        if self._put_off:
            self._set_up_averaging()
        for monitor in stock.callbacks_of(self._trainer, "ThroughputMonitor"):
            # Lightning takes a precision plugin that it does not know for fp32.
            monitor.available_flops = get_available_flops(session.mesh.device, session.options.compute_dtype)
            for throughput in stock.throughputs(monitor):
                throughput.available_flops = monitor.available_flops
                self._intercept(throughput, "compute", self._count_batches_once)

    def start_training(self) -> None:
        check_watchers(self._trainer.lightning_module, self._session.mesh.hosts)
        self._exception_saves.start()

    def end_run(self) -> None:
        self._undo.close()

    def _intercept(self, owner: Any, method: str, around: Callable[..., Any]) -> None:
        self._undo.enter_context(intercepted(owner, method, around))

    def _wait_for_shards(self, setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The average begins as a deep copy. That of a sharded module is sharded too."""
        self._put_off.append(partial(setup, *args, **kwargs))

    def _set_up_averaging(self) -> None:
        module = self._trainer.lightning_module
        # WeightAveraging would call the module's own again, and warn that nothing is sharded.
        nothing_to_do: Any = MethodType(matching(module, LightningModule).configure_model, module)
        with standing_in({(module, "configure_model"): nothing_to_do}):
            while self._put_off:
                self._put_off.pop(0)()

    def _restore_averaging(self, averaging: Any, load: Callable[..., None], state: dict[str, Any]) -> None:
        load(state)
        if self._trainer.state.fn == TrainerFn.FITTING:
            stock.drop_replaced_scheduler(averaging, self._trainer)

    def _freeze_for_now(self, freeze: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trained = [parameter for parameter in self._trainer.lightning_module.parameters() if parameter.requires_grad]
        freeze(*args, **kwargs)
        keep_master_weights(parameter for parameter in trained if not parameter.requires_grad)

    def _count_batches_once(self, compute: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Each rank of a model-parallel group does a share of the group's work."""
        size = self._session.mesh.topology.model_parallel_size
        return {key: value / size if key.endswith(("_per_sec", "mfu")) else value for key, value in compute().items()}


def drop_outdated_averages(trainer: Trainer) -> None:
    """``fit`` leaves the average in the module, and in the callback a copy that validation and checkpoints still use.

    That copy is of another model once an adapter has been unloaded.
    """
    for averaging in stock.callbacks_of(trainer, "WeightAveraging"):
        if (average := stock.average_of(averaging)) is not None and _names(average) != _names(trainer.lightning_module):
            stock.drop_average(averaging)


def _names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(remove_duplicate=False)]


def _not_yet_optimized(optimizer: Optimizer, params: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Lightning's own compares the values of every pair: a collective each, and an error across two meshes."""
    held, given = {weight for group in optimizer.param_groups for weight in group["params"]}, list(params)
    if not held.isdisjoint(given):
        rank_zero_warn(
            "Some of the parameters to be unfrozen are in the optimizer already, so they keep their group and its "
            "learning rate. In configure_optimizers, pass only the parameters that require gradients."
        )
    return [parameter for parameter in given if parameter not in held]
