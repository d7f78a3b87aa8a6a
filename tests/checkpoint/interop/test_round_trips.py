"""State that our strategy keeps in a form of its own, handed from DDP to it and back."""

import io
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch import callbacks
from torch.optim.swa_utils import SWALR

from lightning_safety.checkpoint.interop.withheld import load_withholding, withheld_in
from lightning_safety.checkpoint.optimizer import optimizer_state, set_optimizer_state
from tests.checkpoint.interop import runs
from tests.strategies.test_optimizers import Combined, low_bit, pair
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


def test_of_what_lies_inside_a_class_only_the_formulas_of_an_older_swalr_are_read():
    torch.save([SWALR._cosine_anneal, SWALR.get_lr, getattr], stream := io.BytesIO())
    formula, *others = load_withholding(io.BytesIO(stream.getvalue()))
    assert formula is SWALR._cosine_anneal
    assert [withheld_in(other) for other in others] == [["builtins.getattr"]] * 2


def hand_a_combined_optimizer_to_ddp(folder):
    class Learner(runs.Learner):
        def configure_optimizers(self):
            return Combined(pair([parameter for parameter in self.parameters() if parameter.requires_grad]))

    def fit(strategy, epochs, resumed=None):
        trainer = runs.trainer(strategy, max_epochs=epochs, use_distributed_sampler=False)
        trainer.fit(module := Learner(), runs.loader(), ckpt_path=resumed)
        return module

    fit(runs.ours(), 1).trainer.save_checkpoint(path := folder / "first.ckpt")
    runs.assert_same_weights(fit("ddp", 2, path), fit("ddp", 2))


@pytest.mark.slow
def test_an_optimizer_with_a_state_in_its_own_form_goes_on_without_our_strategy(tmp_path):
    ranks.run(2, hand_a_combined_optimizer_to_ddp, tmp_path)


class Wrapper(torch.optim.Optimizer):
    """As Lookahead's implementations do, it shows the state of the optimizer inside as its own."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    state = property(lambda self: self.inner.state)

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@needs_torchao
def test_quantized_moments_reach_a_wrapped_optimizer_and_are_refused_for_a_plain_one():
    layer = torch.nn.Linear(64, 64, bias=False)
    first, second = (low_bit("AdamW8bit", layer.parameters()) for _ in range(2))
    moment = first._new_buffer(layer.weight, True).copy_(layer.weight.detach())
    first.state[layer.weight] = {"step": torch.tensor(1.0), "exp_avg": moment}
    state = optimizer_state(first, layer)
    set_optimizer_state(Wrapper(second), layer, state)
    assert second.state[layer.weight]["exp_avg"].dequantize().equal(moment.dequantize())
    with pytest.raises(ValueError, match=r"quantized moments.*AdamW cannot use"):
        set_optimizer_state(torch.optim.AdamW(layer.parameters()), layer, state)
