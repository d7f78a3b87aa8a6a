"""What transformers keeps in fp32 stays so: in the step, in a checkpoint and in an export."""

from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import default_collate
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf.export import export
from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 4, "first_k_dense_replace": 0}
BATCH = default_collate(models.rows(4, 32, "full"))
ROUTER = "model.layers.1.mlp.gate"


class Routed(parity.Task):
    def __init__(self, load):
        super().__init__(None, optimizer=partial(torch.optim.SGD, lr=1.0))
        self.load, self.calls = load, []

    def configure_model(self):
        self.model = self.load()
        self.router = [next(part for name, part in self.model.named_modules() if name.endswith(ROUTER))]

    def on_train_start(self):
        self.router[0].register_forward_hook(lambda _, given, result: self.calls.append((given[0], result)))


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]))


def route_in_every_case(folder):
    theirs = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.bfloat16)
    ours = partial(from_pretrained, folder, dtype=torch.bfloat16)
    plain, results = theirs(), []
    router, before = plain.get_submodule(ROUTER), plain.get_submodule(ROUTER).weight.detach().clone()
    router.register_forward_hook(lambda _, __, result: results.append(result))
    parity.model_loss(plain, BATCH).backward()

    for options, precision, load in [
        ({}, "bf16-true", lambda: with_lora(theirs())),
        (SP | {"verify": False}, "bf16-mixed", theirs),
        (CP | RECOMPUTE, "bf16-true", partial(from_pretrained, folder)),
        (OFFLOAD, "bf16-true", ours),
    ]:
        module, trainer = Routed(load), parity.trainer(options, precision=precision)
        trainer.fit(module, parity.loader([BATCH]))
        given, result = module.calls[0]
        assert module.router[0].weight.dtype == torch.float32
        torch.testing.assert_close(result, router(given.cpu()), atol=1e-5, rtol=0, check_device=False)
        if options in ({}, OFFLOAD) and not ranks.ON_GPU:  # a split rounds the router's inputs in another order
            assert torch.equal(result[-1], results[0][-1])
        if module.router[0].weight.requires_grad:
            update = before - module.router[0].weight.cpu()
            assert (update - router.weight.grad).norm() < 0.1 * router.weight.grad.norm()

    trainer.save_checkpoint(checkpoint := Path(folder).parent / "saved.ckpt")
    resumed = Routed(ours)
    parity.trainer(TP | {"verify": False}, precision="bf16-true").fit(
        resumed, parity.loader([BATCH]), ckpt_path=checkpoint
    )
    trained = parity.whole_weights(module.model)
    torch.testing.assert_close(parity.whole_weights(resumed.model), trained, atol=0, rtol=0)
    return trained[f"{ROUTER}.weight"].tolist()


@pytest.mark.slow
def test_a_router_chooses_the_plain_models_experts_and_is_saved_resumed_and_exported_in_fp32(tmp_path):
    model = models.model("glm4_moe", **EXPERTS) if "glm4_moe" in CONFIG_MAPPING else None
    if "gate.weight" not in (getattr(model, "_keep_in_fp32_modules_strict", None) or ()):
        pytest.skip("this release of transformers keeps no router in fp32")
    model.save_pretrained(tmp_path / "model")
    first, second = ranks.run(2, route_in_every_case, tmp_path / "model")
    export(tmp_path / "saved.ckpt", tmp_path / "out")
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert exported[f"{ROUTER}.weight"].tolist() == first == second
    assert exported["lm_head.weight"].dtype == torch.bfloat16


def overflow_in_fp16():
    """T5 keeps the projection in fp32 whose results can be too large for fp16."""
    sizes = {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    model = models.model("t5", auto=AutoModelForSeq2SeqLM, **sizes)
    model.decoder.block[-1].layer[-1].DenseReluDense.wo.weight.data *= 1e6
    wanted, losses = parity.model_loss(model, BATCH).item(), []

    def step(model, batch):
        losses.append(parity.model_loss(model, batch))
        return losses[-1]

    device = "cuda" if ranks.ON_GPU else "cpu"
    fp16 = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=1.0))
    parity.trainer(TP, plugins=fp16).fit(parity.Task(model, step), parity.loader([BATCH]))
    assert losses[0].item() == pytest.approx(wanted, rel=0.01)


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("mean", torch.ones(4))

    def forward(self, features):
        hidden = (self.layer(features - self.mean) @ self.mean.diag() @ torch.eye(4, device=features.device)).float()
        assert (hidden @ hidden.T).dtype == torch.float32
        return hidden.sum()


def train_other_cases():
    overflow_in_fp16()
    module = parity.Task(Normalising(), lambda model, batch: model(batch))
    parity.trainer(precision="bf16-true").fit(module, parity.loader([torch.zeros(2, 4)]))
    masks_by_a_buffer = parity.Task(models.model("openai-gpt"), lambda model, batch: model(**batch).loss)
    parity.trainer(RECOMPUTE, precision="bf16-true").fit(masks_by_a_buffer, parity.loader([BATCH]))


def test_fp16_spares_what_would_overflow_and_true_bf16_spares_the_users_fp32_products():
    ranks.run(2, train_other_cases)
