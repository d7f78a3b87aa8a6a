"""Ranks that part ways late in a run, when they have stopped making most sync checks."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from lightning import Callback
from torch.utils.data import DataLoader, IterableDataset

from lightning_safety import PreemptionCheckpoint
from lightning_safety.distributed import steady_state
from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.strategies.modules.test_real_modules import DECAYING, Multimodal, call, routed
from tests.support import lines, models, parity, ranks
from tests.support.lines import own_rows, rank

LATE = 3  # the step in which something happens, and before which the steady state has begun


class Messages(Callback):
    """How many sync checks each batch has made."""

    def __init__(self):
        self.counts, self._before = [], None

    def on_train_batch_start(self, trainer, *_):
        total = sum(trainer.strategy._mesh.checks.values())
        self.counts += [] if self._before is None else [total - self._before]
        self._before = total


def fit(module, loader=None, callbacks=(), **settings):
    trainer = lines.trainer(callbacks=[messages := Messages(), *callbacks], **settings)
    try:
        trainer.fit(module, loader or own_rows(LATE + 3))
    finally:
        assert messages.counts[1] == 1, "the steady state has not begun"
    return trainer


def parts_that_change(*late_routes):
    rows = routed(*[1, 1] * LATE, *late_routes, 1, 1)
    parity.assert_parity(build=Multimodal, step=call, rows=rows, micro_batch=1, optimizer=DECAYING, mean_of_means=True)


def parts_that_one_rank_leaves_out():
    parts_that_change(1, 0)


def parts_that_all_ranks_leave_out():
    parts_that_change(0, 0)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.gate = lines.line(), torch.nn.Linear(4, 2)

    def forward(self, batch):
        return (self.line(batch["x"]) + (self.gate(batch["x"]) if batch["gated"] else 0)).square().mean()


def weights_that_ranks_leave_unused():
    size = parity.data_ranks({})[1]
    for users in (1, 0):
        gates = [True] * (size * LATE + users) + [False] * (size - users) + [True] * size
        rows = [{"x": x, "gated": gated} for x, gated in zip(lines.rows(len(gates)), gates, strict=True)]
        parity.assert_parity(build=Gated, step=call, rows=rows, micro_batch=1, optimizer=DECAYING, mean_of_means=True)


def calls_that_one_rank_adds():
    def step(model, batch):
        losses = [
            model(batch["input_ids"].roll(shift), labels=batch["input_ids"]).loss for shift in range(batch["calls"])
        ]
        return sum(loss.square() for loss in losses)

    calls = [1, 1] * LATE + [1, 3] + [2, 2] * 3 + [1, 2]
    rows = [row | {"calls": count} for row, count in zip(models.rows(len(calls)), calls, strict=True)]
    parity.assert_parity(step=step, rows=rows, micro_batch=1, mean_of_means=True)


def request_stop(trainer):
    trainer.should_stop = True


def stops():
    def unseen(who):
        return lambda self, *_: self.global_step == LATE + 1 and rank() in who and request_stop(self.trainer)

    def in_plain_sight(self, *_):
        self.trainer.should_stop |= self.global_step == LATE + 1 and rank() == 1

    assert fit(lines.module(on_train_batch_end=unseen({0, 1, 2}))).global_step == LATE + 1
    assert fit(lines.module(on_train_batch_end=unseen({1, 2}))).global_step == LATE + 2
    (trainer := lines.trainer()).fit(lines.module(on_train_batch_end=in_plain_sight), own_rows(LATE + 3))
    assert trainer.global_step == LATE + 1


def signals(folder):
    """Rank 1 gets one before its message after forward, or after it."""

    def send(self, *_):
        if self.trainer.fit_loop.epoch_loop.batch_idx == LATE and rank() == 1:
            signal.raise_signal(signal.SIGUSR1)

    for hook, steps in {"on_train_batch_start": LATE + 1, "on_after_backward": LATE + 2}.items():
        module = lines.module(**{hook: send})
        with pytest.raises(SystemExit):
            fit(module, callbacks=[PreemptionCheckpoint()], default_root_dir=folder / hook)
        resumed = lines.module(on_train_start=lambda self: self.seen.append(self.global_step))
        trainer = lines.trainer(callbacks=[PreemptionCheckpoint()], default_root_dir=folder / hook)
        trainer.fit(resumed, own_rows(LATE + 3), ckpt_path="last")
        assert resumed.seen == [steps]


def keys():
    def step(self, batch, batch_idx):
        self.log("always", float(rank() + batch_idx), sync_dist=True)
        if batch_idx == LATE and rank() == 1:
            self.log("alone", 7.0, sync_dist=True)
        return self.loss(batch)

    def at_the_end(self, outputs, batch, batch_idx):
        self.seen.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})
        if batch_idx == LATE:
            self.log("late", 2.0 * rank(), sync_dist=True)
        if batch_idx == LATE + 6 and rank() == 1:
            self.log("late and alone", 5.0, sync_dist=True)

    fit(module := lines.module(training_step=step, on_train_batch_end=at_the_end), own_rows(LATE + 8))
    assert module.seen[LATE] == {"always": LATE + 0.5, "alone": 7}
    assert (module.seen[LATE + 1]["late"], module.seen[LATE + 7]["late and alone"]) == (1, 5)


def settings_that_change():
    def change(who, hook):
        def set_rate(self, *_):
            if self.global_step == LATE and rank() in who:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5

        return lines.module(**{hook: set_rate})

    def weights(module):
        return module.model.weight.to_local().tolist()

    fit(early := change({0, 1}, "on_train_batch_start"))
    fit(late := change({0, 1}, "on_before_optimizer_step"))
    assert weights(early) == weights(late)
    for hook, steps in {"on_train_batch_start": LATE, "on_before_optimizer_step": LATE + 1}.items():
        with pytest.raises(RanksOutOfStep, match=r"learning rate .* is 0\.1 on rank 0 and 0\.5 on rank 1"):
            fit(parted := change({1}, hook))
        fit(unchanged := lines.module(), max_steps=steps)
        assert weights(parted) == weights(unchanged)


def batches_of_none(who):
    batches = [None if index == LATE and rank() in who else batch for index, batch in enumerate(own_rows(LATE + 3))]
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def none_for_a_batch():
    assert fit(lines.module(), batches_of_none({0, 1})).global_step == LATE + 2
    with pytest.raises(RanksOutOfStep, match=f"at step {LATE}: rank 1 got None for a batch"):
        fit(lines.module(), batches_of_none({1}))


def calls_outside_a_step():
    def sampling(who):
        def at_the_end(self, *_):
            if self.global_step == LATE + 1 and rank() in who:
                self.model(torch.ones(1, 4, dtype=torch.long, device=self.device))

        return type("Sampling", (parity.Task,), {"on_train_batch_end": at_the_end})

    rows = models.rows(4 * (LATE + 3))
    parity.assert_parity(task=sampling({0, 1}), rows=rows)
    with pytest.raises(RanksOutOfStep, match=r"rank 0 at a call of the model .* and rank 1 at the middle of a step"):
        parity.assert_parity(task=sampling({0}), rows=rows)


def a_step_that_one_rank_leaves_out():
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure() if batch_idx == LATE and rank() == 1 else optimizer.step(closure)

    with pytest.raises(RanksOutOfStep, match="rank 0 and rank 1 went through different parts of a batch"):
        fit(lines.module(optimizer_step=optimizer_step))


def sync_checks_of(module, loader=None):
    trainer = lines.trainer(callbacks=[messages := Messages()])
    trainer.fit(module, own_rows(LATE + 3) if loader is None else loader)
    return messages.counts[LATE], trainer.global_step


class Stream(IterableDataset):
    def __iter__(self):
        return iter(lines.rows(LATE + 3 + rank()))


def habits_that_cost_a_message():
    def gathering(self, batch):
        dist.all_reduce(torch.zeros((), device=self.device))
        return self.loss(batch)

    with_unused_weight = lines.module()
    with_unused_weight.unused = torch.nn.Linear(2, 2)
    stopping = lines.module(on_train_batch_end=lambda self, *_: self.trainer.should_stop)
    hooking = lines.module(on_before_backward=lambda *_: None)
    for module in (with_unused_weight, stopping, hooking, lines.module(training_step=gathering)):
        assert sync_checks_of(module) == (2, LATE + 3)
    assert sync_checks_of(lines.module(), DataLoader(Stream())) == (2, LATE + 3)


def run_all(*cases):
    for case in cases:
        case()


def test_ranks_that_run_other_parts_than_before_get_the_exact_update():
    ranks.run(2, run_all, parts_that_one_rank_leaves_out, calls_that_one_rank_adds, weights_that_ranks_leave_unused)


@pytest.mark.slow
def test_a_part_that_all_ranks_stop_using_is_left_alone():
    ranks.run(2, parts_that_all_ranks_leave_out)


def test_ranks_stop_alike():
    ranks.run(2, stops)


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_all(tmp_path):
    ranks.run(2, signals, tmp_path)


@pytest.mark.slow
def test_keys_are_matched_whenever_they_are_logged():
    ranks.run(2, keys)


@pytest.mark.slow
def test_news_of_some_ranks_waits_among_more_than_two():
    ranks.run(3, run_all, stops, weights_that_ranks_leave_unused)


@pytest.mark.slow
def test_what_one_rank_does_alone_is_named_on_all():
    ranks.run(2, run_all, settings_that_change, none_for_a_batch, calls_outside_a_step, a_step_that_one_rank_leaves_out)


@pytest.mark.slow
def test_a_habit_that_needs_one_check_gets_that_one_alone():
    ranks.run(2, habits_that_cost_a_message)


def read_alone_before_a_barrier():
    def at_the_end(self, *_):
        if self.global_step == LATE + 1:
            rank() or self.model.weight.norm().item()
            dist.barrier()

    steady_state.DELIVERY_SECONDS, start = 1, time.monotonic()
    try:
        fit(lines.module(on_train_batch_end=at_the_end))
    finally:
        assert time.monotonic() - start < 60


@pytest.mark.slow
@pytest.mark.skipif(ranks.ON_GPU, reason="NCCL's barrier does not notice that a rank has ended")
def test_a_rank_that_cannot_reach_the_others_ends_the_job_by_name():
    first, second = ranks.launch(2, read_alone_before_a_barrier)
    assert "Rank 0 reads or indexes a sharded tensor" in first.error
    assert second.exitcode
