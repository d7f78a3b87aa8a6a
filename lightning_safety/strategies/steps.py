"""What happens around each batch: the roll call, the step itself, and the weighting of its loss."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_safety.compat.lightning_trainer import out_of_batches
from lightning_safety.control.roll_call import Place, Report, roll_call
from lightning_safety.parallel.session import Session
from lightning_safety.parallel.turns import Tie
from lightning_safety.parallel.weighting import LabelCounter, Window
from lightning_safety.strategies import remedies


class Steps:
    def __init__(
        self, trainer: Trainer, session: Session, labels: LabelCounter, window: Window, by_token: bool
    ) -> None:
        self._trainer, self._session, self._labels, self._window = trainer, session, labels, window
        self._by_token = by_token
        self._seed: int | None = None
        self._given_weight: Tensor | None = None
        self._epoch: tuple[Place, int] | None = None
        self._announced: set[str] = set()

    def start_loop(self) -> None:
        """Notice a rank whose iterable data set is empty, which no step would."""
        if self._trainer.predicting:
            self._serve_if_done()
        else:
            roll_call(self._session.mesh, Report(self._place, out_of_batches(self._trainer)), self._when)

    def new_epoch(self) -> bool:
        """Whether another epoch or another loop has begun since this was last asked."""
        last, self._epoch = self._epoch, (self._place, self._trainer.current_epoch)
        return last != self._epoch

    def receive(self, batch: Any, transfer: Callable[[], Any]) -> Any:
        """Hold the batch's roll call while it is still on the host, and move it with the peers' shared randomness."""
        trainer = self._trainer
        last = out_of_batches(trainer) and not trainer.predicting
        if trainer.training:
            last |= trainer.fit_loop.epoch_loop.batch_progress.current.ready + 1 == trainer.num_training_batches
        seed = self._session.agree(self._place, batch, last, self._when)
        self._seed = None if seed is None else seed + self._session.mesh.topology.data_size
        with self._session.randomness(seed):
            return transfer()

    def run(self, step: Callable[[], Any]) -> Any:
        automatic = self._trainer.training and self._trainer.lightning_module.automatic_optimization
        self._labels.take()
        self._given_weight = None
        with self._session.step(self._seed, backward_follows=automatic):
            output = step()
            if output is None:
                self._session.rest()
        if automatic and isinstance(output, Mapping) and "loss_weight" in output:
            self._given_weight = _checked_weight(output["loss_weight"])
        if self._trainer.predicting:
            self._serve_if_done()
        return output

    def weigh(self, loss: Tensor) -> Tensor:
        """End the forward pass, and give its loss the share that it has in the whole batch."""
        if isinstance(loss, DTensor):
            raise ValueError(remedies.PENALTY)
        counted, given = self._labels.take(), self._given_weight
        count = None if not self._by_token else counted if given is None else given.to(loss.device, non_blocking=True)
        if not self._session.finish_forward(count is not None):
            count = None
        self._announce(count is not None, given is not None)
        if count is not None and given is not None and given.item() == 0:
            loss = Tie.apply(torch.zeros_like(loss, requires_grad=True), loss)  # 0/0, whose gradient is NaN too

        size = self._trainer.accumulate_grad_batches
        if size > 1:
            if self._trainer.fit_loop.epoch_loop.batch_idx % size == 0:
                self._window.clear()  # as Lightning clears the gradients, also of a window that was broken off
            factor = self._window.weigh(count, size)
        else:
            factor = None if count is None else self._window.weigh_alone(count)
        return loss if factor is None else loss * factor

    def _announce(self, weighted: bool, given: bool) -> None:
        if weighted:
            how = "by the step's loss_weight" if given else "by token"
            line = f"{how}, so the update is that of one process on the whole batch"
        else:
            line = "by batch, a mean of means as under DDP"
            if self._by_token:
                line += '. To weight by token, return {"loss": mean, "loss_weight": count} from training_step'
        if line not in self._announced:
            self._announced.add(line)
            rank_zero_info(f"fsdp2_safe  loss weighting: {line}")

    def _serve_if_done(self) -> None:
        if out_of_batches(self._trainer):  # predictions are not padded, so some ranks get a batch less
            self._session.serve(Place.PREDICTION)

    @property
    def _place(self) -> Place:
        trainer = self._trainer
        if trainer.training or trainer.predicting:
            return Place.TRAINING if trainer.training else Place.PREDICTION
        return Place.TEST if trainer.testing else Place.VALIDATION

    @property
    def _when(self) -> str:
        return f" at step {self._trainer.global_step}"


def _checked_weight(given: Any) -> Tensor:
    weight = torch.as_tensor(given).detach().float() if isinstance(given, Tensor | numbers.Real) else None
    if weight is None or weight.numel() != 1 or not 0 <= weight.item() < math.inf:
        raise ValueError(f"training_step returned loss_weight={given!r}. It must be one count, from 0 up.")
    return weight.reshape(())
