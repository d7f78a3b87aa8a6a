"""Planning, the registry of linear layers, the slot for conversions, and the chain of wrappers."""

import logging
from dataclasses import FrozenInstanceError

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from lightning_safety.distributed.sync_check import RanksOutOfStep
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.block import Attention, PerToken, Unit
from lightning_safety.parallel.plan.branches import Branch
from lightning_safety.parallel.plan.linear import LINEAR_KINDS, LinearKind
from lightning_safety.parallel.plan.module import make_plan
from lightning_safety.parallel.plan.tensor_parallel.styles import COLWISE, ROWWISE
from lightning_safety.parallel.transforms.block import CONVERSIONS
from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP


def everything_about(model):
    return [
        {name: (id(value), len(value) if isinstance(value, dict) else 0) for name, value in vars(part).items()}
        for part in model.modules()
    ]


def test_planning_changes_nothing_and_gives_a_frozen_plan():
    model = models.model()
    before = everything_about(model)
    (stack,) = make_plan(model, Options(**SP, **CP)).stacks
    assert everything_about(model) == before

    plan = stack.blocks[1]
    assert (plan.styles["mlp.up_proj"], plan.styles["self_attn.o_proj"]) == (COLWISE, ROWWISE)
    assert plan.branches["mlp"] == Branch.ALL_GATHER | Branch.REDUCE_SCATTER
    assert plan.branches["input_layernorm"] == Branch.LOCAL
    assert [plan.per_token(name) for name in ("position_ids", "attention_mask")] == [PerToken.POSITIONS, None]
    assert plan.units == (Unit("", "across_tensor"),)
    with pytest.raises(FrozenInstanceError):
        plan.units = ()
    with pytest.raises(TypeError):
        plan.styles["mlp"] = COLWISE


def test_attention_that_may_build_its_own_masks_is_known_without_a_split_sequence():
    model = models.model("phi3")
    model.model.layers[0].self_attn.mixer = nn.Conv1d(1, 1, 1)
    (stack,) = make_plan(model, Options(**TP)).stacks
    expected = [Attention(on_chunks=False, has_all_heads=True), Attention(on_chunks=True, has_all_heads=True)]
    assert [plan.attention["self_attn"] for plan in stack.blocks[:2]] == expected
    assert not stack.blocks[0].branches


class ScaledLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale = nn.Parameter(1 + torch.rand(self.out_features))

    def forward(self, hidden):
        return (torch.matmul(hidden, self.weight.T) + self.bias) * self.scale


def with_scaled_layers():
    model = models.model()
    torch.manual_seed(0)
    for layer in model.model.layers:
        for name in ("gate_proj", "up_proj", "down_proj"):
            setattr(layer.mlp, name, ScaledLinear(*getattr(layer.mlp, name).weight.shape[::-1]))
    return model


def train_scaled_layers():
    with pytest.raises(ValueError, match=r"gate_proj \(ScaledLinear\) has the parameter weight"):
        parity.assert_parity(TP, build=with_scaled_layers)
    LINEAR_KINDS[ScaledLinear] = LinearKind(per_output=("scale",))
    mlp = parity.assert_parity(TP, build=with_scaled_layers).model.model.layers[0].mlp
    return [tuple(weight.to_local().shape) for weight in (mlp.up_proj.weight, mlp.up_proj.scale, mlp.down_proj.weight)]


def test_a_linear_layer_with_its_own_forward_is_split_through_one_registry_entry():
    assert ranks.run(2, train_scaled_layers)[0] == [(24, 32), (24,), (32, 24)]


class CountingLinear(nn.Linear):
    widths = set()  # noqa: RUF012

    def forward(self, hidden):
        self.widths.add(len(self.weight))
        return F.linear(hidden, self.weight)


def convert(plan, _options):
    old = plan.block.mlp.up_proj
    plan.block.mlp.up_proj = CountingLinear(old.in_features, old.out_features, bias=False, device="meta")
    plan.block.mlp.up_proj.weight = old.weight


def train_converted():
    CONVERSIONS.append(convert)
    parity.assert_parity(SP | {"verify": False})
    return CountingLinear.widths


def test_a_converted_module_is_split_and_sharded_in_the_place_of_the_old_one():
    assert ranks.run(2, train_converted)[0] == {24}


def log_the_chain():
    logger = logging.getLogger("lightning_safety")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    batches = parity.loader([default_collate(models.rows(2))])
    parity.trainer(SP | RECOMPUTE | {"verify": False}).fit(parity.Task(models.model()), batches)


def test_the_debug_log_has_each_blocks_chain():
    outcome, _ = ranks.launch(2, log_the_chain)
    chain = "gather for inference > FSDP > write audit > split sequence > recompute > local weights > forward"
    assert (outcome.error, f"model.model.layers.1: {chain}\n" in outcome.output) == (None, True), outcome.output


def train_with_a_hook_in_float32():
    model, seen = models.model(), set()
    first = model.model.layers[0]
    first.register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
    first.input_layernorm.register_forward_pre_hook(lambda _, args: seen.add(args[0].dtype))
    batches = parity.loader([default_collate(models.rows(2))])
    parity.trainer({"verify": False}, precision="bf16-true").fit(parity.Task(model), batches)
    return seen


def test_the_hidden_states_are_cast_after_the_users_hooks():
    assert ranks.run(1, train_with_a_hook_in_float32) == [{torch.bfloat16}]


def read_alone(model, batch):
    loss = parity.model_loss(model, batch)
    if torch.distributed.get_rank() == 0:
        next(model.model.layers[0].mlp.parameters()).tolist()
    return loss


def stray_in_a_step():
    batches = parity.loader([default_collate(models.rows(2))])
    with pytest.raises(RanksOutOfStep):
        parity.trainer(TP | {"verify": False}).fit(parity.Task(models.model(), read_alone), batches)


def test_a_rank_that_strays_in_a_step_is_found_without_data_parallelism():
    ranks.run(2, stray_in_a_step)
