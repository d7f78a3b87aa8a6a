import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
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
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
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


def allowed_kernels():
    return {name for name in ("cudnn", "flash", "mem_efficient", "math") if getattr(cuda, f"{name}_sdp_enabled")()}


def watch_the_choice():
    """Guard attention, and list what was allowed whenever torch chose a kernel. With cuDNN, the result is 1 larger."""
    choose, seen = attention_guard._attend, []

    def watched(*args, **kwargs):
        seen.append(allowed_kernels())
        return choose(*args, **kwargs) + ("cudnn" in seen[-1])

    attention_guard._attend = watched
    attention_guard.guard_attention()
    return seen


def cudnn_is_allowed(keys, function=scaled_dot_product_attention, dtype=torch.bfloat16, masked=True, **options):
    inputs = [torch.zeros(2, 2, length, 8, dtype=dtype, requires_grad=True) for length in (5, keys, keys)]
    output = function(*inputs, attn_mask=torch.ones(5, keys, dtype=torch.bool) if masked else None, **options)
    if output.requires_grad:
        output.sum().backward()
    return bool(output.any())


def check_which_calls_avoid_cudnn():
    seen, everything = watch_the_choice(), allowed_kernels()
    assert [keys for keys in range(1, 330) if not cudnn_is_allowed(keys)] == [64, 192, 320]
    assert not cudnn_is_allowed(192, dtype=torch.float16)
    assert not cudnn_is_allowed(192, masked=False)
    assert not torch.autocast("cpu")(cudnn_is_allowed)(192, dtype=torch.float32)
    assert cudnn_is_allowed(192, masked=False, is_causal=True)
    assert cudnn_is_allowed(192, dtype=torch.float32)
    assert torch.no_grad()(cudnn_is_allowed)(192)

    seen.clear()
    cudnn_is_allowed(192, recomputed)
    assert seen == [everything - {"cudnn"}] * 2
    for function in (lambda *a, **k: scaled_dot_product_attention(*a, **k), recomputed):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        lengths = (100, 128, 192, 130, 320)  # from the second on, the graph's length is symbolic
        assert [keys for keys in lengths if not cudnn_is_allowed(keys, compiled)] == [192, 320]

    for chosen, used in [
        ([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], {"math"}),
        ([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], {"flash", "mem_efficient"}),
        ([SDPBackend.FLASH_ATTENTION], {"flash"}),
    ]:
        with sdpa_kernel(chosen):
            before = allowed_kernels()
            cudnn_is_allowed(192)
            assert (seen[-1], allowed_kernels()) == (used, before)

    query = torch.zeros(1, 1, 64, 8, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(RuntimeError):
        scaled_dot_product_attention(query, query, query.float())
    assert allowed_kernels() == everything


def test_cudnn_is_kept_from_just_the_calls_that_trip_it_and_the_users_choice_stays():
    ranks.run(1, check_which_calls_avoid_cudnn)


def attend_far_below_zero(function, length, dtype, device, key_heads=4, masked=True):
    """Attention whose scores are all near -128, as in a head with massive activations. Returns the gradients."""
    generator = torch.Generator().manual_seed(length)
    inputs = [torch.randn(2, heads, length, 64, generator=generator).bfloat16() for heads in (4, key_heads, key_heads)]
    inputs[0][..., 0], inputs[1][..., 0] = 32, -32
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril() if masked else None
    gradients = attend(function, inputs, {"attn_mask": mask, "enable_gqa": key_heads != 4})[2]
    return [gradient.cpu().double() for gradient in gradients]


def compare_far_below_zero():
    def plain(*inputs, **options):
        return scaled_dot_product_attention(*inputs, **options)

    backend = "inductor" if ranks.ON_GPU else "aot_eager"
    compiled = torch.compile(recomputed, backend=backend, fullgraph=True)
    calls = [(plain, 64, {}), (plain, 192, {"key_heads": 2}), (plain, 576, {"masked": False}), (recomputed, 704, {})]
    calls += [(compiled, 256, {}), (compiled, 320, {})]
    if ranks.ON_GPU:
        calls.append((sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(plain), 192, {}))
    expected = [attend_far_below_zero(plain, length, torch.float64, "cpu", **case) for _, length, case in calls]
    faults = not attend_far_below_zero(plain, 192, torch.bfloat16, ranks.DEVICE)[0].isfinite().all()

    attention_guard.guard_attention()
    for (function, length, case), wanted in zip(calls, expected, strict=True):
        got = attend_far_below_zero(function, length, torch.bfloat16, ranks.DEVICE, **case)
        for mine, exact in zip(got, wanted, strict=True):
            assert mine.isfinite().all(), (length, case)
            # The large channel's gradient is a sum that cancels, so in half precision it is all rounding.
            assert (mine - exact)[..., 1:].norm() < 0.05 * exact[..., 1:].norm(), (length, case)
    return faults


def test_the_calls_that_trip_cudnn_get_their_true_gradients():
    (faults,) = ranks.run(1, compare_far_below_zero)
    print(f"Without the guard, this machine's gradient is {'NaN' if faults else 'finite too'}.")
