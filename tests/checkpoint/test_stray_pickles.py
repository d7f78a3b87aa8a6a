"""Sharded tensors that are saved past the Trainer."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from tests.support import ranks, training


def save_by_hand(path):
    trainer, module = training.trainer(max_steps=1), training.Module()
    trainer.fit(module, training.loader())
    state = module.state_dict()
    on_host = {name: value.cpu() for name, value in state.items()}
    for value in (state, module.model.lm_head.state_dict(), trainer.optimizers[0].state_dict(), on_host):
        for save in (pickle.dump, torch.save):
            with pytest.warns(UserWarning, match="only this rank's shard.*trainer.save_checkpoint"):
                save(value, stream := io.BytesIO())
    shard = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)["model.lm_head.weight"]
    assert shard.to_local().equal(on_host["model.lm_head.weight"].to_local())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*this rank's shard")
        trainer.save_checkpoint(path)
        copy.deepcopy(state)
        whole = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        torch.save(whole, io.BytesIO())


def test_pickling_a_shard_warns_and_the_remedies_do_not(tmp_path):
    ranks.run(2, save_by_hand, tmp_path / "run.ckpt")
