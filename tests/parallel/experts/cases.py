"""Mixtures of experts at toy size, and a launch for many cases."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_safety.compat.experts import has_experts_interface
from tests.support import models, parity, ranks

EP = {"expert_parallel_size": 2}
QUICK = {"verify": False, "timeout": 60}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
HAS_INTERFACE = find_spec("transformers.integrations.moe") is not None

needs_interface = pytest.mark.skipif(not HAS_INTERFACE, reason="this transformers has no experts interface")

mixtral = partial(models.model, "mixtral")
gpt_oss = partial(models.model, "gpt_oss", num_experts_per_tok=2)
qwen2_moe = partial(models.model, "qwen2_moe", num_experts_per_tok=2, shared_expert_intermediate_size=24)


def experts_of(model):
    return list(filter(has_experts_interface, model.modules()))


def run(size, cases):
    """Each case is a function that all ranks call."""
    if not HAS_INTERFACE:
        pytest.skip(needs_interface.kwargs["reason"])
    ranks.run(size, _run, cases)


def _run(cases):
    for name, case in cases.items():
        print("case:", name, flush=True)
        case()


def three_steps(options, build=mixtral, kind="right", **settings):
    count = parity.data_ranks(options)[1] * settings.get("accumulate_grad_batches", 1)
    return parity.assert_parity(QUICK | options, build=build, rows=models.rows(6 * count, kind=kind), **settings)


def exact(options, build=mixtral, **settings):
    """A case: three steps give the weights of one plain process."""
    return partial(three_steps, options, build, **settings)


def adapted(build=mixtral, modules=("q_proj", "v_proj"), parameters=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = LoraConfig(r=3, target_modules=list(modules), target_parameters=parameters, init_lora_weights=False)
        return get_peft_model(build(), config)


def lopsided(build=mixtral, **changes):
    """All tokens go to the first two experts, so that a rank's experts get none."""

    def redirect(_, args):
        return args[0], args[1] % 2, args[2]

    model = build(**changes)
    for experts in experts_of(model):
        experts.register_forward_pre_hook(redirect)
    return model


def with_nan_in_new_memory(case):
    """What a kernel leaves unwritten then shows at once, and not by chance in a later step."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    case()
    torch.use_deterministic_algorithms(False)
