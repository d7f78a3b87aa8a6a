"""QLoRA gives the update of one process with transformers, bitsandbytes and PEFT."""

import warnings
from functools import partial
from itertools import product

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from lightning_safety.compat.bitsandbytes import Format
from lightning_safety.compat.transformers.masks import can_defer_masks
from lightning_safety.parallel.four_bit.loading import pack_whole
from lightning_safety.parallel.four_bit.marks import Mark
from lightning_safety.parallel.four_bit.packed import Packed
from tests.parallel.test_compile import record_graphs
from tests.support import models, parity, qlora, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP
from tests.support.qlora import UNEVEN, UNEVEN_EXPERTS, WHOLE_BLOCKS, by_transformers, by_us, four_bit, saved

UNPROVED = {"verify": False}
UNPADDED = {"padding_free": True} if can_defer_masks() else {}  # from transformers 4.53 on
EXPERTS_ARE_STACKED = int(transformers.__version__.split(".")[0]) >= 5
needs_stacks = pytest.mark.skipif(not EXPERTS_ARE_STACKED, reason="transformers 4 has a module for each expert")


def check(folder, options, settings, load=by_us, lora=None, **trainer):
    """A folder that was saved in 4 bits needs no ``settings``."""
    lora, experts = lora or {}, load is by_us and settings is not None
    module, plain = qlora.assert_parity(
        lambda: qlora.adapted(load(folder, settings), **lora),
        lambda: qlora.adapted(by_transformers(folder, settings, experts), **lora),
        options,
        **trainer,
    )
    if "target_parameters" not in lora:
        qlora.assert_same_base(module.model, plain)


def each(*cases):
    for case in cases:
        case()


def on_ranks(size, *cases):
    ranks.run(size, each, *cases)


@pytest.mark.parametrize(("quant_type", "double"), [("nf4", True), ("fp4", False)])
@pytest.mark.parametrize("shape", [(300, 128), (301, 106), (3, 100, 72)])
def test_any_part_of_a_packed_weight_is_that_part_of_bitsandbytes_whole(shape, quant_type, double):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = dequantize_4bit(*quantize_4bit(values, quant_type=quant_type, compress_statistics=double))
    form, half = Format(quant_type, double, torch.float32), shape[-1] // 2
    codes, scales, state = pack_whole(Mark(form, values.shape, lambda region=(): values[region]))
    assert Packed.described_by(state, codes.shape) == Packed.whole(form, shape)

    for first, (start, width) in product((0, 1), [(0, shape[-1]), (0, half), (half, half)]):
        part = Packed(form, shape, (*[first] * (len(shape) - 1), start), width)
        rows = (slice(first, None),) * (len(shape) - 1)
        own_codes = codes[rows] if width % 2 else codes[rows][..., start // 2 : (start + width) // 2]
        own_scales = scales[rows] if width % 64 else scales[rows][..., start // 64 : (start + width) // 64]
        got = part.dequantize(own_codes.contiguous(), own_scales.contiguous(), state, torch.float32)
        assert got.equal(expected[rows][..., start : start + width])


def test_three_steps_match_one_process(tmp_path):
    dense, experts = saved(tmp_path / "dense", **UNEVEN), saved(tmp_path / "experts", "mixtral", **UNEVEN_EXPERTS)
    on_ranks(
        2,
        partial(check, dense, SP, four_bit()),
        partial(check, experts, CP | RECOMPUTE | UNPROVED, four_bit()),
        partial(check, dense, {"fused_loss": True}, four_bit("fp4", False), by_transformers, {"prepare": True}),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sizes"), [("llama", WHOLE_BLOCKS), ("llama", UNEVEN), ("mixtral", UNEVEN_EXPERTS)])
def test_every_layout(tmp_path, family, sizes):
    folder = saved(tmp_path, family, **sizes)
    layouts = {}, SP | UNPROVED, CP | UNPROVED
    on_ranks(2, *(partial(check, folder, layout, four_bit()) for layout in layouts))


def refuses_uneven_rows(folder):
    with pytest.raises(ValueError, match=r"size 106 .* into 4 shards\. Run `pip install --upgrade torch`"):
        check(folder, SP | UNPROVED, four_bit())


@pytest.mark.slow
def test_three_ranks_and_four(tmp_path):
    dense, experts = saved(tmp_path / "dense", **UNEVEN), saved(tmp_path / "experts", "mixtral", **UNEVEN_EXPERTS)
    on_ranks(3, partial(check, dense, {}, four_bit("fp4")), partial(check, experts, {}, four_bit(double=False)))
    if torch.__version__ < "2.8":  # which cannot cut 106 rows twice
        on_ranks(4, partial(refuses_uneven_rows, dense))
        dense = saved(tmp_path / "even", **UNEVEN | {"intermediate_size": 108})
    on_ranks(4, partial(check, dense, SP | UNPROVED, four_bit()), partial(check, experts, TP | UNPROVED, four_bit()))


@pytest.mark.slow
def test_options(tmp_path):
    folder = saved(tmp_path, **WHOLE_BLOCKS)
    on_ranks(
        2,
        partial(check, folder, SP | OFFLOAD | UNPROVED | {"activation_checkpointing": "offload"}, four_bit()),
        partial(check, folder, UNPROVED | UNPADDED | {"activation_checkpointing": "selective"}, four_bit()),
        # A list of one's own replaces the default, so the head is quantized too.
        partial(check, folder, {"fused_loss": True}, four_bit(llm_int8_skip_modules=["k_proj"])),
        partial(check, folder, {}, four_bit(), lora={"use_dora": True}),
    )


@pytest.mark.slow
def test_models_that_are_quantized_already(tmp_path):
    folder, gpt2 = saved(tmp_path / "llama", **UNEVEN), saved(tmp_path / "gpt2", "gpt2")
    experts = saved(tmp_path / "experts", "mixtral", **UNEVEN_EXPERTS)
    in_bf16, conv1d = four_bit(bnb_4bit_quant_storage="bfloat16"), {"target_modules": ["c_attn", "c_proj"]}
    stored = in_bf16 if EXPERTS_ARE_STACKED else four_bit()  # transformers 4 would load the codes cast to fp32
    by_transformers(folder, stored).save_pretrained(tmp_path / "llama-4bit")
    by_transformers(gpt2, four_bit()).save_pretrained(tmp_path / "gpt2-4bit")
    on_ranks(
        2,
        partial(check, folder, SP, in_bf16, by_transformers),
        partial(check, experts, {}, four_bit(), by_transformers),
        partial(check, tmp_path / "llama-4bit", SP | UNPROVED, None),
        partial(check, tmp_path / "gpt2-4bit", {}, None, lora=conv1d),
        partial(check, gpt2, TP | UNPROVED, four_bit(), lora=conv1d),
    )


@pytest.mark.slow
def test_half_precision(tmp_path):
    folder = saved(tmp_path, dtype=torch.bfloat16, **WHOLE_BLOCKS)
    mixed = partial(check, folder, {}, four_bit(bnb_4bit_compute_dtype="bfloat16"), precision="bf16-mixed")
    on_ranks(1, partial(mixed, tolerance=0.1 if ranks.ON_GPU else 1e-3))  # one CPU rank rounds as one process does
    on_ranks(2, partial(check, folder, {}, four_bit(), lora={"prepare": True}), partial(mixed, tolerance=0.1))


@pytest.mark.slow
@needs_stacks
def test_adapters_on_the_experts_themselves(tmp_path):
    folder = saved(tmp_path, "mixtral", **UNEVEN_EXPERTS)
    lora = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    layouts = {}, SP | UNPROVED, CP | RECOMPUTE | UNPROVED
    on_ranks(2, *(partial(check, folder, layout, four_bit(), lora=lora) for layout in layouts))


@pytest.mark.slow
@needs_stacks
def test_expert_parallelism(tmp_path):
    folder, layout = saved(tmp_path, "mixtral", **UNEVEN_EXPERTS), UNPROVED | {"expert_parallel_size": 2}
    lora = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    on_ranks(4, partial(check, folder, layout, four_bit()), partial(check, folder, layout | SP, four_bit(), lora=lora))


class KeepsNoWeight(qlora.Task):
    def training_step(self, batch):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append((t.dtype, t.shape)) or t, lambda t: t):
            loss = super().training_step(batch)
        widths = {18, 36, 54, 72, 108, 216}  # of the weights, whole or split, and of no batch
        assert shapes
        assert not [s for dtype, s in shapes if dtype.is_floating_point and len(s) > 1 and {*s[-2:]} <= widths]
        return loss


def compiled(folder, options):
    warnings.filterwarnings("error", "compile=True cannot make one graph")
    graphs = record_graphs()
    check(folder, options | UNPROVED | {"compile": True}, four_bit(), task=KeepsNoWeight)
    return len(graphs)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [("llama", SP), pytest.param("mixtral", {}, marks=needs_stacks)])
def test_compiled_blocks_are_whole_graphs(tmp_path, family, options):
    # The first block's input needs no gradient, and the second's does.
    assert ranks.run(2, compiled, saved(tmp_path, family, **UNEVEN_EXPERTS), options) == [2, 2]


class Weighing(qlora.Task):
    """Counts the dequantized weights that outlive forward, whoever holds them."""

    def training_step(self, batch):
        made = self.made = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                if func is torch.ops.lightning_safety.dequantize.default:
                    made.append(StorageWeakRef(result.untyped_storage()))
                return result

        with Watch():
            loss = super().training_step(batch)
        self.kept = sum(not storage.expired() for storage in made)
        return loss


def weigh(folder, options):
    module = Weighing(lambda: qlora.adapted(by_us(folder, four_bit(double=False))))
    parity.trainer(options).fit(module, parity.loader([default_collate(models.rows(2))]))
    layers = {name: t for name, t in module.state_dict().items() if name.endswith(("_codes", "_scales", "_state"))}
    held = sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in layers.values())
    return held, len(module.made), module.kept


@pytest.mark.parametrize(("family", "options"), [("mixtral", {}), pytest.param("llama", TP, marks=pytest.mark.slow)])
def test_a_rank_holds_its_share_packed_and_keeps_nothing_dequantized(tmp_path, family, options):
    plain = models.model(family, **WHOLE_BLOCKS)
    weights = [p for name, p in plain.model.layers.named_parameters() if p.ndim > 1 and ".gate." not in name]
    for held, made, kept in ranks.run(2, weigh, saved(tmp_path, family, **WHOLE_BLOCKS), options | UNPROVED):
        assert 0.5 < held / (sum(weight.numel() for weight in weights) / 2) <= 0.6
        assert (made > 0, kept) == (True, 0)
