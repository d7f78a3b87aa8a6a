"""However often a job is preempted, it keeps no more checkpoints than after the first time."""

import os
import signal
from contextlib import suppress

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_safety import PreemptionCheckpoint
from tests.checkpoint.counter import Counter, fit, trainer
from tests.support import ranks


def kept(folder):
    return sorted(path.name for path in folder.rglob("*.ckpt") if not path.is_symlink())


def preempt_thrice(folder, checkpointers, number=signal.SIGTERM, path="last", **options):
    for start in (0, 3, 6):
        module = Counter(start + 3, lambda _: os.kill(os.getpid(), number))
        with pytest.raises(SystemExit):
            fit(trainer(*checkpointers(), PreemptionCheckpoint(), default_root_dir=folder, **options), module, path)
        assert module.first_step == start, folder
    return kept(folder)


def preempt_in_every_way(root, strategy):
    def keeping(folder, **options):
        return lambda: [ModelCheckpoint(folder, "{step}", every_n_train_steps=2, **options)]

    for mode in (None, True, "link"):
        found = preempt_thrice(root / str(mode), keeping(root / str(mode), save_last=mode), strategy=strategy)
        assert found == ["last.ckpt", "step=8.ckpt"], mode
    assert preempt_thrice(root / "none", list, strategy=strategy) == ["last.ckpt"]

    for start, event in ((0, signal.SIGTERM), (3, signal.SIGWINCH), (6, signal.SIGTERM)):  # the second run ends well
        checkpointer, module = (
            ModelCheckpoint(save_last=True),
            Counter(start + 3, lambda _, e=event: os.kill(os.getpid(), e)),
        )
        options = {"logger": CSVLogger(root / "logs"), "default_root_dir": root / "logs", "max_steps": start + 3}
        with suppress(SystemExit):
            fit(trainer(checkpointer, PreemptionCheckpoint(), strategy=strategy, **options), module)
        assert module.first_step == start
    assert kept(root / "logs/checkpoints") == ["last.ckpt"]

    (root / "scontrol").write_text("#!/bin/sh\n")
    (root / "scontrol").chmod(0o755)
    os.environ |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    os.environ |= {"SLURM_NODEID": "0", "SLURM_LOCALID": "0", "PATH": f"{root}:{os.environ['PATH']}"}
    slurm = {"strategy": strategy, "plugins": [SLURMEnvironment()]}
    assert preempt_thrice(root / "slurm", list, signal.SIGUSR1, None, **slurm) == ["last.ckpt"]
    assert [path.name for path in root.glob("slurm/hpc*")] == ["hpc_ckpt_3.ckpt"]

    another_runs, module = root / "slurm/hpc_ckpt_3.ckpt", Counter(12, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(SystemExit):
        fit(trainer(PreemptionCheckpoint(), default_root_dir=root / "fork", **slurm), module, another_runs)
    assert (root / "fork/hpc_ckpt_1.ckpt").exists()
    assert another_runs.exists()

    if strategy is None:  # without our callback: killed outright, or requeued by Lightning's own handler
        for steps in (2, 4, 6):
            fit(trainer(*keeping(root / "killed")(), max_steps=steps))
            fit(run := trainer(max_steps=steps, default_root_dir=root / "stock", **slurm), path=None)
            run.save_checkpoint(root / f"stock/hpc_ckpt_{steps}.ckpt")
        assert (kept(root / "killed"), kept(root / "stock")) == (["step=6.ckpt"], ["hpc_ckpt_6.ckpt"])


@pytest.mark.parametrize("strategy", [None, "auto"], ids=["ours", "another"])
def test_preemptions_do_not_pile_up(tmp_path, strategy):
    ranks.run(1, preempt_in_every_way, tmp_path, strategy)
