import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_safety.parallel import attention_guard
from tests.support import ranks

ROW = 4 * 128 * 32  # what one row of the tensors below takes of the index


def cases():
    torch.manual_seed(0)

    def tensors(key_batch=7, key_heads=4):
        shapes = [(7, 5, 4, 8), (key_batch, 6, key_heads, 8), (key_batch, 6, key_heads, 8)]
        return [torch.randn(shape, dtype=torch.float64).transpose(1, 2).requires_grad_() for shape in shapes]

    return {
        "plain": (tensors(), {"scale": 0.3}),
        "causal": (tensors(), {"is_causal": True}),
        "mask by row": (tensors(), {"attn_mask": torch.rand(7, 1, 5, 6) > 0.2}),
        "one mask": (tensors(), {"attn_mask": torch.rand(5, 6) > 0.2}),
        "learned bias": ([*tensors(), torch.randn(1, 4, 5, 6, dtype=torch.float64, requires_grad=True)], {}),
        "grouped heads": (tensors(key_heads=2), {"enable_gqa": True}),
        "shared keys": (tensors(key_batch=1), {}),
    }


def attend(function, inputs, options):
    output = function(*inputs, **options)
    return output.stride(), output.detach(), torch.autograd.grad(output.sin().sum(), inputs)


def backward_batches(action):
    """The batch sizes that the backward kernel was given."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        action()
    kernel = "aten::_scaled_dot_product_flash_attention_for_cpu_backward"
    return sorted(event.input_shapes[0][0] for event in profile.events() if event.name == kernel)


def recomputed(*inputs, **options):
    return checkpoint(scaled_dot_product_attention, *inputs, use_reentrant=False, **options)


def compare_split_with_unsplit():
    expected = {name: attend(scaled_dot_product_attention, *case) for name, case in cases().items()}
    attention_guard.INDEX_LIMIT = 3 * ROW
    attention_guard.guard_attention()
    for name, case in cases().items():
        torch.testing.assert_close(attend(scaled_dot_product_attention, *case), expected[name], rtol=0, atol=1e-13)

    compiled = torch.compile(lambda *a, **k: scaled_dot_product_attention(*a, **k), backend="aot_eager", fullgraph=True)
    batches = []
    for function in (scaled_dot_product_attention, recomputed, compiled):
        torch.testing.assert_close(attend(function, *cases()["plain"]), expected["plain"], rtol=0, atol=1e-13)
        batches.append(backward_batches(lambda function=function: attend(function, *cases()["plain"])))
    for size in (2, 3, 8):  # from the second size on, the compiled graph's batch is symbolic
        inputs = [torch.randn(size, 4, 5, 8, requires_grad=True) for _ in range(3)]
        attend(compiled, inputs, {})
        batches.append(backward_batches(lambda inputs=inputs: attend(compiled, inputs, {})))
    return batches


def test_split_attention_equals_unsplit_attention_also_when_recomputed_or_compiled():
    assert ranks.run(1, compare_split_with_unsplit) == [[[1, 3, 3]] * 3 + [[2], [3], [2, 3, 3]]]


def compile_without_and_with_the_guard():
    attention_guard.INDEX_LIMIT = 3 * ROW
    inputs, batches = [torch.randn(7, 4, 5, 8, requires_grad=True) for _ in range(3)], []
    for prepare in (lambda: None, attention_guard.guard_attention):
        prepare()
        torch.compiler.reset()
        compiled = torch.compile(recomputed, backend="aot_eager", fullgraph=True)
        attend(compiled, inputs, {})
        batches.append(backward_batches(lambda compiled=compiled: attend(compiled, inputs, {})))
    return batches


def test_the_guard_holds_in_a_process_that_has_compiled_attention_before():
    assert ranks.run(1, compile_without_and_with_the_guard) == [[[7], [1, 3, 3]]]


def attend_to_one_huge_row():
    attention_guard.guard_attention()
    query = torch.zeros(1, 1, 1, 1, requires_grad=True).expand(1, 64, 300_000, 128)
    scaled_dot_product_attention(query, query, query)


def test_a_row_that_overflows_by_itself_is_stopped_with_what_would_fit():
    (outcome,) = ranks.launch(1, attend_to_one_huge_row)
    assert outcome.error.startswith("ValueError: One row of 64 heads x 300000 queries")
    assert "at most 262144 queries" in outcome.error


class Pooler(LightningModule):
    """An image pooler: each of many rows has one query for four patches, in 16 heads."""

    def __init__(self, head_size):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(8, 16 * head_size)])

    def training_step(self, patches):
        keys = self.blocks[0](patches).unflatten(-1, (16, -1)).transpose(1, 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            loss = scaled_dot_product_attention(keys[:, :, :1], keys, keys).float().square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=10)


def train_pooler(rows, head_size, **options):
    module, patches = Pooler(head_size), torch.randn(rows, 4, 8)
    module.losses = []
    trainer = ranks.trainer(strategy="fsdp2_safe", max_steps=2, **options)
    return backward_batches(lambda: trainer.fit(module, DataLoader([patches] * 2, batch_size=None))), module.losses


def test_the_strategy_splits_a_models_own_call_at_the_real_limit():
    ((batches, _),) = ranks.run(1, train_pooler, 2**31 // (16 * 128 * 32) + 5, 1, accelerator="cpu")
    assert batches == [5, 5, 32768, 32768]


@pytest.mark.gpu
def test_the_shape_that_faults_flash_attention_trains():
    ((_, losses),) = ranks.run(1, train_pooler, 11_312, 72, precision="bf16-mixed")
    assert 0 < losses[1] < losses[0]
