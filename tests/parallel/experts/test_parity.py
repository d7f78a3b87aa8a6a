"""With ``expert_parallel_size``, three steps give the weights of one plain process."""

import logging
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch

from tests.parallel.experts.cases import (
    EP,
    STACKS,
    adapted,
    exact,
    experts_of,
    gpt_oss,
    lopsided,
    mixtral,
    qwen2_moe,
    run,
    three_steps,
    with_nan_in_new_memory,
)
from tests.parallel.test_compile import record_graphs
from tests.support import parity
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

WITH_ROUTERS = [*STACKS, "mlp.gate.weight"]
DECAYING = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


def eager(**changes):
    model = mixtral(**changes)
    model.set_experts_implementation("eager")
    return model


def holds_its_own_experts():
    logging.getLogger("torch.distributed.tensor._redistribute").addHandler(warned := BufferingHandler(100))
    module = three_steps(EP | {"verify": True}, gpt_oss, gradient_clip_val=0.1)
    assert not warned.buffer, "gathering the experts is harmless"
    for experts in experts_of(module):
        assert all((len(weight), len(weight.to_local())) == (4, 2) for weight in experts.parameters())


def test_each_rank_keeps_half_the_experts_also_if_they_get_no_token():
    idle = exact(EP | RECOMPUTE, lopsided, optimizer=DECAYING)
    run(2, {"biases, clipped": holds_its_own_experts, "idle": partial(with_nan_in_new_memory, idle)})


def test_with_tensor_and_with_context_parallelism_on_four_ranks():
    run(4, {"shared experts": exact(EP | SP, qwen2_moe), "cp": exact(CP | {"expert_parallel_size": 4})})


def balanced_loss(model, batch):
    output = model(**batch, use_cache=False, output_router_logits=True)
    return output.loss + output.aux_loss


def compiled(options):
    stock = torch.compile
    graphs = record_graphs()
    three_steps(options | {"compile": True})
    torch.compile = stock
    assert graphs


def half_precision(layout):
    """Rounding tips some routers' ties, so the reference is the same run without expert parallelism."""
    before = parity.whole_weights(mixtral())
    trained = [three_steps(options, precision="bf16-mixed", tolerance=1) for options in (EP | layout, layout)]
    parity.assert_same_update(before, *(parity.whole_weights(each.model) for each in trained), tolerance=0.15)


def test_in_bf16():
    run(2, {"recomputed": partial(half_precision, RECOMPUTE)})


def never_waits_for_the_choices():
    module = three_steps(TP | RECOMPUTE, partial(lopsided, gpt_oss))
    with torch.no_grad(), torch.profiler.profile() as profile:
        module.model(torch.arange(3, 12, device=module.device)[None])
    can_skip = "_is_expert_parallel" in vars(experts_of(gpt_oss())[0])  # which transformers 5.17 cannot
    assert ("aten::nonzero" in {event.name for event in profile.events()}) != can_skip


@pytest.mark.slow
def test_beside_the_other_options():
    run(
        2,
        {
            "balance loss": exact(EP, step=balanced_loss, mean_of_means=True),
            "balance loss, cp": exact(EP | CP, step=balanced_loss, mean_of_means=True),
            "accumulation": exact(EP | {"reshard_after_forward": False}, accumulate_grad_batches=2),
            "offload": exact(EP | OFFLOAD | {"activation_checkpointing": "offload"}, qwen2_moe),
            "selective": exact(EP | {"activation_checkpointing": "selective", "fused_loss": True}, kind="packed"),
            "padding_free": exact(EP | {"padding_free": True, "verify": True}),
            "an idle loop over experts": exact(EP, partial(lopsided, eager), optimizer=DECAYING),
            "bf16, cp": partial(half_precision, CP),
            "compile": partial(compiled, EP | RECOMPUTE),
            "tensor parallelism alone": partial(with_nan_in_new_memory, never_waits_for_the_choices),
        },
    )


@pytest.mark.slow
def test_lora_on_attention_and_on_the_experts():
    one_each = partial(gpt_oss, num_local_experts=2)
    uneven = partial(mixtral, hidden_size=36, num_local_experts=6, intermediate_size=44)
    run(
        2,
        {
            "attention": exact(EP | RECOMPUTE, adapted),
            "experts": exact(EP | RECOMPUTE | {"verify": True}, partial(adapted, parameters=STACKS)),
            "routers too, tp alone": exact(SP | {"verify": True}, partial(adapted, parameters=WITH_ROUTERS)),
            "one transposed expert each": exact(EP, partial(adapted, one_each, (), STACKS)),
        },
    )
    run(3, {"rows that do not divide": exact({"expert_parallel_size": 3}, partial(adapted, uneven, (), STACKS))})


@pytest.mark.slow
def test_the_other_layouts_on_four_ranks():
    run(
        4,
        {
            "replicas": exact(EP | {"replicate_size": 2}, gradient_clip_val=0.1),
            "tp": exact(EP | TP | {"verify": True}, gpt_oss, gradient_clip_val=0.1),
            "sp": exact(EP | SP | RECOMPUTE, step=balanced_loss, mean_of_means=True),
            "sp and cp": exact(EP | SP | CP, partial(adapted, qwen2_moe, parameters=WITH_ROUTERS)),
        },
    )
