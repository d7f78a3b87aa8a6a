import logging
import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_safety import MemoryMonitor, ThroughputMeter, safety_callbacks
from lightning_safety.measure.peaks import peak_tflops
from tests.support import monitored, ranks
from tests.support.monitored import Regression, Tuned

BATCHES = monitored.batches(5, last=3)
TOKENS = [sum(int(row["attention_mask"].sum()) for row in batch) for batch in BATCHES]


def meter(module, callback=None, also=(), **options):
    trainer = monitored.trainer("one_device", [callback or ThroughputMeter(), *also], **options)
    trainer.fit(module)
    return trainer.logger


@pytest.fixture
def spend(monkeypatch):
    """Stops the host's clock. It then moves only by what is passed to the function that this returns."""
    if ranks.ON_GPU:
        pytest.skip("a GPU keeps its own time")
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    return lambda seconds: clock.__setitem__(0, clock[0] + seconds)


class Timed(Tuned):
    """A batch takes 1 s to load and 3 s to train. All else, and the first step, takes 100 s."""

    def __init__(self, spend):
        super().__init__(BATCHES)
        self.spend = spend

    def train_dataloader(self):
        loaded = list(super().train_dataloader())
        return DataLoader(loaded, batch_size=None, collate_fn=lambda batch: self.spend(1) or batch)

    def training_step(self, batch, batch_idx):
        self.spend(100 if self.global_step == 0 else 3)
        return super().training_step(batch, batch_idx)

    def val_dataloader(self):
        return DataLoader([0])

    def validation_step(self, *_):
        self.spend(100)

    on_save_checkpoint = on_train_epoch_start = on_train_epoch_end = on_validation_end = validation_step


def test_warm_up_validation_and_saving_are_not_step_time(spend, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=3, save_weights_only=True)
    options = {"max_epochs": 2, "val_check_interval": 2, "enable_checkpointing": True, "log_every_n_steps": 5}
    log = meter(Timed(spend), ThroughputMeter(flops_per_token=1e12, peak_tflops=50), [saver], **options)
    assert log.series("throughput/step_time_sec") == [4, 4]
    assert log.series("throughput/data_wait_fraction") == [0.25, 0.25]
    assert log.series("throughput/eta_sec") == [20, 0]
    assert log.series("throughput/tokens_per_sec") == [sum(TOKENS[1:]) / 16, sum(TOKENS) / 20]
    assert log.steps[9]["throughput/samples_per_sec"] == 19 / 20
    assert log.steps[9]["throughput/padding_fraction"] == pytest.approx(1 - sum(TOKENS) / (19 * 14))
    assert log.steps[9]["throughput/mfu"] == pytest.approx(sum(TOKENS) / 20 / 50)


def test_a_step_is_a_whole_window_of_accumulation(spend):
    log = meter(Timed(spend), accumulate_grad_batches=2, max_epochs=-1, max_steps=4, limit_val_batches=0)
    assert log.series("throughput/step_time_sec") == [8, 4, 8]
    assert log.series("throughput/eta_sec") == [16, 4, 0]
    assert log.series("throughput/samples") == [8, 16, 19, 27]


class Straggling(Tuned):
    def __init__(self, slow_rank, where):
        super().__init__(BATCHES[:4])
        self.slow_rank, self.where = slow_rank, where

    def dawdle(self, where):
        if (self.global_rank, where) == (self.slow_rank, self.where):
            time.sleep(0.25)

    def train_dataloader(self):
        loaded = list(super().train_dataloader())
        return DataLoader(loaded, batch_size=None, collate_fn=lambda batch: self.dawdle("loader") or batch)

    def training_step(self, batch, batch_idx):
        self.dawdle("before forward")
        loss = super().training_step(batch, batch_idx)
        self.dawdle("after forward")
        return loss

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.dawdle("optimizer")


def find_stragglers(layout, cases):
    found = []
    for case in cases:
        trainer = monitored.trainer(layout, [ThroughputMeter()], log_every_n_steps=4)
        trainer.fit(Straggling(*case))
        found += trainer.logger.series("throughput/slowest_rank")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "safe_dp"])
def test_the_slowest_rank_is_the_one_that_is_waited_for(layout):
    cases = [(1, "loader"), (1, "before forward"), (0, "before forward"), (1, "after forward"), (1, "optimizer")]
    assert monitored.on_ranks(layout, find_stragglers, cases)[0] == [1, 1, 0, 1, 1]


def test_what_cannot_be_known_is_left_out_and_explained_once(caplog):
    with caplog.at_level(logging.INFO):
        last = meter(Regression(3)).steps[2]
    known = "samples samples_per_sec step_time_sec data_wait_fraction slowest_rank eta_sec goodput"
    assert set(last) == {f"throughput/{key}" for key in known.split()}
    assert caplog.text.count("leaves out tokens: a batch had no input_ids") == 1
    assert caplog.text.count("leaves out TFLOP/s and MFU: the module holds no Hugging Face model") == 1


def test_a_function_counts_the_tokens_of_an_odd_batch():
    log = meter(Regression(3), ThroughputMeter(lambda batch: torch.ones_like(batch[0]).sum()))
    assert log.series("throughput/tokens") == [64, 128, 192]


def test_a_function_that_fails_does_not_end_the_run(caplog):
    with caplog.at_level(logging.INFO):
        log = meter(Regression(3), ThroughputMeter(lambda batch: batch["lengths"]))
    assert (log.series("throughput/tokens"), log.series("throughput/samples")) == ([], [16, 32, 48])
    assert caplog.text.count("leaves out tokens") == caplog.text.count("count_tokens did not give one number") == 1


def test_totals_stay_exact_past_the_range_of_float32():
    log = meter(Regression(3), ThroughputMeter(lambda batch: torch.tensor(2**40 + 1)))
    assert log.series("throughput/tokens")[-1] == 3 * 2**40 + 3


def test_a_new_run_starts_from_zero_and_a_continued_one_does_not():
    callback = ThroughputMeter()
    meter(Regression(2), callback)
    trainer = monitored.trainer("one_device", [callback])
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(Regression(2))
    assert trainer.logger.series("throughput/samples") == [16, 32, 48, 64]


def test_the_bar_shows_the_speed_and_fit_ends_with_a_summary(capsys, caplog, tmp_path):
    callbacks = [*safety_callbacks(), TQDMProgressBar()]
    options = {"enable_progress_bar": True, "log_every_n_steps": 2, "logger": False, "default_root_dir": tmp_path}
    with caplog.at_level(logging.INFO):
        monitored.trainer("one_device", callbacks, **options).fit(Tuned(BATCHES))
    assert "tokens/s=" in capsys.readouterr().out
    throughput, memory, gradients = caplog.messages[-3:]
    assert throughput.startswith(f"Throughput: {sum(TOKENS)} tokens, 19 samples, ")
    assert "host peak" in memory
    assert gradients.endswith("skipped steps 0, spikes 0")


def run_ahead_of_the_gpu():
    """Gives the GPU some 0.2 s of work before each of our hooks, and notes the steps in which a hook outlasted it."""
    callbacks, waited = [ThroughputMeter(), MemoryMonitor()], set()

    def watched(hook):
        def call(trainer, *args):
            torch.cuda._sleep(400_000_000)
            (busy := torch.cuda.Event()).record()
            hook(trainer, *args)
            if busy.query():
                waited.add(trainer.fit_loop.epoch_loop.batch_idx)
            torch.cuda.synchronize()

        return call

    for callback in callbacks:
        for name in ("on_train_batch_start", "on_train_batch_end"):
            setattr(callback, name, watched(getattr(callback, name)))
    monitored.trainer("one_device", callbacks, log_every_n_steps=4).fit(Tuned(BATCHES))
    return waited - {0}  # a kernel's first launch loads it, which may wait


@pytest.mark.gpu
def test_only_logged_steps_wait_for_the_gpu():
    assert ranks.run(1, run_ahead_of_the_gpu) == [{3}]


class Reads(TorchDispatchMode):
    """Counts the times that a tensor's value is read on the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


def test_only_logged_steps_read_a_tensor():
    callback, steps = ThroughputMeter(), set()

    def watched(hook):
        def call(trainer, *args):
            with Reads() as reads:
                hook(trainer, *args)
            steps.update([args[-1]] * reads.count)

        return call

    callback.on_train_batch_start = watched(callback.on_train_batch_start)
    callback.on_train_batch_end = watched(callback.on_train_batch_end)
    meter(Tuned(BATCHES), callback, log_every_n_steps=4)
    assert steps == {3}


class Multiplying(Regression):
    """Each step is 200 large matrix products, which the host hands over long before the GPU has done them."""

    SIZE, PRODUCTS = 8192, 200

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        matrix = torch.zeros(self.SIZE, self.SIZE, dtype=torch.bfloat16, device=self.device)
        for _ in range(self.PRODUCTS):
            matrix @ matrix
        return loss


def multiply():
    flops = 2.0 * Multiplying.SIZE**3 * Multiplying.PRODUCTS
    log = meter(Multiplying(4), ThroughputMeter(lambda batch: 1, flops_per_token=flops), log_every_n_steps=4)
    return log.steps[3], peak_tflops(torch.cuda.get_device_name())


@pytest.mark.gpu
def test_mfu_is_timed_on_the_gpu_and_stays_under_its_peak():
    [(metrics, peak)] = ranks.run(1, multiply)
    assert metrics["throughput/mfu"] == pytest.approx(metrics["throughput/tflops_per_device"] / peak)
    assert 0.1 < metrics["throughput/mfu"] < 1.1  # the host's clock would make it hundreds
