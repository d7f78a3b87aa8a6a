"""Small checkpoints of QLoRA. The references are the state at the save, and transformers with bitsandbytes."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lightning_safety.checkpoint.storage.manifest import fingerprint
from lightning_safety.cli import main
from tests.checkpoint.base.test_small_checkpoints import Adapted, fit, left_out, restored, weights
from tests.checkpoint.test_load import edit_files
from tests.parallel.experts.cases import HAS_INTERFACE
from tests.support import models, qlora, ranks, training

pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(ranks.ON_GPU, reason="the references are quantized on the CPU")]
TOKENS = torch.arange(3, 15)[None]
UP = "model.layers.1.mlp.up_proj.weight"


class Tuner(training.Module):
    def __init__(self, folder, quant_type="nf4", loader="by_us"):
        super().__init__()
        self.save_hyperparameters()
        self.model = None

    def configure_model(self):
        if self.model is None:
            settings = qlora.four_bit(self.hparams.quant_type)
            model = getattr(qlora, self.hparams.loader)(self.hparams.folder, settings)
            self.model = qlora.adapted(model, **{"target_modules": ["c_attn"]} if "gpt2" in self.hparams.folder else {})

    def validation_step(self, batch):
        self.model(**batch)


def save_and_restore(root):
    logits = {}
    for name in ("llama", "gpt2", "mixtral", "packed"):
        given = {"loader": "by_transformers"} if name == "gpt2" else {}
        trainer = fit(module := Tuner(str(root / name), **given), tensor_parallel_size=2)
        trainer.save_checkpoint(path := root / f"{name}.ckpt")
        at_save = weights(module)
        assert len(left_out(path)) >= sum(not p.requires_grad for p in module.parameters()), name
        with torch.no_grad():
            logits[name] = module.model.eval()(TOKENS).logits.tolist()
        layout = {"expert_parallel_size": 2} if name == "mixtral" and HAS_INTERFACE else {}  # from transformers 5 on
        assert not training.differences(restored(Tuner(str(root / name), **given), path, **layout), at_save)
        if name == "llama":
            module.model.get_base_model().model.layers[1].mlp.up_proj.base_layer.weight_codes.data.zero_()
            trainer.save_checkpoint(root / "changed.ckpt")
            assert left_out(path) - left_out(root / "changed.ckpt") == {f"{UP}_codes"}
            assert not training.differences(restored(module, path, tensor_parallel_size=2), at_save)
    with pytest.raises(ValueError, match=f"other is another base: it differs in {UP}"):
        restored(Tuner(str(root / "other")), root / "llama.ckpt")
    with pytest.raises(ValueError, match="saved in nf4 with double quantization, and this model has it in fp4"):
        restored(refused := Tuner(str(root / "llama"), "fp4"), root / "llama.ckpt")
    (lenient := Adapted(str(root / "llama"))).strict_loading = False
    with pytest.raises(ValueError, match="was saved in 4 bits, and this model has it unquantized"):
        restored(lenient, root / "llama.ckpt")
    (plain := Tuner(str(root / "llama"), "fp4", "by_transformers")).configure_model()
    qlora.assert_same_base(refused.model, plain.model)
    return logits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("qlora")
    qlora.saved(root / "llama", **qlora.UNEVEN)
    qlora.saved(root / "gpt2", "gpt2")
    qlora.saved(root / "mixtral", "mixtral", **qlora.UNEVEN_EXPERTS)
    qlora.by_transformers(root / "llama", qlora.four_bit()).save_pretrained(root / "packed")
    other = models.model(**qlora.UNEVEN)
    other.get_parameter(UP).data[-1].neg_()
    other.save_pretrained(root / "other")
    return root, ranks.run(2, save_and_restore, root)[0]


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "packed"])
def test_every_reader_gets_the_trained_model(saved, tmp_path, name):
    root, logits = saved
    assert main(["export", str(root / f"{name}.ckpt"), str(tmp_path), "--merge"]) == 0
    loaded = Tuner.load_from_checkpoint(root / f"{name}.ckpt").model
    for model in (AutoModelForCausalLM.from_pretrained(tmp_path), loaded.train()):
        torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits[name]), rtol=0, atol=1e-4)


def test_the_adapter_alone_fits_the_base_of_transformers(saved, tmp_path):
    root, logits = saved
    assert main(["export", str(root / "llama.ckpt"), str(tmp_path)]) == 0
    model = PeftModel.from_pretrained(qlora.by_transformers(root / "llama", qlora.four_bit()), tmp_path).train()
    torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits["llama"]), rtol=0, atol=1e-4)


def test_one_process_refuses_4_bit_weights_that_it_cannot_load(saved):
    with pytest.raises(ValueError, match=rf"{UP.replace('weight', '')}\S* is not the checkpoint's"):
        Tuner.load_from_checkpoint(saved[0] / "changed.ckpt")


def test_a_run_whose_device_rounded_otherwise_is_exported_all_the_same(saved, tmp_path):
    path = shutil.copytree(saved[0] / "llama.ckpt", tmp_path / "copy.ckpt")
    (file,) = path.glob("*/base.json")
    record = json.loads(file.read_text())
    for entry in (entry for entry in record["tensors"].values() if entry["format"]):
        entry["fingerprint"] = "0" * 16
    file.write_text(json.dumps(record))
    edit_files(path, {file.name: fingerprint(file)})
    assert main(["export", str(path), str(tmp_path / "out"), "--merge"]) == 0
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(logits, torch.tensor(saved[1]["llama"]), rtol=0, atol=1e-4)
