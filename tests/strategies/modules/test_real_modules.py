"""What people do in their training steps."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate
from transformers import AutoModel

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

DECAYING = partial(torch.optim.SGD, lr=0.1, weight_decay=0.1, momentum=0.9)  # shows a zero that should be no gradient


def check(options=None, **case):
    parity.assert_parity(options, mean_of_means=True, **case)


def policy_and_reference():
    policy = models.model()
    policy.gradient_checkpointing_enable({"use_reentrant": False})
    return nn.ModuleDict({"policy": policy, "reference": models.model(seed=1).eval().requires_grad_(False)})


def preference_loss(pair, batch):
    chosen, rejected = batch["input_ids"], batch["input_ids"][:, 3:].flip(1)
    margin = 0
    for sign, tokens in ((1, chosen), (-1, rejected)):
        with torch.no_grad():
            baseline = pair["reference"](tokens, labels=tokens).loss
        margin += sign * (baseline - pair["policy"](tokens, labels=tokens).loss)
    return -F.logsigmoid(margin)


@pytest.mark.parametrize("options", [{}, SP, CP], ids=["dp", "sp", "cp"])
def test_two_forwards_of_different_lengths_beside_a_frozen_reference(options):
    ranks.run(2, check, options, build=policy_and_reference, step=preference_loss)


def after_inference(model, batch):
    with torch.inference_mode():
        model(batch["input_ids"])
    return parity.model_loss(model, batch)


def test_a_model_that_first_ran_in_inference_mode_still_trains():
    ranks.run(2, check, SP, step=after_inference)


def modes_in_training():
    pair, modes = policy_and_reference().eval(), set()

    def step(pair, batch):
        modes.add(tuple(pair[name].model.layers[0].training for name in ("policy", "reference")))
        return preference_loss(pair, batch)

    parity.trainer().fit(parity.Task(pair, step), parity.loader([default_collate(models.rows())]))
    return modes


def test_a_model_loaded_in_eval_mode_trains_and_a_frozen_one_stays():
    assert ranks.run(1, modes_in_training) == [{(True, False)}]


class Multimodal(nn.Module):
    """Which encoder, experts and heads run depends on the batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = models.model(auto=AutoModel, seed=1), models.model(auto=AutoModel)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(32, 1) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, batch):
        route = int(batch["route"][0])
        embedded = self.decoder.embed_tokens(batch["input_ids"])
        if route:
            encoded = self.encoder(batch["input_ids"]).last_hidden_state
            embedded = embedded + self.temperature * encoded if route == 1 else embedded  # else computed, and dropped
        hidden = self.decoder(inputs_embeds=embedded).last_hidden_state
        return self.heads[route % 2](self.experts[route % 2](hidden)).square().mean()


def routed(*routes):
    return [row | {"route": route} for row, route in zip(models.rows(len(routes)), routes, strict=True)]


def call(model, batch):
    return model(batch)


@pytest.mark.parametrize(
    ("size", "options", "optimizer"),
    [(2, {}, partial(DECAYING, foreach=True)), (4, SP | RECOMPUTE, DECAYING)],
    ids=["dp", "dp x sp"],
)
def test_parts_that_some_or_all_ranks_do_not_use(size, options, optimizer):
    rows = routed(0, 1, 0, 0, 1, 2, 1, 0)
    ranks.run(size, check, options, build=Multimodal, step=call, rows=rows, micro_batch=1, optimizer=optimizer)


def convolutional():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, bias=False), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)]
    blocks[2][0].weight = blocks[0][0].weight
    return nn.Sequential(*blocks)


def regression(model, batch):
    return F.mse_loss(model(batch).float(), batch.flip(1))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.1)])
def test_a_plain_module_with_batch_norm_and_weights_shared_between_blocks(precision, tolerance):
    rows = list(torch.randn(8, 4, 16, generator=torch.Generator().manual_seed(0)))
    case = {"build": convolutional, "step": regression, "rows": rows}
    ranks.run(2, check, RECOMPUTE, precision=precision, tolerance=tolerance, **case)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16)) for _ in range(2)))


def test_a_plain_module_is_split_by_the_users_plan():
    rows = list(torch.randn(4, 4, 16, generator=torch.Generator().manual_seed(0)))
    options = TP | {"tensor_parallel_plan": {"model.*.0": "colwise", "model.*.2": "rowwise"}}
    ranks.run(2, check, options, build=perceptron, step=regression, rows=rows)


class Manual(parity.Task):
    """Makes two optimizer steps of each batch, a row at a time."""

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch):
        for row in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.step(self.model, {name: value[row : row + 1] for name, value in batch.items()}))
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()


def check_manual():
    rows, (index, _) = models.rows(4), parity.data_ranks({})
    module, plain = Manual(models.model()), models.model()
    parity.trainer().fit(module, parity.loader([default_collate(rows[index::2])]))
    before, optimizer = parity.whole_weights(plain), parity.SGD(plain.parameters())
    for batch in (rows[:2], rows[2:]):
        optimizer.zero_grad()
        parity.model_loss(plain, default_collate(batch)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    parity.assert_same_update(before, parity.whole_weights(module.model), parity.whole_weights(plain), 1e-3)


def test_manual_optimization():
    ranks.run(2, check_manual)


class MadeLate(parity.Task):
    def __init__(self, model, *args):
        super().__init__(None, *args)
        self.later = [model]

    def configure_model(self):
        self.model = self.model or self.later[0]

    def on_train_start(self):
        self.model.gradient_checkpointing_enable({"use_reentrant": True})


def test_a_model_made_in_configure_model_that_turns_checkpointing_on_later():
    ranks.run(2, check, CP, task=MadeLate)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(32, 32, batch_first=True)

    def forward(self, hidden):
        return self.cell(hidden)[0]


def with_a_recurrent_layer():
    model = models.model()
    torch.manual_seed(0)
    model.model.layers[0].mlp = Recurrent()
    return model


def test_a_recurrent_layer_in_a_block_gets_the_whole_sequence():
    ranks.run(2, check, CP, build=with_a_recurrent_layer)
