import os

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP


def masks(options):
    """Where dropout struck, on the MLP's width and on its output, and a number drawn by the step itself."""
    model, struck = models.model(), {}
    torch.manual_seed(int(os.environ["RANK"]))
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Sequential(mlp.act_fn, nn.Dropout(0.5))
    mlp.act_fn.register_forward_hook(lambda *hook: struck.update(width=(hook[2] == 0).tolist()))
    mlp.register_forward_hook(lambda *hook: nn.functional.dropout(hook[2], 0.5))
    mlp.register_forward_hook(lambda *hook: struck.update(output=(hook[2] == 0).tolist()))

    def step(model, batch):
        loss = parity.model_loss(model, batch)
        struck["step"] = torch.rand(()).item()
        return loss

    batch = default_collate(models.rows(2, kind="full"))
    parity.trainer(options | {"verify": False}).fit(parity.Task(model, step), parity.loader([batch]))
    return struck


@pytest.mark.parametrize(
    ("options", "shared"), [(TP, {"output", "step"}), (SP, {"step"}), (CP, {"step"})], ids=["tp", "sp", "cp"]
)
def test_peers_drop_the_same_of_what_they_share_and_differently_otherwise(options, shared):
    first, second = ranks.run(2, masks, options)
    assert {name for name in first if first[name] == second[name]} == shared


def train_with_and_without_recomputation():
    weights = []
    for options in (SP, SP | RECOMPUTE):
        torch.manual_seed(0)
        module = parity.Task(models.model("gpt_neox", attention_dropout=0.3, hidden_dropout=0.3))
        parity.trainer(options).fit(module, parity.loader([default_collate(models.rows())] * 2))
        weights.append(parity.whole_weights(module))
    torch.testing.assert_close(*weights)


def test_recomputation_draws_the_same_masks():
    ranks.run(2, train_with_and_without_recomputation)
