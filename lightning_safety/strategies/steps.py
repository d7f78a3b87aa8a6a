"""What happens around each batch: the sync check, the step itself, and the weighting of its loss."""

import math
import numbers
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_safety.compat.lightning.loop.fetching import step_fetches
from lightning_safety.compat.lightning.stock import skips_backward
from lightning_safety.compat.lightning.trainer import out_of_batches, training_loaders
from lightning_safety.distributed.sync_check import Message, Phase, sync_check
from lightning_safety.parallel.loss.missing_logits import missing_logits_explained
from lightning_safety.parallel.loss.token_mean import LabelCounter, TokenMean
from lightning_safety.parallel.loss.weighting import Window, scale_gradients
from lightning_safety.parallel.runtime.lockstep import Tie
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.runtime.user_autograd import UserAutograd
from lightning_safety.parallel.transforms.precision import RoundedWrites
from lightning_safety.strategies import remedies
from lightning_safety.strategies.sync.checks import SyncChecks
from lightning_safety.strategies.sync.repeated_batches import RepeatedBatches
from lightning_safety.strategies.sync.user_code import runs_code_before_backward, runs_code_before_clipping


class Steps:
    def __init__(
        self,
        trainer: Trainer,
        session: Session,
        labels: LabelCounter,
        window: Window,
        by_token: bool,
        checks: SyncChecks | None,
    ) -> None:
        self._trainer, self._session, self._labels, self._window = trainer, session, labels, window
        self._by_token, self._checks = by_token, checks
        self._seed: int | None = None
        self._given_weight: Tensor | None = None
        self._returned: Tensor | None = None
        self._epoch: tuple[Phase, int] | None = None
        self._announced: set[str] = set()
        self._autograd = UserAutograd(session, partial(self.weigh, is_the_steps=False))
        self._repeated_batches = RepeatedBatches(session.mesh)
        self._rounded_writes = RoundedWrites(trainer.lightning_module, session.options)
        self._ends_epoch = False
        self._batches = 0

    def start_loop(self) -> None:
        """Notice a rank that is in another loop, or that has no batch for a step that fetches its own."""
        if self._trainer.predicting:
            self._serve_if_done()
        else:
            is_empty = out_of_batches(self._trainer) and step_fetches(self._trainer)
            sync_check(self._session.mesh, Message(self._phase, is_empty), self._when)

    def end_training(self) -> None:
        if self._session.options.padding_free:
            self._session.padding_reads.check(self._session.mesh.hosts)

    def new_epoch(self) -> bool:
        """Whether another epoch or another loop has begun since this was last asked."""
        last, self._epoch = self._epoch, (self._phase, self._trainer.current_epoch)
        return last != self._epoch

    def receive(self, batch: Any, transfer: Callable[[], Any]) -> Any:
        """Make the sync check while the batch is on the host, and move it with its model-parallel group's seed."""
        trainer = self._trainer
        last = out_of_batches(trainer) and (trainer.training or (step_fetches(trainer) and not trainer.predicting))
        if trainer.training:
            last |= trainer.fit_loop.epoch_loop.batch_progress.current.ready + 1 == trainer.num_training_batches
        self._ends_epoch = last
        checksum = self._repeated_batches.checksum(batch) if trainer.training else None
        self._labels.begin(batch)
        seed = self._session.agree(self._phase, batch, last, self._when)
        if self._checks is not None:
            self._checks.batch_begins()
        self._seed = None if seed is None else seed + self._session.mesh.topology.data_size
        with self._session.randomness(seed):
            batch = transfer()
        if checksum is not None:
            self._repeated_batches.compare(checksum, training_loaders(trainer))
        return batch

    def run(self, step: Callable[[], Any]) -> Any:
        automatic = self._trainer.training and self._trainer.lightning_module.automatic_optimization
        automatic = automatic and not skips_backward(self._trainer)
        self._rounded_writes.look(self._trainer.training)
        self._given_weight = self._returned = None
        self._batches += self._trainer.training
        audits = self._trainer.training and self._batches.bit_count() == 1  # the 1st, 2nd, 4th, 8th...
        with self._session.step(self._seed, automatic, audits), self._autograd.supported():
            with remedies.if_shards_fail(remedies.SHARDS), missing_logits_explained(self._session.options):
                output = step()
            if output is None:
                self._session.rest()
        if automatic and isinstance(output, Mapping) and "loss_weight" in output:
            self.give_weight(output["loss_weight"])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._returned = loss if automatic and isinstance(loss, Tensor) else None  # before Lightning divides it
        if self._trainer.predicting:
            self._serve_if_done()
        return output

    def idle(self) -> None:
        """Lend this rank's shards to the others for a step in which it has no batch."""
        with self._session.step(self._session.agree(self._phase, when=self._when)):
            pass

    def give_weight(self, given: Any) -> None:
        """Take the ``loss_weight`` of the step that has just run."""
        weight = torch.as_tensor(given).detach().float() if isinstance(given, Tensor | numbers.Real) else None
        if weight is None or weight.numel() != 1 or not 0 <= weight.item() < math.inf:
            raise ValueError(f"training_step returned loss_weight={given!r}. It must be one count, from 0 up.")
        self._given_weight = weight.reshape(())

    def weigh(self, loss: Tensor, is_the_steps: bool = True) -> Tensor:
        """End the forward pass, and give its loss the share that it has in the whole batch."""
        if isinstance(loss, DTensor):
            raise ValueError(remedies.PENALTY)
        size = self._trainer.accumulate_grad_batches if is_the_steps else 1
        mean = self._token_mean(loss) if self._by_token else None
        scale = None if mean is None else float(f"{mean.scale:.4g}")
        if not self._all_vote_for(scale, is_the_steps):
            scale = None
        self._session.split_views.check(loss)

        index = self._trainer.fit_loop.epoch_loop.batch_idx % size
        if size > 1 and index == 0:
            self._window.clear()  # as Lightning clears the gradients, also of a window that was broken off
        is_weighted = scale is not None if size == 1 else self._window.accepts(scale)
        self._announce(is_weighted, self._given_weight is not None)
        if mean is None or scale is None or not is_weighted:
            return loss
        if mean.is_undefined:
            loss = Tie.apply(torch.zeros_like(loss, requires_grad=True), loss)
        if size == 1:
            return loss * self._window.weigh_alone(mean.count)
        factor, so_far = self._window.weigh(mean.count, scale, size, self._ends_epoch or index == size - 1)
        if so_far is not None:
            scale_gradients(self._session.parameters, so_far)
        return loss * factor

    def _all_vote_for(self, scale: float | None, is_the_steps: bool) -> bool:
        may_add_hooks = runs_code_before_backward(self._trainer)
        send = partial(self._session.finish_forward, may_add_hooks=may_add_hooks, when=self._when)
        is_automatic = is_the_steps and self._trainer.lightning_module.automatic_optimization
        untouched = is_automatic and not runs_code_before_clipping(self._trainer)
        message = Message(Phase.FORWARD, vote=1 + zlib.crc32(repr(scale).encode()), untouched=untouched)
        if self._checks is not None and is_automatic:
            return not self._checks.after_forward(message, send).differ("vote")
        return not send(message).differ("vote")

    def _token_mean(self, loss: Tensor) -> TokenMean | None:
        if (given := self._given_weight) is None:
            return self._labels.token_mean(loss if self._returned is None else self._returned)
        return TokenMean(given.to(loss.device, non_blocking=True), is_undefined=not given)

    def _announce(self, weighted: bool, given: bool) -> None:
        if weighted:
            how = "by the step's loss_weight" if given else "by token"
            inexact = self._session.options.float8
            line = how if inexact else f"{how}, so the update is that of one process on the whole batch"
            line += ", but for the routers' balance loss, which is each micro-batch's" * self._labels.has_balance_loss
        else:
            line = "by batch, a mean of means as under DDP"
            if self._by_token:
                line += (
                    ", since the loss is not known to be a token mean. If it is one, return "
                    '{"loss": mean, "loss_weight": count} from training_step'
                )
        if line not in self._announced:
            self._announced.add(line)
            rank_zero_info(f"fsdp2_safe  loss weighting: {line}")

    def _serve_if_done(self) -> None:
        if out_of_batches(self._trainer):  # predictions are not padded, so some ranks get a batch less
            self._session.serve(Phase.PREDICTION)

    @property
    def _phase(self) -> Phase:
        trainer = self._trainer
        if trainer.training or trainer.predicting:
            return Phase.TRAINING if trainer.training else Phase.PREDICTION
        return Phase.TEST if trainer.testing else Phase.VALIDATION

    @property
    def _when(self) -> str:
        return f" at step {self._trainer.global_step}"
