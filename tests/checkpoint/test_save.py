"""Saves that fail, and saves in the background."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety.checkpoint import save
from lightning_safety.checkpoint.storage import drafts, folder, shards
from lightning_safety.checkpoint.storage.manifest import Manifest, fingerprint
from lightning_safety.compat.torch.sharding.dtensor import local
from tests.support import ranks, training, waiting

BACKGROUND = {"async_checkpoint": True}


def verified_step(path):
    manifest = Manifest.of(path)
    manifest.verify(path, manifest.files)
    return manifest.step


def fill_the_disk(root, background):
    """From step 2 on, the system lets rank 1 write no file as large as its shards."""

    class Limit(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.strategy._checkpoints.saver.wait()
            if trainer.global_step == 2 and trainer.global_rank == 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, resource.RLIM_INFINITY))

    checkpointer = ModelCheckpoint(root, "{step}", every_n_train_steps=1, save_last=True)
    trainer = training.trainer(Limit(), checkpointer, layout={"async_checkpoint": background}, max_steps=3)
    trainer.fit(training.Module(), training.loader())


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_full_disk_on_one_rank_is_the_error_of_all_and_the_previous_checkpoints_stay(tmp_path, background):
    errors = [outcome.error for outcome in ranks.launch(2, fill_the_disk, tmp_path, background)]
    assert errors[0] == errors[1]
    assert errors[0].startswith(f"OSError: Could not save the checkpoint {tmp_path}/step=2.ckpt")
    assert "File too large (on rank 1)" in errors[0]
    assert {path.name: verified_step(path) for path in tmp_path.iterdir()} == {"last.ckpt": 1, "step=1.ckpt": 1}


def save_where_it_cannot(root):
    class SaveOnce(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                trainer.save_checkpoint(root / "file" / "run.ckpt")

    trainer = training.trainer(SaveOnce(), layout=BACKGROUND, max_steps=200)
    with pytest.raises(OSError, match=r"Could not save.*run\.ckpt.*must be writable"):
        trainer.fit(training.Module(), training.loader())
    with pytest.raises(OSError, match=r"Could not save.*Not a directory"):
        trainer.save_checkpoint(root / "file" / "run.ckpt")
    with pytest.raises(OSError, match=r"Could not save.*Not every rank can see"):
        trainer.save_checkpoint("memory://bucket/run.ckpt")
    trainer.save_checkpoint(root / "run.ckpt")
    return trainer.global_step


def test_an_unwritable_folder_stops_all_ranks_at_the_same_step_without_waiting_for_the_next_save(tmp_path):
    (tmp_path / "file").touch()
    first, second = ranks.run(2, save_where_it_cannot, tmp_path)
    assert first == second == verified_step(tmp_path / "run.ckpt") < 200


def train_on_while_saving(root):
    """The writing of step 2 is held back until step 3 is done."""
    gate, write, buffers, states = threading.Event(), save.write_shards, set(), {}

    def held_back(data, tensors, hosts):
        assert gate.wait(60), "training waited for the save"
        buffers.add(tuple(local(tensor).data_ptr() for tensor in tensors.values()))
        return write(data, tensors, hosts)

    class Look(Callback):
        def on_train_batch_end(self, trainer, *_):
            states[trainer.global_step] = training.state(trainer)
            if trainer.global_step == 3:
                assert not list(root.glob("*.ckpt"))
                assert checkpointer.file_exists(root / "step=2.ckpt", trainer), "the name could be given out twice"
                trainer.strategy.barrier()
                gate.set()

    save.write_shards, shards.FILE_BYTES = held_back, 30_000
    checkpointer = ModelCheckpoint(root, "{step}", every_n_train_steps=2, save_last=True, save_top_k=-1)
    training.trainer(Look(), checkpointer, layout=BACKGROUND, max_steps=4).fit(training.Module(), training.loader())
    assert len(buffers) == 1
    for name, step in (("step=2", 2), ("step=4", 4), ("last", 4)):
        trainer = training.trainer(max_steps=step)
        trainer.fit(training.Module(seed=1), training.loader(), ckpt_path=root / f"{name}.ckpt")
        assert not training.differences(states[step], training.state(trainer)), name


def test_a_background_save_holds_the_step_at_which_it_began_and_reuses_its_buffer(tmp_path):
    ranks.run(2, train_on_while_saving, tmp_path)
    assert len(list(tmp_path.glob("last.ckpt/*/*.distcp"))) > 4


def list_after_slow_removals(root):
    remove = folder.remove

    def slowly(path):
        time.sleep(0.5)
        remove(path)

    folder.remove = slowly
    checkpointer = ModelCheckpoint(root, "{step}", every_n_train_steps=1)
    training.trainer(checkpointer, layout=BACKGROUND, max_steps=2).fit(training.Module(), training.loader())
    return [path.name for path in root.iterdir()]


def test_when_fit_returns_on_any_rank_the_old_checkpoints_are_gone(tmp_path):
    assert ranks.run(2, list_after_slow_removals, tmp_path) == [["step=2.ckpt"]] * 2


def stay_in_the_last_hook(root, background):
    class Upload(Callback):
        def on_train_end(self, trainer, _):
            if trainer.is_global_zero:
                waiting.until((root / "returned").exists)

    checkpointer = ModelCheckpoint(root, "{step}", every_n_train_steps=1)
    trainer = training.trainer(Upload(), checkpointer, layout={"async_checkpoint": background}, max_steps=2)
    trainer.fit(training.Module(), training.loader())
    (root / "returned").touch()


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_no_rank_waits_for_what_rank_0_does_in_on_train_end(tmp_path, background):
    outcomes = ranks.launch(2, stay_in_the_last_hook, tmp_path, background, timeout=60)
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]


def change_between_two_saves(root):
    class Twice(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.save_checkpoint(root / "plain.ckpt")
            local(module.model.lm_head.weight).data.fill_(7)  # as a moving average is swapped in
            trainer.save_checkpoint(root / "changed.ckpt")

    training.trainer(Twice(), layout=BACKGROUND, max_steps=1).fit(training.Module(), training.loader())


def test_a_second_save_of_one_step_sees_weights_that_changed_in_between(tmp_path):
    ranks.run(1, change_between_two_saves, tmp_path)
    plain, changed = (
        shards.Shards(next(tmp_path.glob(f"{name}.ckpt/data-*"))).read("state_dict/model.lm_head.weight")
        for name in ("plain", "changed")
    )
    assert torch.all(changed == 7)
    assert torch.all(plain != 7)


def test_a_file_that_a_kill_caught_being_replaced_by_a_folder_is_put_back(tmp_path):
    (tmp_path / "last.ckpt").write_text("of another strategy")
    draft = drafts.Draft(tmp_path / "last.ckpt")
    (tmp_path / "last.ckpt").rename(draft.folder / drafts.REPLACED)
    draft.close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["of another strategy"]


def sweep_while_another_saves(root):
    trainer = training.trainer(max_steps=1)
    trainer.fit(training.Module(), training.loader())
    trainer.save_checkpoint(root / "other.ckpt")


def test_the_draft_of_a_live_job_is_not_taken_for_debris_on_this_machine_or_another(tmp_path, monkeypatch):
    (tmp_path / ".partial-dead").mkdir()
    here = drafts.Draft(tmp_path / "mine.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another node")
        patch.setattr("os.getpid", lambda: 2**30)  # which no process here has
        elsewhere, abandoned = drafts.Draft(tmp_path / "mine.ckpt"), drafts.Draft(tmp_path / "mine.ckpt")
    for path in (abandoned.folder, *abandoned.folder.rglob("*")):
        os.utime(path, (0, time.time() - 2 * 3600))
    ranks.run(1, sweep_while_another_saves, tmp_path)
    assert set(tmp_path.iterdir()) == {here.folder, elsewhere.folder, tmp_path / "other.ckpt"}


def save_step(path, step):
    draft = drafts.Draft(path)
    draft.make_room()
    for name in (".metadata", "rank-0.pkl"):
        (draft.data / name).write_text(str(step))
    files = {file.name: fingerprint(file) for file in draft.data.iterdir()}
    draft.publish(Manifest(draft.data.name, time.time(), step, True, 1, 1, files).to_json(), files)
    draft.close()


@pytest.mark.parametrize("is_first_save", [True, False])
def test_another_job_may_save_to_the_same_path_just_before_the_rename_that_publishes(
    tmp_path, monkeypatch, is_first_save
):
    path, replace = tmp_path / "last.ckpt", Path.replace
    if not is_first_save:
        save_step(path, 1)

    def overtaken(source, target):
        monkeypatch.undo()
        drafts.sweep(tmp_path)
        save_step(path, 2)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    save_step(path, 3)
    assert verified_step(path) == 3
    assert (len(list(tmp_path.iterdir())), len(list(path.iterdir()))) == (1, 2)
