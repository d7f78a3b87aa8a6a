import pytest
import torch
from torch import nn
from torch._inductor.codecache import FxGraphHashDetails

from lightning_safety.compat.torch.compile import (
    GRAPH_BREAKS,
    after_forward,
    before_forward,
    block_settings,
    forget_traces,
)


def test_a_graph_break_is_raised_before_anything_runs():
    def breaks(tensor):
        tensor.add_(1)
        torch._dynamo.graph_break()

    tensor = torch.zeros(1)
    with pytest.raises(GRAPH_BREAKS):
        torch.compile(breaks, fullgraph=True, backend="eager")(tensor)
    assert tensor == 0


def test_the_settings_exist_and_are_undone():
    before = torch._dynamo.config.recompile_limit
    with block_settings():
        assert torch._dynamo.config.recompile_limit > before
    assert torch._dynamo.config.recompile_limit == before


@torch.compiler.config.patch(cache_key_tag="mine")
def test_the_reason_becomes_part_of_the_key_of_the_compilers_cache():
    forget_traces(torch.ops.aten.scaled_dot_product_attention.default, "guard")
    assert FxGraphHashDetails(torch.fx.symbolic_trace(lambda x: x), [], {}, []).cache_key_tag == "mine+guard"


def test_the_hooks_get_keywords_and_run_after_earlier_ones():
    module = nn.Identity()
    module.register_forward_hook(lambda _, __, output: output + 1)
    before_forward(module, lambda _, args, kwargs: (args, {"input": kwargs["input"] * 2}))
    after_forward(module, lambda _, __, kwargs, output: output * kwargs["input"])
    assert module(input=torch.tensor(3)) == (3 * 2 + 1) * 6
