"""Each optimizer on shards, against the same optimizer on a plain copy of the model.

Muon, Rprop and quantized moments turn the last digit of a gradient into a visible difference. So the copy is stepped
with the sharded run's own gradients, gathered, and must then agree closely. Other tests show that those are right.
"""

import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from lightning import LightningModule
from torch import nn, optim
from torch.utils.data import default_collate
from transformers.optimization import Adafactor

from lightning_safety.compat.torch.sharding.dtensor import full, local
from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, SP, TP

HSDP = {"replicate_size": 2}
needs_torchao = pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")


class Net(nn.Module):
    """Some shards are uneven, that of ``row`` is empty on all ranks but one, and ``gain`` is not sharded."""

    def __init__(self, family="llama"):
        super().__init__()
        self.inner = models.model(family, vocab_size=265, intermediate_size=512, num_hidden_layers=1)
        self.row = nn.Parameter(torch.linspace(-1, 1, 4096)[None])
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        return self.inner(**batch).loss * self.gain + self.row.sin().square().mean()


class Combined(optim.Optimizer):
    def __init__(self, parts):
        self.parts, self.defaults, self.state = parts, {}, {}

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def step(self, closure):
        loss = closure()
        for part in self.parts:
            part.step()
        return loss

    def zero_grad(self, set_to_none=True):
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


class ClipsFirst(optim.Adafactor):
    def step(self, closure):
        loss = closure()
        nn.utils.clip_grad_value_([p for group in self.param_groups for p in group["params"]], 0.01)
        super().step()
        return loss


def pair(weights):
    """Muon and AdamW, or Adafactor in Muon's place where torch is too old for it."""
    matrices, others = ([p for p in weights if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [getattr(optim, "Muon", optim.Adafactor)(matrices, lr=0.02), optim.AdamW(others, 0.01, fused=True)]


def low_bit(name, weights, **settings):
    import torchao.optim

    return getattr(torchao.optim, name)(weights, lr=0.01, **settings)


OPTIMIZERS = {
    "Adafactor": partial(optim.Adafactor, weight_decay=0.1),
    "Adafactor of transformers": partial(Adafactor, beta1=0.9, weight_decay=0.1),
    "Rprop": optim.Rprop,
    "a pair": pair,
    "a combined pair": lambda weights: Combined(pair(weights)),
}
OTHERS = {
    "a subclass": ClipsFirst,
    "Adafactor, foreach": partial(optim.Adafactor, foreach=True),
    **{
        name: partial(getattr(optim, name), foreach=True)
        for name in ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    },
}
LOW_BIT = {name: partial(low_bit, name) for name in ["AdamW8bit", "AdamW4bit", "AdamWFp8"]}
LOW_BIT["one shape"] = lambda weights: low_bit("AdamW8bit", [p for p in weights if p.shape == (512, 32)])


def as_list(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


class Plain:
    def __init__(self, make, family, dtype):
        self.net = Net(family).to(ranks.DEVICE, dtype)
        self.optimizers = as_list(make(list(self.net.parameters())))

    def step(self, sharded):
        for mine, theirs in zip(self.net.parameters(), sharded.parameters(), strict=True):
            mine.grad = full(theirs.grad).to(mine.device, copy=True)
        for optimizer in self.optimizers:
            optimizer.step(lambda: None)


class Trains(LightningModule):
    def __init__(self, make, family="llama", plain=None):
        super().__init__()
        self.net, self.make, self.plain = Net(family), make, plain
        self.automatic_optimization = make is not pair

    def configure_optimizers(self):
        return self.make(list(self.parameters()))

    def training_step(self, batch):
        loss = self.net(batch)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()
        return None

    def on_before_optimizer_step(self, optimizer):
        if self.plain and optimizer is self.trainer.optimizers[0]:
            self.plain.step(self.net)


def fit(module, options, epochs, ckpt_path=None, **settings):
    index, _ = parity.data_ranks(options)
    batches = parity.loader([default_collate(models.rows(2, seed=2 * index + step)) for step in range(2)])
    trainer = parity.trainer(options | {"verify": False}, max_epochs=epochs, **settings)
    trainer.fit(module, batches, ckpt_path=ckpt_path)
    return trainer


def train_and_resume(folder, names, options, other=None, family="llama", precision="32-true", stance="force_eager"):
    """Two steps, a checkpoint, and two more steps: in the same layout, or in the other one."""
    torch.compiler.set_stance(stance)
    for name in names:
        make, path = (OPTIMIZERS | OTHERS | LOW_BIT)[name], folder / f"{name}.ckpt"
        plain = Plain(make, family, torch.bfloat16 if precision == "bf16-true" else torch.float32)
        before = parity.whole_weights(plain.net)
        fit(Trains(make, family, plain), options, 1, precision=precision).save_checkpoint(path)
        resumed = Trains(make, family, plain)
        fit(resumed, options if other is None else other, 2, path, precision=precision)
        got = parity.whole_weights(resumed.net)
        try:
            parity.assert_same_update(before, got, parity.whole_weights(plain.net), 1e-3)
            if other is None:
                fit(unbroken := Trains(make, family), options, 2, precision=precision)
                torch.testing.assert_close(got, parity.whole_weights(unbroken.net), rtol=0, atol=0)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


@pytest.mark.slow
def test_optimizers_that_need_whole_tensors_are_exact_and_resume_in_another_layout(tmp_path):
    ranks.run(2, train_and_resume, tmp_path, list(OPTIMIZERS), {}, TP)


@needs_torchao
def test_8_bit_adam_is_exact_and_resumes_in_another_layout(tmp_path):
    ranks.run(2, train_and_resume, tmp_path, ["AdamW8bit"], TP, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options", "other", "family"),
    [
        (2, OFFLOAD, None, "llama"),
        (2, SP, CP | OFFLOAD, "mixtral"),
        (4, TP, HSDP, "llama"),
    ],
    ids=["offload, bit for bit", "experts, sp to cp", "dp x tp to hsdp"],
)
def test_every_layout(tmp_path, size, options, other, family):
    names = ["Adafactor of transformers", "Rprop", "a combined pair", *["AdamW8bit"] * bool(find_spec("torchao"))]
    ranks.run(size, train_and_resume, tmp_path, names, options, other, family)


@pytest.mark.slow
def test_the_rest_of_torch_optim(tmp_path):
    ranks.run(2, train_and_resume, tmp_path, list(OTHERS), TP, {})


@pytest.mark.slow
def test_fp32_state_beside_bf16_weights_resumes_bit_for_bit(tmp_path):
    names = ["Adafactor of transformers", *["AdamW8bit"] * bool(find_spec("torchao"))]
    ranks.run(2, train_and_resume, tmp_path, names, {}, precision="bf16-true")


@pytest.mark.slow
@needs_torchao
def test_4_bit_and_fp8_adam(tmp_path):
    ranks.run(2, train_and_resume, tmp_path, ["AdamW4bit", "AdamWFp8"], {}, TP)


@pytest.mark.slow
@needs_torchao
def test_8_bit_adam_compiled_as_it_is_in_use(tmp_path):
    ranks.run(2, train_and_resume, tmp_path, ["one shape"], {}, stance="default")


def replicas_after_random_rounding():
    torch.compiler.set_stance("force_eager")
    torch.manual_seed(parity.data_ranks({})[0])
    module = Trains(partial(low_bit, "AdamW8bit", bf16_stochastic_round=True))
    fit(module, HSDP, 1, precision="bf16-true")
    return [local(parameter).float().tolist() for parameter in module.parameters()]


@pytest.mark.slow
@needs_torchao
def test_replicas_round_alike():
    first, second = ranks.run(2, replicas_after_random_rounding)
    assert first == second


def whole_runs(folder, options):
    parity.assert_parity(options, optimizer=optim.Adafactor)
    search = partial(optim.LBFGS, lr=0.5, max_iter=3, line_search_fn="strong_wolfe")
    index, count = parity.data_ranks(options)
    build, rows = partial(models.model, vocab_size=97), models.rows(4)
    batches = parity.loader([default_collate(rows[index::count])])
    (first := parity.trainer(options)).fit(parity.Task(build(), optimizer=search), batches)
    first.save_checkpoint(folder / "first.ckpt")
    module, plain = parity.Task(build(), optimizer=search), build()
    parity.trainer(options, max_epochs=2).fit(module, batches, ckpt_path=folder / "first.ckpt")
    before, optimizer = parity.whole_weights(plain), search(plain.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := parity.model_loss(plain, default_collate(rows))).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    parity.assert_same_update(before, parity.whole_weights(module.model), parity.whole_weights(plain), 1e-3)


@pytest.mark.parametrize("options", [{}, pytest.param(TP, marks=pytest.mark.slow)], ids=["dp", "tp"])
def test_adafactor_and_lbfgs_take_one_process_s_steps_on_uneven_labels(tmp_path, options):
    ranks.run(2, whole_runs, tmp_path, options)


class Signs(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            weight.add_(weight.grad.sign(), alpha=-0.01)
        return loss


class Renamed(optim.AdamW):
    pass


class StepsItsOwn(Trains):
    def on_train_batch_end(self, *_):
        Signs(self.parameters()).step(lambda: None)


class NotesWarnings(Trains):
    def on_train_start(self):
        self.said = [str(warning.message) for warning in self.caught if "vouch" in str(warning.message)]


def meet_strangers():
    said = {}
    for make in (Signs, ClipsFirst, Renamed, optim.Adafactor):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module = NotesWarnings(make)
            module.caught = caught
            assert fit(module, {}, 1).global_step == 2
        said[make.__name__] = module.said
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module := StepsItsOwn(optim.AdamW), {}, 1)
    assert module.global_rank or any("vouch for the optimizer Signs" in str(warning.message) for warning in caught)
    with pytest.raises(ValueError, match=r"SparseAdam takes only sparse.*Use Adam"):
        fit(module := Trains(optim.SparseAdam), {}, 1)
    assert module.global_step == 0
    return said


def test_an_optimizer_that_we_cannot_vouch_for_is_named_before_step_one():
    said = ranks.run(2, meet_strangers)[0]
    assert {name: len(messages) for name, messages in said.items()} == {
        "Signs": 1,
        "ClipsFirst": 1,
        "Renamed": 0,
        "Adafactor": 0,
    }
    assert all(name in message for name, messages in said.items() for message in messages)


def count_hook_calls():
    seen = []

    def make(weights):
        optimizer = optim.Adafactor(weights)
        optimizer.register_step_post_hook(lambda own, *_: seen.append(own.param_groups[0]["params"] == weights))
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = fit(Trains(make), {}, 1)
    state = trainer.optimizers[0].state[trainer.lightning_module.net.inner.model.norm.weight]
    return seen, local(state["variance"]).shape


def test_hooks_and_schedulers_see_one_step_and_the_state_stays_sharded():
    assert ranks.run(2, count_hook_calls) == [([True, True], (16,))] * 2
