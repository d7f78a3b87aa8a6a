"""``verify=True`` refuses what a split would get wrong, wherever the fault sits, and otherwise leaves no trace."""

import logging
import os
import random
import warnings
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers.models.llama.modeling_llama import LlamaMLP

from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.parallel.options import Options
from lightning_safety.preflight.verify import verify
from tests.support import models, parity, ranks
from tests.support.layouts import CP, SP, TP

LARGE = {"hidden_size": 512, "intermediate_size": 640, "num_attention_heads": 8, "head_dim": 64, "num_hidden_layers": 3}
UNFUSED = {"tensor_parallel_plan": {"mlp.gate_up_proj": "colwise", "mlp.down_proj": "rowwise"}}


def shifted(hidden):
    return hidden + hidden.roll(1, dims=1)


class Shifting(nn.Module):
    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        return self.inner(shifted(hidden)) * self.gain


def large():
    """Large enough for its twin to be shrunk."""
    return models.model(**LARGE)


def replaced(build):
    model = build()
    model.model.layers[-1].mlp = Shifting(model.model.layers[-1].mlp, model.config.hidden_size)
    return model


def hooked(build):
    model = build()
    model.model.layers[-1].mlp.register_forward_hook(lambda _, __, output: shifted(output))
    return model


def closed_over(build):
    model = build()
    original = model.model.layers[-1].mlp.forward
    model.model.layers[-1].mlp.forward = lambda hidden: shifted(original(hidden))
    return model


def bound(build):
    """As Liger patches an instance."""
    model = build()
    mlp = model.model.layers[-1].mlp
    mlp.forward = MethodType(lambda self, hidden: shifted(LlamaMLP.forward(self, hidden)), mlp)
    return model


def backward_only():
    def reverse_gradient(_, __, output):
        output.register_hook(lambda gradient: gradient.flip(1))

    model = models.model()
    model.model.layers[0].mlp.register_forward_hook(reverse_gradient)
    return model


def with_lora(build):
    return get_peft_model(build(), LoraConfig(r=4, target_modules=["k_proj", "o_proj", "down_proj"]))


FAULTS = {
    "a fused projection split as a plain one": (
        TP | UNFUSED,
        partial(models.model, "phi3"),
        "output of model.layers.0.mlp",
        "tensor_parallel_size=2 without your tensor_parallel_plan; context_parallel_size=2",
    ),
    "a plan entry that crashes": (
        TP | {"tensor_parallel_plan": {"layers.*.self_attn.o_proj": "colwise"}},
        models.model,
        "model.layers.0.self_attn.o_proj fails",
    ),
    "a replaced module": (CP, partial(replaced, models.model), "layers.1.mlp", "exact: tensor_parallel_size=2. Or"),
    "a hook": (CP, partial(hooked, models.model), "output of model.layers.1.mlp is the first"),
    "a hook on gradients": (CP, backward_only, "the gradient of model.layers.0."),
    "a replaced module in a large model": (CP, partial(replaced, large), "layers.2.mlp"),
    "a closure in a large model": (CP, partial(closed_over, large), "output of model.layers.2.mlp is the first"),
    "a bound method under LoRA": (CP, partial(with_lora, partial(bound, large)), "model.layers.2.mlp is the first"),
}


def refusal(fault):
    options, build, *_ = FAULTS[fault]
    model = build()
    with pytest.raises(ValueError, match="is not exact") as raised:
        parity.trainer(options).fit(parity.Task(model, step=None), DataLoader(models.rows()))
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return str(raised.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refused_alike_on_every_rank_and_named(fault):
    first, second = ranks.run(2, refusal, fault)
    assert first == second
    for words in FAULTS[fault][2:]:
        assert words in first


def train_unverified():
    with pytest.raises(AssertionError, match="is off by"):
        parity.assert_parity(CP | {"verify": False}, build=partial(hooked, models.model))


def test_without_verify_such_a_fault_trains_to_other_weights():
    ranks.run(2, train_unverified)


def lines(model, options):
    """What ``verify`` says, called as the strategy calls it."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if ranks.ON_GPU else "gloo")
    options, device = Options(**options), torch.device("cuda:0" if ranks.ON_GPU else "cpu")
    topology = options.topology(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return " ".join(verify(model, build_mesh(topology, device), options))


def prove_without_trace():
    def state():
        weights = {name: (p.tolist(), p.grad, p.requires_grad) for name, p in model.named_parameters()}
        streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return weights, streams, model.training, model.config.to_dict(), torch.get_float32_matmul_precision(), [*seen]

    model, seen = with_lora(partial(models.model, attention_dropout=0.5)).eval(), []
    model.get_base_model().model.layers[0].register_forward_hook(lambda *_: seen.append("called"))
    torch.set_float32_matmul_precision("medium")
    before = state()
    with torch.inference_mode():
        assert lines(model, SP).startswith("verified")
    assert state() == before


def test_a_proof_leaves_weights_random_state_and_the_records_of_hooks_alone():
    ranks.run(2, prove_without_trace)


def prove_then_patch_the_class():
    assert lines(models.model(), CP) == lines(models.model(), CP)
    activation = type(models.model().model.layers[0].mlp.act_fn)
    activation.forward = lambda _, hidden: shifted(hidden)
    with pytest.raises(ValueError, match="act_fn is the first"):
        lines(models.model(), CP)


def test_an_earlier_proof_does_not_cover_changed_code():
    ranks.run(2, prove_then_patch_the_class)


def gaps():
    def fail_on_rank_one(*_):
        assert os.environ["RANK"] == "0", "only here"

    failing, steered, noisy, outside = models.model(), models.model(), models.model(), nn.Linear(32, 32)
    failing.model.norm.register_forward_hook(fail_on_rank_one)
    steered.model.norm.register_forward_hook(lambda _, __, output: outside.to(output.device)(output))
    noisy.model.norm.register_forward_hook(lambda _, __, output: output + torch.randn_like(output))
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(2)))
    plan = {"tensor_parallel_plan": {"*.0": "colwise", "*.1": "rowwise"}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [lines(failing, CP), lines(steered, CP), lines(noisy, CP), lines(plain, TP | plan)]
    assert outside.weight.grad is None
    return found, [str(warning.message) for warning in caught if "unproved" in str(warning.message)]


def test_where_no_twin_works_every_rank_calls_the_layout_unproved_and_rank_zero_warns():
    (first, warned), (second, others) = ranks.run(2, gaps)
    assert first == second
    assert not others
    for line, warning in zip(first, warned, strict=True):
        assert line in warning
        assert "data parallelism alone" in warning
    for line, reason in zip(first, ["only here", "from outside", "random numbers", "not a Hugging Face"], strict=True):
        assert line.startswith("unproved")
        assert reason in line


def start_up(options):
    logging.getLogger("lightning.pytorch").addHandler(logging.StreamHandler())
    parity.trainer(options).fit(parity.Task(models.model()), DataLoader(models.rows(1)))


def test_the_start_up_lines_report_the_proof_of_a_mesh_with_data_ranks():
    output = ranks.launch(4, start_up, SP)[0].output
    assert "verified: LlamaForCausalLM is exact with tensor_parallel_size=2, sequence_parallel=True" in output


def prove_flash_attention():
    model = large()
    model.config._attn_implementation = "flash_attention_2"
    return lines(model, CP | {"precision": "bf16-mixed", "compile": True})


def test_whatever_the_twin_does_otherwise_than_the_run_is_named():
    unlike = "in 32-true in place of bf16-mixed, uncompiled, with eager attention in place of flash_attention_2"
    assert ranks.run(2, prove_flash_attention)[0].endswith(unlike)


def with_reentrant_checkpointing():
    model = models.model()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return lines(model, CP)


def test_a_model_with_reentrant_checkpointing_is_proved():
    assert all(line.startswith("verified") for line in ranks.run(2, with_reentrant_checkpointing))
