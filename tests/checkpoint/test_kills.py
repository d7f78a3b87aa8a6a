"""Kill a rank before each operation by which a save changes or syncs a file, in turn, and resume.

The suite tries a seeded sample of the operations. ``ALL_KILLS=1`` tries every one.
"""

import itertools
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from lightning import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_safety.checkpoint.storage.paths import locate
from tests.checkpoint.test_save import verified_step
from tests.support import ranks, s3, training

OPERATIONS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate", "sync"}
STEPS = 3
SAMPLE = {0: 2, 1: 1}  # for each victim; rank 0 does most of the work

pytestmark = pytest.mark.slow


class Small(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class History(Callback):
    """The state after each step, from the one at which the run starts."""

    def __init__(self):
        self.states = {}

    def note(self, trainer, *_):
        self.states[trainer.global_step] = training.state(trainer)

    on_train_start = on_train_batch_end = note


def fit(folder, save_last, background, steps, *callbacks):
    if folder.parent.name == "mounted":
        s3.mount(folder)
    seed_everything(0)
    checkpointer = ModelCheckpoint(str(folder), "{step}", every_n_train_steps=1, save_last=save_last)
    layout = {"async_checkpoint": background, "timeout": 20 if ranks.ON_GPU else None}  # NCCL may miss a rank's death
    trainer = training.trainer(*callbacks, checkpointer, layout=layout, max_steps=steps)
    trainer.fit(Small(), DataLoader(torch.randn(16, 4), shuffle=True), ckpt_path="last")


def fit_until_killed(folder, save_last, background, step, victim, fatal):
    """Step 1 makes the checkpoints. Step 2 makes one, overwrites or moves "last", and removes the other."""
    operations, sync = [], os.fsync

    def before(event, arguments):
        # shutil.rmtree removes by names that are relative to an open folder.
        is_ours = event in ("os.remove", "os.rmdir", "sync") or any(str(folder) in str(a) for a in arguments[:2])
        only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_ours and not only_reads:
            if len(operations) == fatal and training.rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            operations.append(event)

    class Arm(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step:
                trainer.strategy._checkpoints.saver.wait()
                os.fsync = lambda descriptor: sys.audit("sync") or sync(descriptor)
                sys.addaudithook(lambda event, arguments: event in OPERATIONS and before(event, arguments))

    fit(folder, save_last, background, step, Arm())
    return list(operations)


def resume_each(folders, save_last, background):
    unbroken = History()
    fit(folders[0].parent / "unbroken", save_last, background, STEPS, unbroken)
    starts = []
    for folder in folders:
        fit(folder, save_last, background, STEPS, resumed := History())
        for step, state in resumed.states.items():
            assert not training.differences(unbroken.states[step], state), f"{folder}, step {step}"
        starts.append(min(resumed.states))
    return starts


def published_step(folder):
    """Each checkpoint that has a manifest must be whole."""
    return max(
        (verified_step(file.parent) for file in folder.glob("[!.]*/checkpoint.json") if file.is_file()), default=0
    )


def resume_and_check(published, save_last, background):
    """``published`` has the step of the newest checkpoint that a kill left in each folder."""
    (resumed, other) = ranks.launch(2, resume_each, list(published), save_last, background, timeout=3000)
    assert resumed.value == other.value == list(published.values()), resumed.error
    for folder in published:
        assert published_step(folder) == verified_step(folder / "last.ckpt") == STEPS
        names = {path.name for path in folder.iterdir()}
        assert names <= {"last.ckpt", *(f"step={n + 1}.ckpt" for n in range(STEPS))}, "debris is left"
        assert all(len(list(path.iterdir())) == 2 for path in folder.iterdir()), "old data are left in a checkpoint"
    print(f"{len(published)} kills")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("save_last", "background", "step", "place"),
    [
        pytest.param(True, False, 2, "disk", id="copy-foreground", marks=pytest.mark.slow),
        pytest.param(True, True, 2, "disk", id="copy-background"),
        pytest.param("link", False, 2, "disk", id="link-foreground"),
        pytest.param("link", True, 2, "disk", id="link-background", marks=pytest.mark.slow),
        pytest.param("link", True, 1, "disk", id="first-save", marks=pytest.mark.slow),
        pytest.param(True, False, 2, "mounted", id="mounted-copy", marks=pytest.mark.slow),
        pytest.param("link", True, 2, "mounted", id="mounted-link", marks=pytest.mark.slow),
        pytest.param("link", False, 1, "mounted", id="mounted-first-save", marks=pytest.mark.slow),
    ],
)
def test_after_a_kill_at_any_file_operation_the_newest_whole_checkpoint_is_resumed(
    tmp_path, save_last, background, step, place
):
    (root := tmp_path / place).mkdir()
    operations = ranks.run(2, fit_until_killed, root / "counted", save_last, background, step, None, None)
    assert {"os.remove", "sync"} <= set(operations[0])
    assert ("os.rename" in operations[0]) == (place == "disk")
    assert {"open", "sync"} <= set(operations[1])
    chance, published = random.Random(f"{save_last} {background} {step}"), {}

    def kill(victim, fatal):
        folder = root / f"rank{victim}-operation{fatal}"
        outcomes = ranks.launch(2, fit_until_killed, folder, save_last, background, step, victim, fatal)
        assert outcomes[victim].exitcode == -signal.SIGKILL
        return folder, published_step(folder)

    for victim in (0, 1):
        points = range(len(operations[victim]))
        points = points if os.environ.get("ALL_KILLS") else sorted(chance.sample(points, SAMPLE[victim]))
        with ThreadPoolExecutor(3) as pool:
            found = dict(pool.map(partial(kill, victim), points))
        steps = [step - 1, *found.values()]
        assert steps == sorted(steps), "a kill lost a checkpoint that had been whole"
        published |= found

    resume_and_check(published, save_last, background)


def fit_to_be_killed(folder, save_last, background, pids):
    class Arm(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                trainer.strategy._checkpoints.saver.wait()
                (pids / str(training.rank())).write_text(str(os.getpid()))
                trainer.strategy.barrier()

    fit(folder, save_last, background, 2, Arm())


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("save_last", "background"), [(True, False), ("link", True)], ids=["copy", "link"])
def test_ten_kills_in_saves_to_s3_each_leave_a_whole_checkpoint(store, tmp_path, save_last, background):
    """The server kills a rank on the arrival of a request that writes or deletes, in the saves of step 2."""

    def launch(name, victim=0, fatal=None):
        (pids := tmp_path / name).mkdir()
        numbers = itertools.count()

        def before(method, _):
            if method not in ("GET", "HEAD") and len(list(pids.iterdir())) == 2 and next(numbers) == fatal:
                os.kill(int((pids / str(victim)).read_text()), signal.SIGKILL)

        store.before = before
        outcomes = ranks.launch(2, fit_to_be_killed, folder := locate(store.url) / name, save_last, background, pids)
        assert outcomes[victim].exitcode == (0 if fatal is None else -signal.SIGKILL), outcomes[victim].output
        return folder, next(numbers)

    _, requests = launch("counted")
    points = range(requests) if os.environ.get("ALL_KILLS") else [n * (requests - 1) // 9 for n in range(10)]
    folders = [launch(f"request{fatal}", int(n % 3 == 1), fatal)[0] for n, fatal in enumerate(points)]
    published = {folder: published_step(folder) for folder in folders}
    assert len(published) >= 10
    assert set(published.values()) == {1, 2}
    resume_and_check(published, save_last, background)
