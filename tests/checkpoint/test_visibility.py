"""File systems on which a machine remembers for a while that a name was missing."""

import os
import time

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoint.counter import fit, trainer
from tests.support import ranks, s3, training


def remember_missing_names(root, seconds):
    """As a client does that no listing makes forget. Names below a missing one are missing too."""
    missing, hidden = {}, []

    def remembering(stat):
        def call(path, *args, **kwargs):
            if not str(path).startswith(str(root)):
                return stat(path, *args, **kwargs)
            if any(f"{path}/".startswith(f"{name}/") and time.monotonic() < end for name, end in missing.items()):
                hidden.append(os.access(path, os.F_OK))
                raise FileNotFoundError(2, "No such file or directory", str(path))
            if not os.access(path, os.F_OK):
                missing[str(path)] = time.monotonic() + seconds
            return stat(path, *args, **kwargs)

        return call

    os.stat, os.lstat = remembering(os.stat), remembering(os.lstat)
    return hidden


def save_and_resume(root):
    hidden = remember_missing_names(root, 1) if training.rank() else []
    s3.mount(root / "mounted")
    for folder in (root / "disk", root / "mounted"):
        run = trainer(ModelCheckpoint(folder, "first", every_n_train_steps=1), max_steps=1)
        fit(run, path=None)
        assert not (folder / "second.ckpt").exists()
        run.strategy.barrier()
        run.save_checkpoint(folder / "second.ckpt")
        assert fit(trainer(max_steps=2), path=folder / "second.ckpt") == 1
    return any(hidden)


def test_a_rank_that_looked_too_early_saves_and_resumes_all_the_same(tmp_path):
    assert ranks.run(2, save_and_resume, tmp_path) == [False, True]
