import pytest
import torch
from torch.nn import functional

from lightning_safety.preflight.memory.allocation_trace import AllocationTracer, at_peak
from lightning_safety.preflight.memory.fake_tensors import FakeTensors
from lightning_safety.preflight.memory.kernels import as_on_cuda


def test_a_terabyte_is_counted_and_not_allocated():
    tracer = AllocationTracer(vocabulary=2**19)
    with FakeTensors(tracer):
        torch.ones(2**19, 2**19).T.exp_().sum(0)
    assert at_peak(tracer.allocations)[0] == {"logits": 2**40 + 2**21}


def test_what_steers_a_model_keeps_its_values():
    with FakeTensors(AllocationTracer(None)):
        assert (torch.arange(6) % 4).diff().eq(1).tolist() == [True, True, True, False, True]
        assert not torch.empty(3).isnan().any()


@pytest.mark.parametrize("tokens", [64, 2**20])
def test_a_router_spreads_the_tokens_evenly_over_the_experts(tokens):
    with FakeTensors(AllocationTracer(None)):
        chosen = functional.one_hot(torch.empty(tokens, 8).topk(2).indices, 8).permute(2, 1, 0)
        assert [len(torch.where(mask)[0]) for mask in chosen] == [tokens // 4] * 8


def test_attention_keeps_no_scores_whatever_its_dropout_and_head_sizes():
    tracer, shapes = AllocationTracer(None), []
    with FakeTensors(tracer), as_on_cuda(shapes.append):
        query, value = (torch.empty(1, 2, 4096, size, requires_grad=True) for size in (48, 32))
        functional.scaled_dot_product_attention(query, query, value, dropout_p=0.1).sum().backward()
    assert shapes == [query.shape]
    assert at_peak(tracer.allocations)[0].total() < 4096**2


def test_autocast_widens_what_it_does_on_cuda_and_only_meanwhile():
    half = torch.ones(2, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        with as_on_cuda(print):
            assert {half.pow(3).dtype, half.softmax(-1).dtype, functional.layer_norm(half, [4]).dtype} == {
                torch.float32
            }
        assert half.pow(3).dtype == torch.bfloat16
