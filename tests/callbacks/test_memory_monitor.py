import logging
import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from lightning_safety import MemoryMonitor
from tests.support import cgroups, monitored, ranks
from tests.support.cgroups import MIB
from tests.support.monitored import Regression


def watch(module, layout="one_device", monitor=None, **options):
    trainer = monitored.trainer(layout, [monitor or MemoryMonitor()], **options)
    trainer.fit(module)
    return trainer.logger


def leak_on_rank_1(layout, mib):
    kept, noise = [], random.Random(0)

    def before_step(module, step):
        module.scratch = b"x" * (noise.randrange(3) * 40 * MIB)  # comes and goes, on every rank
        kept.append(b"x" * (mib * MIB * module.global_rank))

    return watch(Regression(80, before_step), layout, log_every_n_steps=40).steps[79]


def test_a_leak_on_one_rank_is_measured_and_named_once():
    first, _ = ranks.launch(2, leak_on_rank_1, "ddp", 4)
    assert first.value["memory/host_growth_mib_per_step"] == pytest.approx(4, rel=0.2)
    room = (first.value["memory/host_limit_gib"] - first.value["memory/host_used_gib"]) * 1024
    assert first.value["memory/host_steps_to_limit"] == pytest.approx(room / 4, rel=0.25)
    assert first.output.count("MiB a step, most of it on rank 1.") == 1


def test_a_healthy_run_gets_no_warning():
    first, _ = ranks.launch(2, leak_on_rank_1, "ddp", 0)
    assert abs(first.value["memory/host_growth_mib_per_step"]) < 0.5
    assert "memory/host_steps_to_limit" not in first.value
    assert "Host memory grows" not in first.output


class Caching(Dataset):
    def __init__(self, items, mib):
        self.items, self.mib, self.kept = items, mib, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.kept.append(b"x" * (self.mib * MIB))
        return self.items[index]


class WithWorkers(Regression):
    def __init__(self, steps, own_mib, worker_mib):
        super().__init__(steps, lambda module, step: module.kept.append(b"x" * (own_mib * MIB)))
        self.kept, self.worker_mib = [], worker_mib

    def train_dataloader(self):
        return DataLoader(Caching(self.data, self.worker_mib), batch_size=None, num_workers=2)


def growth_with_workers(steps, epochs, own_mib, worker_mib):
    log = watch(WithWorkers(steps, own_mib, worker_mib), max_epochs=epochs)
    return log.series("memory/host_growth_mib_per_step")[-1]


def test_a_leak_in_the_loaders_workers_is_measured():
    assert ranks.run(1, growth_with_workers, 60, 1, 0, 3) == [pytest.approx(3, rel=0.2)]


def test_workers_that_inherit_a_leak_do_not_multiply_it():
    assert ranks.run(1, growth_with_workers, 12, 4, 3, 0) == [pytest.approx(3, rel=0.2)]


def under_a_limit(monkeypatch, folder, held):
    """A ``before_step`` that shows a cgroup of 1,000 MiB holding ``held(step)`` MiB, and full up with cache."""
    cgroups.mount(monkeypatch, folder, "0::/job\n")

    def before_step(module, _):
        used = held(module.global_step)
        cgroups.write_v2(folder / "job", 1000, used, cache=max(0, 1000 - used))

    return before_step


def grow_to_the_limit(layout, folder, ckpt_path=None):
    saver = ModelCheckpoint(folder / "saved", save_top_k=0)
    trainer = monitored.trainer(layout, [MemoryMonitor(), saver], enable_checkpointing=True)
    rank = trainer.strategy.cluster_environment.global_rank()

    def held(step):
        return 400 + 10 * rank * (5 if ckpt_path else step)

    trainer.fit(Regression(100, under_a_limit(pytest.MonkeyPatch(), folder / str(rank), held)), ckpt_path=ckpt_path)
    return {step: logged["memory/host_used_gib"] * 1024 for step, logged in trainer.logger.steps.items()}


def test_a_growing_run_saves_and_stops_on_all_ranks_before_the_limit(tmp_path):
    outcomes = ranks.launch(2, grow_to_the_limit, "ddp", tmp_path)
    for outcome in outcomes:
        assert outcome.exitcode == 1
        assert outcome.error.startswith("RunStopped: Stopped after step 57, before the host runs out of memory.")
        assert "10.0 MiB a step, most of it on the node of rank 1" in outcome.error
    assert "will reach that limit in about 42 steps" in outcomes[0].output
    assert ranks.run(2, grow_to_the_limit, "ddp", tmp_path, "last")[0] == dict.fromkeys(range(58, 100), 450)


@pytest.mark.filterwarnings("error:Host memory")
@pytest.mark.parametrize(
    "held",
    [
        lambda step: 960 + random.Random(step).randrange(35),
        lambda step: 700 if step < 30 else 995,
        lambda step: 850 + 20 * (step % 8),
    ],
    ids=["noise", "jump", "sawtooth"],
)
def test_a_run_that_is_steady_near_the_limit_goes_on(held, monkeypatch, tmp_path):
    log = watch(Regression(70, under_a_limit(monkeypatch, tmp_path, held)))
    assert log.steps[69]["memory/host_limit_gib"] == 1000 / 1024
    assert log.steps[69]["memory/host_used_gib"] == held(69) / 1024


@pytest.mark.filterwarnings("ignore:Host memory")
@pytest.mark.parametrize("filled", [lambda step: min(step, 28), lambda step: step % 29], ids=["cache", "sawtooth"])
def test_growth_that_ends_four_steps_short_of_the_limit_goes_on(filled, monkeypatch, tmp_path):
    module = Regression(70, under_a_limit(monkeypatch, tmp_path, lambda step: 520 + 15 * filled(step)))
    assert len(watch(module).steps) == 70


@pytest.mark.filterwarnings("ignore:Host memory")
@pytest.mark.parametrize(("mib", "every"), [(30, 1), (5, 1), (80, 8)])
def test_a_leak_is_stopped_with_room_for_the_save_even_if_it_comes_in_bursts(mib, every, monkeypatch, tmp_path):
    def held(step):
        return 520 + mib * (step // every)

    module = Regression(120, under_a_limit(monkeypatch, tmp_path, held))
    with pytest.raises(RuntimeError, match="before the host runs out of memory"):
        watch(module, default_root_dir=tmp_path)
    assert 900 < held(module.global_step - 1) <= 980


@pytest.mark.parametrize(("steps", "monitor"), [(58, MemoryMonitor()), (70, MemoryMonitor(stop_before_limit=False))])
def test_a_leak_only_warns_if_the_run_ends_first_or_if_so_asked(steps, monitor, monkeypatch, tmp_path):
    module = Regression(steps, under_a_limit(monkeypatch, tmp_path, lambda step: 400 + 10 * step))
    with pytest.warns(UserWarning, match="Host memory grows by 10.0 MiB a step"):
        assert len(watch(module, monitor=monitor).steps) == steps


def test_an_unreadable_cgroup_is_left_out_and_explained_once(monkeypatch, tmp_path, caplog):
    cgroups.mount(monkeypatch, tmp_path, "0::/\n")
    (tmp_path / "memory.max").write_text("plenty\n")
    with caplog.at_level(logging.INFO):
        last = watch(Regression(14)).steps[13]
    assert {key for key in last if "host" in key and "pinned" not in key} == {"memory/host_growth_mib_per_step"}
    assert caplog.text.count("MemoryMonitor leaves out a node's use and limit: the cgroup cannot be read") == 1


def hold_gpu_and_pinned_memory(layout):
    def before_step(module, step):
        if step == 1 and module.global_rank == 1:
            torch.empty(512 * MIB, dtype=torch.uint8, device=module.device)
            module.pinned = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)

    log = watch(Regression(3, before_step), layout)
    return log.steps, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]


@pytest.mark.gpu
def test_gpu_figures_are_those_of_the_worst_rank():
    (log, *_), (_, allocated, reserved, total) = monitored.on_ranks("ddp", hold_gpu_and_pinned_memory)
    last = {key.removeprefix("memory/"): value for key, value in log[2].items()}
    assert log[0]["memory/gpu_peak_allocated_gib"] < 0.5 < last["gpu_peak_allocated_gib"] == allocated / 2**30
    assert last["gpu_peak_reserved_gib"] == reserved / 2**30
    assert last["gpu_outside_torch_gib"] > 0.1  # the CUDA contexts alone
    assert 0 < last["gpu_headroom_gib"] < (total - reserved) / 2**30 - 0.1
    assert last["gpu_alloc_retries"] == 0
    assert last["host_pinned_gib"] - log[0]["memory/host_pinned_gib"] == pytest.approx(64 / 1024, abs=0.01)
