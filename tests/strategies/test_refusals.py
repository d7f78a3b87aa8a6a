"""What cannot be exact raises a ValueError on every rank, before the first step."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy
from tests.support import models, parity, ranks
from tests.support.layouts import CP, TP


def quantized():
    model = models.model()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    return model


def with_dora():
    return get_peft_model(models.model(), LoraConfig(r=2, target_modules=["o_proj"], use_dora=True))


def with_prefixes():
    return get_peft_model(models.model(), PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))


def differs_by_rank():
    return models.model(intermediate_size=48 + int(os.environ["RANK"]))


REFUSALS = [
    ({"tensor_parallel_size": 3}, models.model, "does not divide the number of ranks, 2"),
    (TP, partial(models.model, num_key_value_heads=1), "1 key/value heads. Use 1, or split the sequence"),
    (TP, partial(models.model, intermediate_size=49), "49 features in model.model.layers.0.mlp"),
    (CP, partial(models.model, "mamba"), "state-space"),
    (CP, partial(nn.Linear, 2, 2), "Hugging Face model"),
    (TP, partial(nn.Linear, 2, 2), "would split nothing"),
    (TP | {"tensor_parallel_plan": {"mlp.up_proj": "diagonal"}}, models.model, "unknown style 'diagonal'"),
    (TP | {"tensor_parallel_plan": {"mlp.upp_proj": "colwise"}}, models.model, "matches no module"),
    (TP, with_dora, "lora_magnitude_vector"),
    (TP, with_prefixes, "Prefix tuning"),
    ({}, quantized, "model.lm_head.weight (torch.int8) is quantized"),
    ({"wrap": [nn.GRU]}, models.model, "wrap names GRU"),
    ({}, differs_by_rank, "rank 1 differs from rank 0's"),
]


def refusals():
    messages = []
    for options, build, _ in REFUSALS:
        with pytest.raises(ValueError) as refusal:  # noqa: PT011  (the test compares the messages)
            parity.trainer(options).fit(parity.Task(build(), step=None), DataLoader(models.rows()))
        messages.append(str(refusal.value))
    return messages


def test_each_refusal_names_its_cause_on_every_rank():
    for messages in ranks.run(2, refusals):
        for message, (*_, cause) in zip(messages, REFUSALS, strict=True):
            assert cause in message


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 0},
        {"context_parallel_size": 1.5},
        {"sequence_parallel": True},
        {"activation_checkpointing": "some"},
        {"cpu_offload": "no"},
        {"loss_weighting": "sample"},
        {"wrap": [3]},
        {"timeout": 0},
        {"timeout": timedelta(0)},
        {"timeout": False},
        {"timeout": float("nan")},
        {"async_checkpoint": "no"},
        {"timeout": "long"},
    ],
    ids=str,
)
def test_wrong_arguments_fail_in_the_constructor(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FSDP2SafeStrategy(**options)


def fit_with_an_early_optimizer():
    model = models.model()
    optimizer = parity.SGD(model.parameters())
    with pytest.raises(ValueError, match="collect them inside configure_optimizers"):
        parity.trainer().fit(parity.Task(model, optimizer=lambda _: optimizer), DataLoader(models.rows(1)))


def test_an_optimizer_that_holds_the_unsharded_parameters_is_refused():
    ranks.run(1, fit_with_an_early_optimizer)


def fit_twice(second):
    module = parity.Task(models.model())
    parity.trainer().fit(module, DataLoader(models.rows(1)))
    with pytest.raises(ValueError, match="already sharded, with other options"):
        parity.trainer(second).fit(module, DataLoader(models.rows(1)))


def test_a_sharded_module_cannot_change_its_layout():
    ranks.run(2, fit_twice, TP)
