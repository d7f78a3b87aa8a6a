"""Finding weights that are no longer finite, and keeping them out of checkpoints, under any strategy."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_safety.callbacks._shared.stopping import RunStopped, Stop
from lightning_safety.compat.lightning.checkpoints import forget_failed_saves
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.compat.torch.sharding.gradients import unwrapped_name
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.measure.finite import find_non_finite

ALL_FINITE = -1


class WeightGuard:
    """Looks at this rank's part of the weights that are trained. Nothing here is collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._began_finite: dict[int, bool] = {}  # an infinity that a weight starts with is meant, as in a mask
        self._has_stopped = False

    def batch_begins(self) -> None:
        # Callbacks may unfreeze more at any time.
        new = {id(weight): weight for weight in self._weights() if id(weight) not in self._began_finite}
        self._began_finite |= dict.fromkeys(new, True) | dict.fromkeys(find_non_finite(new), False)

    def first_bad(self) -> int:
        """The position of the first bad weight, or ``ALL_FINITE``. This reads them all, with one wait."""
        weights = self._weights()
        for position, kind in find_non_finite(dict(enumerate(weights))).items():
            if kind == "NaN" or self._began_finite.get(id(weights[position]), True):
                return position
        return ALL_FINITE

    def verdict(self, first_bad: list[float]) -> Stop | None:
        """The stop that all ranks' ``first_bad()`` call for."""
        found = {rank: int(position) for rank, position in enumerate(first_bad) if position != ALL_FINITE}
        if not found:
            return None
        self._has_stopped = True
        weight = self._weights()[min(found.values())]
        names = (unwrapped_name(name) for name, p in self._trainer.lightning_module.named_parameters() if p is weight)
        rates = (float(group.get("lr") or 0) for o in self._trainer.optimizers for group in o.param_groups)
        remedy = next(
            (f"The learning rate is {rate}: correct it or its schedule" for rate in rates if not math.isfinite(rate)),
            "Check the learning rate, the optimizer's eps (1e-8 is 0 in fp16), the weights that the run began with, "
            "and code that writes to weights or gradients",
        )
        message = (
            f"Stopped at global step {self._trainer.global_step}: the weights are non-finite on "
            f"{name_ranks(list(found))}, first in {next(names, 'a parameter outside the module')}. They were not "
            f"saved, and earlier checkpoints are intact. {remedy}, and resume from a checkpoint."
        )
        return Stop("non_finite", list(found), message, save=False)

    def cancel_saves_on_exception(self) -> None:
        """Any error may be the work of bad weights, such as a module's own complaint about its loss."""
        savers = [
            saver
            for saver in self._trainer.checkpoint_callbacks
            if isinstance(saver, either(OnExceptionCheckpoint)) or getattr(saver, "save_on_exception", False)
        ]
        if savers and (self._has_stopped or self.first_bad() != ALL_FINITE):
            for saver in savers:  # their hooks come next, and this stands in for one call
                vars(saver)["on_exception"] = lambda *_, saver=saver: delattr(saver, "on_exception")

    def _weights(self) -> list[Tensor]:
        """From the optimizers, since FSDP may show stand-ins in the module."""
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return [
            weight for group in groups for weight in group["params"] if weight.requires_grad and not is_lazy(weight)
        ]


forget_failed_saves(lambda _, error: isinstance(error, RunStopped))  # as when bad weights are found during a save
