"""QLoRA through the Trainer, and in one process with transformers, bitsandbytes and PEFT. Call these on a rank."""

import torch
import transformers.integrations
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf.pretrained import _streaming
from tests.support import models, parity, ranks

UNEVEN = {"hidden_size": 72, "intermediate_size": 106, "head_dim": 18}  # of which neither halves nor rows are blocks
UNEVEN_EXPERTS = UNEVEN | {"intermediate_size": 108}  # their grouped product wants multiples of 16 bytes
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def saved(folder, family="llama", dtype=torch.float32, **sizes):
    models.model(family, **sizes).to(dtype).save_pretrained(folder)
    return folder


def four_bit(quant_type="nf4", double=True, **others):
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=double, **others
    )


def allow_any_cpu():
    if transformers.__version__.startswith("4."):  # which dates from before bitsandbytes ran on any CPU
        transformers.integrations.validate_bnb_backend_availability = lambda **_: True


def by_transformers(folder, settings, experts=False):
    """With ``experts``, each stack of them goes through bitsandbytes as one tensor."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    allow_any_cpu()
    given = {"quantization_config": settings} if settings else {}
    model = AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto", device_map=ranks.DEVICE, **given)
    for stack in (w for name, w in model.named_parameters() if experts and w.ndim == 3 and "conv" not in name):
        kind = {"quant_type": settings.bnb_4bit_quant_type, "compress_statistics": settings.bnb_4bit_use_double_quant}
        stack.data = dequantize_4bit(*quantize_4bit(stack.data, **kind))
    return model.train()


def by_us(folder, settings):
    if not _streaming.get():  # outside configure_model it is transformers that quantizes
        allow_any_cpu()
    return from_pretrained(folder, quantization_config=settings)


def adapted(model, prepare=False, **lora):
    if prepare:
        model = prepare_model_for_kbit_training(model)
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "o_proj"] + ["up_proj", "down_proj"] * (model.config.model_type == "llama")
    return get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": targets, "init_lora_weights": False} | lora))


class Task(parity.Task):
    def __init__(self, build):
        super().__init__(None)
        self.build = build

    def configure_model(self):
        if self.model is None:
            self.model = self.build()


def trained_weights(model):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: whole(weight) for name, weight in trained.items()}


def whole(tensor):
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.cpu().clone()


def assert_parity(ours, theirs, options=None, tolerance=1e-3, task=Task, **settings):
    """Three SGD steps of the model that ``ours`` builds in ``configure_model``. Returns it with the reference."""
    index, count = parity.data_ranks(options or {})
    rows = models.rows(6 * count)
    batches = [default_collate(rows[start : start + 2]) for start in range(0, len(rows), 2)]
    module = task(ours)
    parity.trainer(options, **settings).fit(module, parity.loader(batches[index::count]))

    plain = theirs()
    before, optimizer = trained_weights(plain), parity.Task(plain).configure_optimizers()
    for start in range(0, len(rows), 2 * count):
        optimizer.zero_grad()
        batch = default_collate(rows[start : start + 2 * count])
        with torch.autocast(ranks.DEVICE, torch.bfloat16, enabled=settings.get("precision") == "bf16-mixed"):
            loss = parity.model_loss(plain, {name: tensor.to(ranks.DEVICE) for name, tensor in batch.items()})
        loss.backward()
        optimizer.step()
    parity.assert_same_update(before, trained_weights(module.model), trained_weights(plain), tolerance)
    return module, plain


def assert_same_base(model, plain, tolerance=0):
    """Every quantized weight equals bitsandbytes' own: bit for bit, or within a share of its norm."""
    from bitsandbytes.functional import dequantize_4bit

    expected = {
        name: weight if weight.ndim == 3 else dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in plain.named_parameters()
        if hasattr(weight, "quant_state") or (weight.ndim == 3 and f"{name}_codes" in model.state_dict())
    }
    assert {f"{name}_codes" for name in expected} == {name for name in model.state_dict() if name.endswith("_codes")}
    for name, values in expected.items():
        path, _, attribute = name.rpartition(".")
        got = whole(getattr(model.get_submodule(path), attribute))
        values = (values.t() if model.config.model_type == "gpt2" else values).cpu()
        assert (got.to(values.dtype) - values).norm() <= tolerance * values.norm(), name
