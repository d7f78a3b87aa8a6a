"""A 4-bit base around the training itself: loading, saving, merging, copying, and what is refused."""

import copy
import logging
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from lightning.pytorch.callbacks import StochasticWeightAveraging
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf.pretrained import streaming
from lightning_safety.measure.flops import flop_model
from lightning_safety.parallel.four_bit.adoption import adopt
from lightning_safety.parallel.four_bit.marks import mark_of
from tests.parallel.test_four_bit import UNPROVED, needs_stacks
from tests.support import architectures, models, parity, qlora, ranks
from tests.support.layouts import SP
from tests.support.qlora import UNEVEN, UNEVEN_EXPERTS, WHOLE_BLOCKS, adapted, by_transformers, by_us, four_bit, saved

TOKENS = torch.arange(3, 15).view(2, 6)
BATCHES = [default_collate(models.rows(2, seed=seed)) for seed in range(3)]


def logits(model):
    with torch.no_grad():  # not in eval mode, in which bitsandbytes would use a coarser kernel on some CPUs
        return model(input_ids=TOKENS.to(next(model.buffers()).device)).logits.cpu()


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def fit(build, options=None, task=qlora.Task, ckpt_path=None, **settings):
    module, trainer = task(build), parity.trainer(UNPROVED | (options or {}), **settings)
    trainer.fit(module, parity.loader(BATCHES), ckpt_path=ckpt_path)
    return module, trainer


class Generating(qlora.Task):
    def validation_step(self, tokens):
        self.generated = self.model.generate(input_ids=tokens, max_new_tokens=3, do_sample=False).cpu()


def after_training(folder, load, out, lora):
    build = lambda: adapted(load(folder, four_bit()), **lora)  # noqa: E731
    reference = lambda: adapted(by_transformers(folder, four_bit(), load is by_us), **lora)  # noqa: E731
    module, plain = qlora.assert_parity(build, reference, SP | UNPROVED, task=Generating)
    model, expected = module.model, logits(plain)
    assert flop_model(module) == flop_model(plain)

    parity.trainer(SP | UNPROVED).validate(module, parity.loader([TOKENS]), verbose=False)
    assert module.generated.equal(
        plain.generate(input_ids=TOKENS.to(ranks.DEVICE), max_new_tokens=3, do_sample=False).cpu()
    )

    assert_close(logits(copy.deepcopy(model)), expected)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    assert_close(logits(average.module), expected)

    model.save_pretrained(out / "adapter")
    base = by_transformers(folder, four_bit(), load is by_us)
    assert_close(logits(PeftModel.from_pretrained(base, out / "adapter").train()), expected)

    with pytest.warns(UserWarning, match="round"):
        merged = model.merge_and_unload()
    if not lora:  # PEFT does not know that the reference's experts stand for 4 bits
        qlora.assert_same_base(merged, plain.merge_and_unload(), tolerance=0.01)
    merged.save_pretrained(out / "merged")
    whole = AutoModelForCausalLM.from_pretrained(out / "merged")
    assert not hasattr(whole.config, "quantization_config")
    assert_close(logits(whole), logits(merged))
    assert (logits(whole) - expected).norm() < (logits(by_transformers(folder, four_bit())) - expected).norm()


ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "load", "lora"),
    [
        ("llama", by_us, {}),
        ("llama", by_transformers, {}),
        pytest.param("mixtral", by_us, ON_EXPERTS, marks=needs_stacks),
    ],
)
def test_generating_copying_saving_and_merging(tmp_path, family, load, lora):
    ranks.run(2, after_training, saved(tmp_path / "base", family, **UNEVEN_EXPERTS), load, tmp_path, lora)


def resume(folder, checkpoint):
    def build(quant_type="nf4"):
        return adapted(by_us(folder, four_bit(quant_type)))

    whole = {"exclude_frozen_parameters": False}
    straight, _ = fit(build, SP, max_epochs=2)
    _, trainer = fit(build, SP | whole)
    trainer.save_checkpoint(checkpoint)
    resumed, _ = fit(build, ckpt_path=checkpoint, max_epochs=2)
    torch.testing.assert_close(qlora.trained_weights(resumed), qlora.trained_weights(straight), atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match=r"was saved in nf4 .* has it in fp4"):
        fit(lambda: build("fp4"), ckpt_path=checkpoint, max_epochs=2)

    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    averaged, _ = fit(lambda: adapted(by_us(folder, four_bit(double=False))), max_epochs=4, callbacks=[averaging])
    qlora.assert_same_base(averaged.model, adapted(by_transformers(folder, four_bit(double=False))))


@pytest.mark.slow
def test_a_base_stays_the_same_through_a_resume_in_another_layout_and_through_averaging(tmp_path):
    ranks.run(2, resume, saved(tmp_path / "base", **UNEVEN), tmp_path / "whole.ckpt")


def refusals(folder):
    def thawed():
        return by_us(folder, four_bit()).requires_grad_()

    with pytest.raises(ValueError, match=r"q_proj\.weight is a 4-bit weight, which cannot be trained"):
        fit(thawed)
    with pytest.raises(ValueError, match=r"would convert nothing: .*\(14 in 4 bits\)"):
        fit(lambda: adapted(by_us(folder, four_bit())), {"float8": True})
    with pytest.raises(ValueError, match="LlamaForCausalLM is quantized with bitsandbytes in 8 bits"):
        fit(lambda: by_transformers(folder, BitsAndBytesConfig(load_in_8bit=True)))


def test_what_cannot_be_exact_is_refused(tmp_path):
    ranks.run(1, refusals, saved(tmp_path))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_other_quantizers_are_refused_by_name_before_anything_is_loaded(tmp_path, method):
    models.config(quantization_config={"quant_method": method, "bits": 4}).save_pretrained(tmp_path)
    with streaming(), pytest.raises(ValueError, match=f"quantized with {method}"):
        from_pretrained(tmp_path)


def start_up(folder, load, **lora):
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
    fit(lambda: adapted(load(folder, four_bit()), **lora))


@needs_stacks
@pytest.mark.parametrize(
    ("load", "line"),
    [
        pytest.param(
            by_us,
            "4 bits: 43,008 weights in NF4 with double quantization, bnb_4bit_compute_dtype float32; 36,864 of them",
            marks=pytest.mark.slow,
        ),
        (by_transformers, "36,864 weights of stacked experts are NOT quantized"),
    ],
)
def test_the_start_up_lines_say_whether_the_experts_are_quantized(tmp_path, load, line):
    (outcome,) = ranks.launch(1, start_up, saved(tmp_path, "mixtral"), load)
    assert line in outcome.output
    assert outcome.error is None


@pytest.mark.slow
@needs_stacks
def test_the_start_up_lines_say_that_experts_in_flat_matrices_are_not_quantized(tmp_path):
    (model := architectures.tiny("dbrx")).save_pretrained(tmp_path)
    count = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    (outcome,) = ranks.launch(1, start_up, tmp_path, by_us, target_modules=["Wqkv"])
    assert f"{count:,} weights of experts are NOT quantized" in outcome.output
    assert outcome.error is None


def test_codes_that_were_cast_are_refused_and_read_correctly_from_their_folder(tmp_path):
    model = by_transformers(saved(tmp_path / "base"), four_bit(bnb_4bit_quant_storage="bfloat16"))
    model.save_pretrained(tmp_path)
    with streaming():
        streamed = from_pretrained(tmp_path).model.layers[0].mlp.up_proj.weight
    weight = model.model.layers[0].mlp.up_proj.weight
    assert mark_of(streamed).dequantized().cpu().equal(dequantize_4bit(weight.data, weight.quant_state).cpu())

    weight.data = weight.data.float()  # as transformers 4.51 loads that folder
    with pytest.raises(ValueError, match=r"were cast to torch\.float32"):
        adopt(model)


def loaded_early(folder):
    model = adapted(by_us(folder, four_bit()))
    module, plain = qlora.assert_parity(lambda: model, lambda: adapted(by_transformers(folder, four_bit(), True)))
    qlora.assert_same_base(module.model, plain)
    assert not [name for name, weight in model.named_parameters() if weight.ndim == 3 and weight.is_floating_point()]


@pytest.mark.slow
def test_experts_are_quantized_in_a_model_that_was_loaded_before_configure_model(tmp_path):
    ranks.run(2, loaded_early, saved(tmp_path, "mixtral"))


@needs_stacks
def test_experts_that_were_saved_in_4_bits_one_by_one_keep_their_values(tmp_path):
    """As transformers 4 saved them."""
    by_transformers(saved(tmp_path / "base", "mixtral", **WHOLE_BLOCKS), four_bit()).config.save_pretrained(tmp_path)
    tensors, expected = load_file(tmp_path / "base/model.safetensors"), {}
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key], state = quantize_4bit(tensors[key], quant_type="nf4", compress_statistics=True)
        tensors |= {f"{key}.{name}": value for name, value in state.as_dict(packed=True).items()}
        expected[key] = dequantize_4bit(tensors[key], state)
    save_file(tensors, tmp_path / "model.safetensors")
    with streaming():
        stack = from_pretrained(tmp_path).model.layers[1].mlp.experts.down_proj
    experts = [expected[f"model.layers.1.block_sparse_moe.experts.{number}.w2.weight"] for number in range(4)]
    assert mark_of(stack).dequantized().equal(torch.stack(experts))


def resident(field):
    return next(int(line.split()[1]) * 1024 for line in Path("/proc/self/status").open() if line.startswith(field))


class Peak(qlora.Task):
    def configure_model(self):
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        self.start = resident("VmRSS")
        super().configure_model()

    def configure_optimizers(self):
        self.rise = resident("VmHWM") - self.start
        return super().configure_optimizers()


def peak_of_loading(small, large):
    fit(lambda: adapted(by_us(small, four_bit())))  # which loads all the code
    return fit(lambda: adapted(by_us(large, four_bit())), task=Peak, limit_train_batches=0)[0].rise


@pytest.mark.slow
@pytest.mark.skipif(ranks.ON_GPU, reason="it measures the host's memory")
def test_loading_peaks_within_two_layers_of_the_packed_share(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 256, "num_hidden_layers": 8}
    small, large = saved(tmp_path / "small"), saved(tmp_path / "large", dtype=torch.bfloat16, **sizes)
    layer = 1024 * (3 * 1024 + 3 * 2816)
    rises = ranks.run(2, peak_of_loading, small, large)
    assert max(rises) < 0.6 * 8 * layer / 2 + 2 * 2 * layer
