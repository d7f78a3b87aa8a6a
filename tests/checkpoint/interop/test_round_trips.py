"""State that our strategy keeps in a form of its own, handed from DDP to it and back."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch import callbacks

from tests.checkpoint.interop import runs
from tests.strategies.test_optimizers import low_bit
from tests.support import ranks


def moving_average():
    return [callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))]


def stochastic_average():
    return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2, device=None)]


def hand_over(folder, make_optimizer, make_callbacks):
    """Every rank gets the whole batch, so that gradients are equal to the bit, and no moment is rounded otherwise."""

    class Learner(runs.Learner):
        def configure_optimizers(self):
            return make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])

    def fit(strategy, name, resumed=None):
        saver = callbacks.ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        trainer = runs.trainer(strategy, saver, *make_callbacks(), max_epochs=4, use_distributed_sampler=False)
        trainer.fit(module := Learner(width=64), runs.loader(), ckpt_path=resumed)
        return module

    unbroken = fit("ddp", "first")
    runs.assert_same_weights(fit(runs.ours(), "second", folder / "first" / "epoch=1.ckpt"), unbroken)
    runs.assert_same_weights(fit("ddp", "third", folder / "second" / "epoch=2.ckpt"), unbroken)


SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
needs_averaging = pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="needs a newer Lightning")
needs_torchao = pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_optimizer", "make_callbacks"),
    [
        pytest.param(torch.optim.Adafactor, list, id="Adafactor"),
        pytest.param(partial(low_bit, "AdamW8bit"), list, id="AdamW8bit", marks=needs_torchao),
        pytest.param(SGD, moving_average, id="WeightAveraging", marks=needs_averaging),
        pytest.param(SGD, stochastic_average, id="StochasticWeightAveraging"),
    ],
)
def test_the_run_ends_as_an_unbroken_one(tmp_path, make_optimizer, make_callbacks):
    ranks.run(2, hand_over, tmp_path, make_optimizer, make_callbacks)
