import pytest
import torch

from lightning_safety.compat.torch_compile import GRAPH_BREAKS, block_settings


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
