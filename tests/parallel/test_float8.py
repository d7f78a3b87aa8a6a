"""``float8`` against torchao's own conversion in one plain process, and what it says and refuses."""

import logging
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import default_collate

from lightning_safety import FSDP2SafeStrategy
from lightning_safety.compat.transformers.masks import can_defer_masks
from lightning_safety.parallel.options import FLOAT8_RECIPES, Options
from lightning_safety.parallel.plan.module import make_plan
from lightning_safety.parallel.plan.summary import describe
from lightning_safety.parallel.transforms.float8 import convert_to_float8
from tests.parallel.test_compile import record_graphs
from tests.support import models, parity, ranks, training
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

needs_torchao = pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")
emulated = pytest.mark.skipif(ranks.ON_GPU, reason="the rowwise kernel rounds each rank's partial sum to bf16")
FLOAT8 = {"float8": True}
# Its scales are powers of two, which change no rounding short of underflow, so split layouts agree with one process.
ROWWISE = {"float8": "rowwise"}
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}  # half of each width is a multiple of 16
llama = partial(models.model, **WIDE)


def with_lora():
    torch.manual_seed(0)
    return get_peft_model(llama(), LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))


def converted(model, **options):
    for stack in make_plan(model, options := Options(**FLOAT8 | options)).stacks:
        for block in stack.blocks:
            convert_to_float8(block, options)
    return model


def by_torchao(model, recipe=True):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name("tensorwise" if recipe is True else recipe)
    config = replace(config, emulate=not ranks.ON_GPU, pad_inner_dim=True)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: ".layers." in name and "lora_" not in name
    )


def check(*case):
    """A sum in another order can tip a value to the next float8 number, but hardly again with other rows."""
    for seed in (0, 10):
        try:
            return compare(seed, *case)
        except AssertionError as error:
            print(f"with seed {seed}: {error}")
    return compare(20, *case)


def compare(seed, options, build=llama, kind="full"):
    """One update is that of torchao's conversion, and far from the one without float8. No token count divides by 16."""
    index, count = parity.data_ranks(options)
    batches = [default_collate(models.rows(2, 13, kind, seed + rank)) for rank in range(count)]
    module, options = parity.Task(build()), {"verify": False, "loss_weighting": "batch"} | options
    parity.trainer(options).fit(module, parity.loader([batches[index]]))

    def trained(model):
        for batch in batches:
            batch = {name: value.to(ranks.DEVICE) for name, value in batch.items()}
            (parity.model_loss(model.to(ranks.DEVICE), batch) / count).backward()
        parity.Task(model).configure_optimizers().step()
        return parity.whole_weights(model)

    before, got = parity.whole_weights(build()), parity.whole_weights(module.model)
    parity.assert_same_update(before, got, trained(by_torchao(build(), options["float8"])), 1e-3)
    with pytest.raises(AssertionError, match="is off by"):
        parity.assert_same_update(before, got, trained(build()), 0.05)


def check_all(*cases):
    for case in cases:
        print(case)
        check(*case)


@needs_torchao
def test_one_rank_gives_the_update_of_torchaos_conversion():
    ranks.run(1, compare, 0, FLOAT8 | RECOMPUTE, with_lora)


@emulated
@needs_torchao
def test_split_layouts_give_the_update_of_torchaos_conversion():
    llama()  # which imports the part of transformers that is asked about
    if not can_defer_masks():
        pytest.skip("padding_free needs transformers 4.53")
    ranks.run(2, check, ROWWISE | SP | {"padding_free": True}, llama, "left")


@pytest.mark.slow
@emulated
@needs_torchao
def test_every_other_option():
    cases = [
        (FLOAT8 | OFFLOAD | {"replicate_size": 2, "activation_checkpointing": "selective"}, with_lora),
        ({"float8": "rowwise_with_gw_hp", "fused_loss": True},),
        (ROWWISE | TP, with_lora),
        (ROWWISE | TP | RECOMPUTE, partial(llama, "qwen2")),  # which has biases
        (ROWWISE | CP | RECOMPUTE, llama, "right"),
    ]
    ranks.run(2, check_all, *cases)


def count_graphs():
    graphs = record_graphs()
    check(ROWWISE | SP | RECOMPUTE | {"compile": True})
    return len(graphs)


@pytest.mark.slow
@emulated
@needs_torchao
def test_all_blocks_share_one_graph():
    assert ranks.run(2, count_graphs) == [1, 1]


def checkpoint_back_and_forth(folder):
    """The weights after a step with float8, one without and one with it again, and what each run started from."""
    path, ends, starts = None, [], []
    for step, layout in enumerate([FLOAT8 | TP, {}, FLOAT8], start=1):
        module = training.Module(seed=step, **WIDE)
        module.on_train_start = lambda module=module: starts.append(training.state(module.trainer))
        trainer = training.trainer(layout=layout, max_steps=step, precision="bf16-mixed")
        trainer.fit(module, training.loader(), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{step}.ckpt")
        ends.append(training.state(trainer))
    assert [training.differences(*pair) for pair in zip(ends, starts[1:], strict=False)] == [[], []]
    assert training.differences(starts[-1], ends[-1])


@pytest.mark.slow
@needs_torchao
def test_checkpoints_go_between_runs_with_and_without_it(tmp_path):
    ranks.run(2, checkpoint_back_and_forth, tmp_path)


def start(options):
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
    parity.trainer(options).fit(parity.Task(llama()), parity.loader([default_collate(models.rows(2))]))


@needs_torchao
def test_no_start_up_line_calls_the_run_exact():
    outcome, _ = ranks.launch(2, start, FLOAT8 | TP)
    lines = [line for line in outcome.output.splitlines() if "fsdp2_safe  " in line]
    assert outcome.error is None, outcome.output
    (line,) = (line for line in lines if "exact" in line)
    assert "float8: this run is not exact; 14 linear layers converted" in line
    (line,) = (line for line in lines if "one process" in line)
    assert line.endswith("matches one process with tensor_parallel_size=2 on a small twin, without float8")


def start_with_one_rank_lacking_torchao():
    if training.rank():
        sys.modules["torchao.float8"] = None
    start(FLOAT8)


@needs_torchao
def test_a_missing_torchao_is_named_on_every_rank():
    for outcome in ranks.launch(2, start_with_one_rank_lacking_torchao):
        assert "pip install torchao" in outcome.error


def start_on_a_device_without_the_kernel():
    from torchao.float8 import float8_ops

    def refuse(*_):
        raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9")

    float8_ops.FLOAT8_OPS_TABLE[torch.ops.aten.mm.default] = refuse
    start(FLOAT8)


@needs_torchao
def test_a_device_that_cannot_multiply_in_float8_is_refused():
    (outcome,) = ranks.launch(1, start_on_a_device_without_the_kernel)
    assert outcome.error.startswith("ValueError: float8=True cannot work on")
    assert "compute capability >= 9.0 or 8.9. It needs a GPU with float8 arithmetic" in outcome.error


@needs_torchao
@pytest.mark.parametrize("recipe", FLOAT8_RECIPES)
def test_the_gpus_kernels_get_sizes_that_they_take(recipe):
    """On the meta device torch checks the sizes and strides as CUDA does."""
    layer = converted(llama(), float8=recipe).model.layers[0].mlp.up_proj.to("meta", torch.bfloat16)
    for rows in (13, 1, 0):
        hidden = torch.empty(rows, 3, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
        layer(hidden).relu_().sum().backward()
        assert (hidden.grad.shape, layer.weight.grad.shape) == (hidden.shape, (96, 64))


@needs_torchao
def test_a_transposed_layer_computes_what_torchao_does_with_its_transpose():
    ours = converted(models.model("gpt2")).transformer.h[0].mlp.c_fc
    plain = nn.Linear(32, 128)
    plain.load_state_dict({"weight": ours.weight.T, "bias": ours.bias})
    theirs = by_torchao(nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.Sequential(plain)})})).model.layers
    hidden = torch.randn(2, 5, 32, device=ranks.DEVICE)
    assert torch.equal(ours.to(ranks.DEVICE)(hidden), theirs.to(ranks.DEVICE)(hidden))


@needs_torchao
def test_backward_keeps_as_much_as_without_it_so_that_plan_holds():
    def kept(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = parity.model_loss(model, default_collate(models.rows(2)))
        assert loss.requires_grad
        return sum(storages.values())

    assert kept(converted(llama())) == kept(llama())


@needs_torchao
def test_peft_merges_and_transformers_saves_a_converted_model(tmp_path):
    converted(with_lora()).merge_and_unload().save_pretrained(tmp_path)
    loaded, expected = type(llama()).from_pretrained(tmp_path), with_lora().merge_and_unload()
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def line_about(model, **options):
    options = Options(**FLOAT8 | options)
    return describe(model, make_plan(model, options), options.topology(0, options.tensor_parallel_size), options)[-1]


def with_a_router():
    model = llama()
    model.model.layers[0].mlp.router = nn.Sequential(nn.Linear(64, 16))
    return model


def with_a_layer_in_float32():
    model = llama()
    model._keep_in_fp32_modules = ["down_proj"]
    return model


class Doubled(nn.Linear):
    def forward(self, hidden):
        return 2 * nn.functional.linear(hidden, self.weight)


def with_a_custom_forward():
    model = llama()
    model.model.layers[0].mlp.up_proj = Doubled(64, 96, bias=False)
    return model


def encoder():
    return nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64) for _ in range(2))


@pytest.mark.parametrize(
    ("build", "options", "count", "left"),
    [
        (with_lora, {}, 14, ""),
        (with_a_router, {}, 14, "1 of a router"),
        (with_a_layer_in_float32, {"precision": "16-mixed"}, 12, "2 kept in float32"),
        (with_a_custom_forward, {}, 13, "1 with a custom forward"),
        (lambda: nn.Sequential(llama()), {"wrap": ("LlamaForCausalLM",)}, 14, "1 of a head"),
        (encoder, {}, 4, "2 never called"),
        (partial(llama, intermediate_size=40), {}, 8, "6 with a width that is no multiple of 16"),
        (partial(llama, intermediate_size=48), TP, 8, "6 with a width that is no multiple of 16 once it is split in 2"),
    ],
)
def test_which_layers_are_converted(build, options, count, left):
    line = line_about(build(), **options)
    assert f"; {count} linear layers converted" in line
    assert line.partition("; not converted: ")[2] == left


def test_converting_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"would convert nothing: .*\(14 with a width that is no multiple of 16\)"):
        line_about(llama(hidden_size=40))
    with pytest.raises(ValueError, match="no blocks with linear layers"):
        line_about(nn.Linear(32, 32))


@pytest.mark.parametrize("value", ["e4m3", "", 1, None])
def test_an_unknown_recipe_is_refused_at_once(value):
    with pytest.raises(ValueError, match="float8 must be True, False or one of tensorwise, rowwise"):
        FSDP2SafeStrategy(float8=value)


def test_double_precision_is_refused():
    with pytest.raises(ValueError, match="no kernels for precision='64-true'"):
        Options(float8=True, precision="64-true")
