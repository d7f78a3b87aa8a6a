"""Runs that do something new in a late step, when the ranks have stopped making most sync checks."""

import signal
import time
from datetime import timedelta
from functools import wraps

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import default_collate

from lightning_safety import GradientHealthMonitor
from lightning_safety.distributed import steady_state
from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.strategies.test_steady_state import LATE, fit, run_all
from tests.support import lines, models, parity, ranks, waiting
from tests.support.lines import own_rows, rank


def assert_exact(late_step, who=(0, 1), options=None, **settings):
    """These ranks take ``late_step`` in place of one ordinary step."""

    def step(model, batch):
        return (late_step if batch.pop("is_late") else parity.model_loss)(model, batch)

    rows = [
        row | {"is_late": index // 2 == LATE and index % 2 in who}
        for index, row in enumerate(models.rows(2 * (LATE + 2)))
    ]
    parity.assert_parity(
        {"loss_weighting": "batch"} | (options or {}),
        step=step,
        rows=rows,
        micro_batch=1,
        mean_of_means=True,
        **settings,
    )


def a_call_in_inference_mode():
    def step(model, batch):
        with torch.inference_mode():
            model(batch["input_ids"])
        return parity.model_loss(model, batch)

    assert_exact(step)
    assert_exact(step, who={0})
    assert_exact(step, options={"reshard_after_forward": False})


def a_gradient_of_the_inputs():
    def step(model, batch):
        embedded = model.get_input_embeddings()(batch.pop("input_ids"))
        (slope,) = torch.autograd.grad(model(inputs_embeds=embedded, **batch).loss, embedded, retain_graph=True)
        return model(inputs_embeds=embedded + slope.sign() / 100, **batch).loss

    assert_exact(step)


def one_row_batches():
    return [default_collate([row]) for row in models.rows(2 * (LATE + 2))]


def an_embedding_that_changes(thaws):
    class Changing(parity.Task):
        def on_train_batch_start(self, _, index):
            self.model.get_input_embeddings().requires_grad_((index >= LATE) == thaws)

    batches, sharded, plain = one_row_batches(), Changing(models.model()), Changing(models.model())
    parity.trainer({"loss_weighting": "batch"}).fit(sharded, parity.loader(batches[rank() :: 2]))
    before, optimizer = parity.whole_weights(plain), plain.configure_optimizers()
    for index in range(LATE + 2):
        plain.on_train_batch_start(None, index)
        optimizer.zero_grad()
        (sum(map(plain.training_step, batches[2 * index : 2 * index + 2])) / 2).backward()
        optimizer.step()
    parity.assert_same_update(before, parity.whole_weights(sharded), parity.whole_weights(plain), 1e-3)


def weights_that_thaw_and_freeze():
    an_embedding_that_changes(thaws=True)
    an_embedding_that_changes(thaws=False)


def a_collective_before_the_model():
    class Gathering(parity.Task):
        def training_step(self, batch, index):
            if index == LATE:
                assert self.all_gather(torch.tensor(rank())).tolist() == [0, 1]
            return super().training_step(batch)

    parity.assert_parity(task=Gathering, rows=models.rows(2 * (LATE + 2)), micro_batch=1)


def a_short_window_and_a_rank_without_labels():
    rows = models.rows(2 * 8)
    rows[2 * 4 + 1]["labels"] = torch.full_like(rows[0]["labels"], -100)
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "callbacks": [GradientHealthMonitor()]}
    parity.assert_parity(rows=rows, micro_batch=1, **settings)


def a_hook_on_a_weight():
    def add_hook(self, _, index):
        if index == LATE:
            self.seen.append(parity.whole_weights(self.model)["weight"])
            self.model.weight.register_hook(torch.zeros_like)

    fit(module := lines.module(on_train_batch_start=add_hook))
    assert torch.equal(parity.whole_weights(module.model)["weight"], module.seen[0])


def gradients_edited_by_a_wrapper():
    module = lines.module()

    @wraps(module.on_before_optimizer_step)
    def enlarge(optimizer):
        for parameter in module.parameters():
            parameter.grad.to_local().mul_(100)

    module.on_before_optimizer_step = enlarge
    fit(module, callbacks=[GradientHealthMonitor()], gradient_clip_val=0.01)
    norm = torch.cat([p.grad.full_tensor().flatten() for p in module.parameters()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


def a_rate_that_one_rank_changes_once():
    def set_rate(self, *_):
        if self.global_step == 1 and rank() == 1:
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5

    def reset_rate(self, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1

    module = lines.module(on_before_optimizer_step=set_rate, on_train_batch_start=reset_rate)
    with pytest.raises(RanksOutOfStep, match=r"learning rate .* is 0\.1 on rank 0 and 0\.5 on rank 1"):
        lines.trainer(accumulate_grad_batches=8).fit(module, own_rows(32))


def a_rank_that_is_slow():
    def at_the_end(self, *_):
        if self.global_step == LATE + 1:
            time.sleep(3 * (rank() == 0))
            self.seen.append(self.model.weight.norm().item())

    steady_state.DELIVERY_SECONDS = 1
    assert fit(module := lines.module(on_train_batch_end=at_the_end)).global_step == LATE + 3
    assert len(module.seen) == 1


def a_slow_rank_that_is_ahead_in_a_group_of_its_own():
    """As under a save in another thread. It must not seem to have gone on, from a routine check or from any other."""
    fit(shorter := lines.module(), max_steps=LATE)
    group, pending = dist.new_group(backend="gloo"), []

    def dawdle(self):
        if self.global_step == LATE and rank() == 1:
            pending.append(dist.barrier(group, async_op=True))
            time.sleep(3)

    def catch_up(self):
        (pending.pop() if pending else dist.barrier(group, async_op=True)).wait()

    def read(self):
        dawdle(self)
        self.seen += [self.model.weight.norm().item()] if self.global_step == LATE else []

    def set_rate(self):
        dawdle(self)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= self.global_step < LATE

    steady_state.DELIVERY_SECONDS = 1
    fit(reading := lines.module(on_after_backward=read, on_train_end=catch_up), max_steps=LATE + 2)
    assert len(reading.seen) == 1
    fit(halted := lines.module(on_after_backward=set_rate, on_train_end=catch_up))
    assert torch.equal(halted.model.weight.to_local(), shorter.model.weight.to_local())


def a_rank_that_never_comes():
    def read(self):
        if self.global_step == LATE:
            waiting.for_all_ranks("end") if rank() else self.model.weight.norm().item()

    waiting.for_all_ranks("start")  # the timeout holds for connecting too
    try:
        fit(lines.module(on_after_backward=read), options={"timeout": 3})
    finally:
        waiting.for_all_ranks("end")


def calls_that_one_rank_adds_to_a_step():
    for call in (lambda self, loss: loss.backward(retain_graph=True), lambda self, _: self.trainer.strategy.barrier()):

        def step(self, batch, index, call=call):
            self.log("loss", loss := self.loss(batch), sync_dist=True)
            if index == LATE and rank() == 1:
                call(self, loss)
            return loss

        with pytest.raises(RanksOutOfStep, match=r"rank 1 began a backward or a collective .* rank 0 returned"):
            fit(lines.module(training_step=step))

    def by_hand(self, batch, index):
        for _ in range(1 + (index == LATE and rank() == 1)):
            self.manual_backward(self.loss(batch))
        self.optimizers().step()

    (module := lines.module(training_step=by_hand)).automatic_optimization = False
    with pytest.raises(RanksOutOfStep, match="rank 0 at an optimizer's step and rank 1 at the middle of a step"):
        lines.trainer().fit(module, own_rows(LATE + 3))


def a_time_limit():
    trainer = lines.trainer(max_time=timedelta(hours=1))
    timer = next(callback for callback in trainer.callbacks if isinstance(callback, Timer))

    def run_out(self, _, index):
        timer.load_state_dict({"time_elapsed": {"train": 1e6 * (index >= LATE and rank() == 0)}})

    trainer.fit(lines.module(on_train_batch_start=run_out), own_rows(LATE + 3))
    assert trainer.global_step == LATE + 1


def sigterm(folder, hooks, steps):
    def send(self, *_):
        if self.trainer.fit_loop.epoch_loop.batch_idx == LATE:
            signal.raise_signal(signal.SIGTERM)

    module = lines.module(**{hook: send for who, hook in hooks.items() if who == rank()})
    with pytest.raises(SIGTERMException):
        fit(module, callbacks=[OnExceptionCheckpoint(folder)], enable_checkpointing=True)
    assert module.trainer.global_step == steps
    assert (folder / "on_exception.ckpt").exists()


def sigterms(folder):
    """Without ``PreemptionCheckpoint``. A launcher's signal may reach each rank at another place."""
    before, after = "on_train_batch_start", "on_after_backward"  # the message after forward
    sigterm(folder / "early", {1: before}, LATE + 1)
    sigterm(folder / "late", {0: after}, LATE + 2)
    sigterm(folder / "apart", {0: before, 1: after}, LATE + 1)
    sigterm(folder / "together", {0: after, 1: after}, LATE + 1)


def test_a_late_change_leaves_the_update_exact():
    ranks.run(2, run_all, a_call_in_inference_mode, gradients_edited_by_a_wrapper)


def test_a_backward_or_a_barrier_that_one_rank_adds_is_named_on_all():
    ranks.run(2, calls_that_one_rank_adds_to_a_step)


@pytest.mark.slow
def test_the_update_stays_exact_through_other_late_changes():
    changes = weights_that_thaw_and_freeze, a_hook_on_a_weight, a_gradient_of_the_inputs, a_collective_before_the_model
    ranks.run(2, run_all, *changes, a_short_window_and_a_rank_without_labels)


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_and_the_clock_stops_all():
    ranks.run(2, run_all, a_time_limit, a_rank_that_is_slow, a_slow_rank_that_is_ahead_in_a_group_of_its_own)


@pytest.mark.slow
@pytest.mark.skipif(ranks.ON_GPU, reason="NCCL's watchdog ends the process instead of raising")
def test_a_rank_that_outlasts_the_timeout_is_not_said_to_have_gone_on():
    assert "Timed out waiting 3000ms for the other ranks" in ranks.launch(2, a_rank_that_never_comes)[0].error


@pytest.mark.slow
def test_a_rate_that_one_rank_changes_once_is_named_after_a_long_window():
    ranks.run(2, a_rate_that_one_rank_changes_once)


@pytest.mark.slow
def test_a_sigterm_to_any_rank_ends_all_after_one_batch(tmp_path):
    ranks.run(2, sigterms, tmp_path)
