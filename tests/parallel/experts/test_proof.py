"""``verify`` proves expert parallelism on a twin, and looks at a second step."""

from functools import partial

import pytest
import torch

from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.parallel.options import Options
from lightning_safety.preflight.verify import verify
from tests.parallel.experts.cases import EP, STACKS, adapted, experts_of, mixtral, run
from tests.preflight.test_verify import hooked
from tests.support import models, training
from tests.support.layouts import CP


def lines_for(module, **layout):
    torch.distributed.init_process_group("gloo")
    options = Options(**EP, **layout)
    return verify(module, build_mesh(options.topology(training.rank(), 2), torch.device("cpu")), options)


def proves_a_shrunken_twin_and_leaves_a_dense_model_out():
    large = partial(mixtral, hidden_size=256, head_dim=64, intermediate_size=384, num_local_experts=8)
    module = torch.nn.ModuleList([adapted(large, parameters=STACKS), models.model()])
    assert lines_for(module) == ["verified: MixtralForCausalLM is exact with expert_parallel_size=2 on a small twin"]


def spoils_a_share_from_its_second_call(experts, hidden, choices, weights):
    """As a kernel does that reads memory which it did not write."""
    output, calls = type(experts).forward(experts, hidden, choices, weights), experts.calls
    experts.calls += 1
    return output * torch.nan if calls and len(experts.down_proj) < 4 else output


def refuses_a_fault_of_the_second_step():
    experts = experts_of(model := mixtral())[1]
    experts.calls, experts.forward = 0, partial(spoils_a_share_from_its_second_call, experts)
    with pytest.raises(ValueError, match=r"not exact with expert_parallel_size=2.*layers.1.mlp.*in step 2"):
        lines_for(model)


def offers_no_layout_that_leaves_the_experts_no_ranks():
    with pytest.raises(ValueError, match=r"is not exact with context_parallel_size=2.*Train with data parallelism"):
        lines_for(hooked(mixtral), **CP)


def test_a_fault_that_shows_from_the_second_step_is_refused():
    run(2, {"it": refuses_a_fault_of_the_second_step})


@pytest.mark.slow
def test_a_large_model_with_adapters_is_proved_and_a_refusal_keeps_its_cause():
    run(2, {"large": proves_a_shrunken_twin_and_leaves_a_dense_model_out})
    run(2, {"cause": offers_no_layout_that_leaves_the_experts_no_ranks})
