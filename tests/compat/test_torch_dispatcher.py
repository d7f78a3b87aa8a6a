import torch
from torch._inductor.codecache import FxGraphHashDetails

from lightning_safety.compat.torch_dispatcher import forget_traces


@torch.compiler.config.patch(cache_key_tag="mine")
def test_the_reason_becomes_part_of_the_key_of_the_compilers_cache():
    forget_traces(torch.ops.aten.scaled_dot_product_attention.default, "guard")
    assert FxGraphHashDetails(torch.fx.symbolic_trace(lambda x: x), [], {}, []).cache_key_tag == "mine+guard"
