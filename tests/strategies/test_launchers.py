"""Ranks that something other than torchrun has started. The example's test covers Lightning's own launcher."""

import os

from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from tests.support import models, parity, ranks


def fit_under_slurm():
    rank = os.environ["RANK"]
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    slurm = {"NTASKS": "2", "NTASKS_PER_NODE": "1", "PROCID": rank, "NODEID": rank, "LOCALID": "0", "JOB_NAME": "job"}
    os.environ.update({f"SLURM_{name}": value for name, value in slurm.items()})
    trainer = ranks.trainer(strategy="fsdp2_safe", devices=1, num_nodes=2, max_epochs=1)
    module = parity.Task(models.model())
    trainer.fit(module, DataLoader(models.rows(4), batch_size=2))
    assert isinstance(trainer.strategy.cluster_environment, SLURMEnvironment)
    return parity.whole_weights(module.model)


def test_two_slurm_nodes_train_with_the_registered_name_and_lightnings_sampler():
    plain = models.model()
    before = parity.whole_weights(plain)
    parity.model_loss(plain, next(iter(DataLoader(models.rows(4), batch_size=4)))).backward()
    parity.SGD(plain.parameters()).step()
    for weights in ranks.run(2, fit_under_slurm):
        parity.assert_same_update(before, weights, parity.whole_weights(plain), 1e-3)
