"""NaN never takes the place of a good checkpoint."""

import math
import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety import PreemptionCheckpoint
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.compat.torch.sharding.dtensor import local
from tests.checkpoint.counter import Counter, fit, trainer
from tests.support import ranks, training


def spoil(tensor_of, value=math.nan):
    return lambda module: training.rank() == 1 and local(tensor_of(module)).fill_(value)


def optimizer(module):
    return module.trainer.optimizers[0]


FAULTS = [
    ("weight has NaN", spoil(lambda m: m.weight), {"filename": "same", "enable_version_counter": False}),
    ("weight has infinity", spoil(lambda m: m.weight, math.inf), {"save_last": True, "save_top_k": 0}),
    ("mask has NaN", spoil(lambda m: m.mask), {"save_last": "link"}),
    ("exp_avg_sq of weight has inf", spoil(lambda m: optimizer(m).state[m.weight]["exp_avg_sq"], math.inf), {}),
    ("learning rate is nan", lambda m: optimizer(m).param_groups[0].update(lr=math.nan), {"monitor": "score"}),
]


def spoil_in_every_way(root):
    for number, (finding, event, options) in enumerate(FAULTS):
        checkpointer = ModelCheckpoint(folder := root / str(number), every_n_train_steps=1, **options)
        with pytest.raises(ValueError, match=f"not saved, because at step 3 .*{finding}"):
            fit(trainer(checkpointer, layout={"async_checkpoint": number % 2 == 0}, max_steps=5), Counter(3, event))
        torch.distributed.barrier()  # rank 0 alone removes old checkpoints
        assert {Manifest.of(path).step for path in folder.glob("*.ckpt")} == {2}
        assert Manifest.of(folder / (checkpointer.best_model_path or checkpointer.last_model_path)).step == 2

    fit(ended := trainer(max_steps=3), Counter(3, FAULTS[0][1]), path=None)
    with pytest.raises(ValueError, match="weight has NaN"):
        ended.save_checkpoint(root / "0/same.ckpt")
    ended.save_checkpoint(root / "0/to-look-into.ckpt")
    assert fit(trainer(ModelCheckpoint(root / "0"), max_steps=3)) == 2

    fit(trainer(ModelCheckpoint(root / "end", "last", every_n_train_steps=1), max_steps=2), Counter(2, FAULTS[-1][1]))
    assert Manifest.of(root / "end/last.ckpt").step == 2, "no step will use that learning rate"


def test_non_finite_weights_or_optimizer_state_on_one_rank_leave_the_good_checkpoint_in_place(tmp_path):
    ranks.run(2, spoil_in_every_way, tmp_path)


def test_a_preempted_run_of_another_strategy_keeps_its_good_checkpoint_too(tmp_path):
    def event(module):
        module.weight.data.fill_(math.nan)
        os.kill(os.getpid(), signal.SIGTERM)

    checkpointer = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_last=True, save_top_k=0)
    with pytest.raises(SystemExit):
        fit(trainer(checkpointer, PreemptionCheckpoint(), strategy="auto", max_steps=5), Counter(3, event), path=None)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 2
