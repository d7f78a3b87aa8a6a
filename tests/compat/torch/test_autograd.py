import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_safety.compat.torch.autograd import edits, in_backward, is_attention, scale_all
from lightning_safety.parallel.transforms.recompute import keep_attention


def test_backward_is_told_from_forward():
    tensor, seen = torch.ones((), requires_grad=True), [in_backward()]
    tensor.register_hook(lambda _: seen.append(in_backward()))
    tensor.backward()
    assert seen == [False, True]


def test_scaling_in_place_counts_as_an_edit():
    tensor = torch.ones(2)
    before = edits(tensor)
    scale_all([tensor], torch.tensor(3.0))
    assert (tensor.tolist(), edits(tensor) > before) == ([3, 3], True)


@pytest.mark.parametrize(("name", "calls"), [("_flash_attn_varlen_forward", 1), ("_rotary_forward", 2)])
def test_selective_checkpointing_keeps_the_result_of_the_flash_attn_packages_operator(name, calls):
    seen = []

    @torch.library.custom_op(f"stand_in_for_flash_attn::{name}", mutates_args=())
    def operator(query: torch.Tensor) -> torch.Tensor:
        seen.append(name)
        return 2 * query

    operator.register_autograd(lambda _, gradient: 2 * gradient)
    query = torch.ones(2, requires_grad=True)
    checkpoint(lambda x: operator(x).square().sum(), query, use_reentrant=False, context_fn=keep_attention).backward()
    assert (len(seen), query.grad.tolist()) == (calls, [8, 8])


def test_flex_attention_counts_as_attention_and_its_backward_does_not():
    assert is_attention(torch.ops.higher_order.flex_attention)
    assert not is_attention(torch.ops.higher_order.flex_attention_backward)
