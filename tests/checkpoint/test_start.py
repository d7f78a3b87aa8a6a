"""What is found, and what is tried, before step 1."""

import errno
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety.callbacks._shared.last_checkpoint import warn_if_a_stop_cannot_save
from tests.checkpoint.counter import Counter, fit, trainer
from tests.support import ranks, training


def resume_beside_damage(root):
    def resume(*folders):
        checkpointers = [ModelCheckpoint(f, every_n_train_steps=99 + n) for n, f in enumerate(folders)]
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            return fit(trainer(*checkpointers, max_steps=5)), " ".join(str(warning.message) for warning in warned)

    fit(trainer(ModelCheckpoint(root / "run", "{step}", every_n_train_steps=2, save_top_k=-1), max_steps=4))
    for name, harm in {"lost": Path.unlink, "cut": lambda file: file.write_text("{")}.items():
        old, new = (shutil.copytree(root / "run", root / f"{name}-{age}") for age in ("old", "new"))
        harm(old / "step=2.ckpt/checkpoint.json")
        harm(new / "step=4.ckpt/checkpoint.json")
        step, said = resume(old)
        assert step == 4
        assert "step=2.ckpt is damaged" in said
        with pytest.raises(ValueError, match=r"step=4\.ckpt is damaged"):
            resume(new)
        shutil.rmtree(old / "step=4.ckpt")
        with pytest.raises(ValueError, match=r"step=2\.ckpt is damaged"):
            resume(old)
        assert resume(old, root / "run")[0] == 4


def test_last_refuses_a_damaged_newest_checkpoint_and_names_a_damaged_older_one(tmp_path):
    ranks.run(1, resume_beside_damage, tmp_path)


def start_on_nodes_that_share_nothing(root):
    """Each rank works in a folder of its own, so a relative path is one that only it sees."""
    fit(trainer(ModelCheckpoint(root, "saved", every_n_train_steps=2), max_steps=2))
    for seer in (0, 1):
        if training.rank() == seer:
            shutil.copytree(root, f"run{seer}")
        for path in ("last", f"run{seer}/saved.ckpt"):
            with pytest.raises(
                ValueError, match=rf"not see the same checkpoint.*rank {seer} found \S*saved.ckpt \(step"
            ):
                fit(trainer(ModelCheckpoint(f"run{seer}"), max_steps=3), path=path)
    shutil.copytree(root, "copy")
    assert fit(trainer(max_steps=3), path="copy/saved.ckpt") == 2

    def refused(folder, match):
        run = trainer(checkpointer := ModelCheckpoint(), max_steps=3)
        checkpointer.dirpath = str(folder)
        with pytest.raises(OSError, match=f"cannot take checkpoints: .*{match}"):
            fit(run, path=None)
        assert run.global_step == 0
        run.strategy.barrier()
        assert not folder.parent.exists()

    refused(Path("/proc/self/cwd/local/run"), r"Not every rank can see.*\(on rank 1\)")
    with mock.patch.object(Path, "mkdir", side_effect=OSError(errno.EROFS, os.strerror(errno.EROFS))):
        refused(root / "new/run", "Read-only.*writable")


def test_a_checkpoint_or_folder_that_not_all_ranks_can_use_is_refused_by_all_before_step_one(tmp_path):
    ranks.run(2, start_on_nodes_that_share_nothing, tmp_path)


def test_a_folder_that_only_a_stop_would_need_gets_a_warning(tmp_path):
    (tmp_path / "checkpoints").touch()
    run = trainer(strategy="auto", default_root_dir=tmp_path)
    run.strategy.connect(Counter())
    with pytest.warns(UserWarning, match="If this run is preempted, it cannot save"):
        warn_if_a_stop_cannot_save(run)
