"""Code that takes shards for plain tensors is told what to do, wherever in a step it runs."""

import pytest
import torch

from lightning_safety.strategies import remedies
from tests.support import parity, ranks
from tests.support.habits import Base, batches
from tests.support.layouts import TP


def clip_by_hand(module):
    """Under tensor parallelism the gradients lie on several meshes, which one operator cannot mix."""
    norm = torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).norm()
    for parameter in module.parameters():
        parameter.grad.div_(norm.clamp(min=1))


class ClipsAfterBackward(Base):
    def on_after_backward(self):
        clip_by_hand(self)


class Manual(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.model(**batch).loss)
        self.before_stepping()
        self.optimizers().step()

    def before_stepping(self):
        pass


class ClipsInTheStep(Manual):
    def before_stepping(self):
        clip_by_hand(self)


class ClipsAfterManualBackward(Manual, ClipsAfterBackward):
    pass


class Flattens(torch.optim.SGD):
    def step(self, closure):
        closure()
        torch.cat([parameter.grad.flatten() for parameter in self.param_groups[0]["params"]])


class FlattensInTheStep(Manual):
    def configure_optimizers(self):
        return Flattens(self.parameters())


class FailsInTheModel(Base):
    def on_train_start(self):
        def fail(*_):
            raise ValueError("This layer takes no DTensor.")

        self.model.lm_head.register_forward_pre_hook(fail)


def fail_in_every_way():
    for kind, remedy in [
        (ClipsAfterBackward, remedies.SHARDS),
        (ClipsInTheStep, remedies.SHARDS),
        (ClipsAfterManualBackward, remedies.SHARDS),
        (FlattensInTheStep, remedies.OPTIMIZER),
    ]:
        with pytest.raises(RuntimeError, match="The error was") as failure:
            parity.trainer(TP).fit(kind(), batches())
        assert str(failure.value).startswith(remedy), kind
        assert str(failure.value).count("The error was") == 1, kind
    with pytest.raises(ValueError, match=r"^This layer"):
        parity.trainer(TP).fit(FailsInTheModel(), batches())


def test_each_failure_gets_its_own_remedy_once_and_the_models_get_none():
    ranks.run(2, fail_in_every_way)
