"""``lightning-safety export``, judged by what transformers and PEFT make of its folder."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf import export
from lightning_safety.checkpoint.storage.manifest import fingerprint
from lightning_safety.cli import main
from tests.checkpoint.test_load import edit_files
from tests.support import models, ranks, training

TOKENS = default_collate(models.rows(2, kind="full"))["input_ids"]


class Tuner(training.Module):
    """Trains the model in ``folder``, beside a frozen one."""

    def __init__(self, folder, lora):
        super().__init__()
        self.folder, self.lora, self.model = folder, lora, None

    def configure_model(self):
        self.teacher = from_pretrained(self.folder).requires_grad_(False)
        self.model = from_pretrained(self.folder)
        if self.lora:
            self.value_head = torch.nn.Linear(2, 1, bias=False)
            self.model.resize_token_embeddings(100)
            config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
            self.model = peft.get_peft_model(self.model, config)
            self.model.get_base_model().model.layers[0].self_attn.o_proj.requires_grad_(True)


def train_each(root):
    logits = {}
    for name in ("tied", "experts", "lora"):
        trainer = training.trainer(layout={"tensor_parallel_size": 2}, max_steps=2)
        module = Tuner(root / name, lora=name == "lora")
        trainer.fit(module, training.loader())
        trainer.save_checkpoint(root / f"{name}.ckpt", weights_only=name == "experts")
        with torch.no_grad():
            logits[name] = module.model(TOKENS.to(module.device)).logits.tolist()
    return logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with three models and their checkpoints, and the logits that each gave after training."""
    root = tmp_path_factory.mktemp("trained")
    tied = models.model(tie_word_embeddings=True).bfloat16()
    tied.generation_config.update(do_sample=True, top_k=7)
    tied.save_pretrained(root / "tied")
    models.model("mixtral").save_pretrained(root / "experts")
    models.model().save_pretrained(root / "lora")
    return root, ranks.run(2, train_each, root)[0]


def keys(folder):
    return {key for file in folder.glob("*.safetensors") for key in safetensors.torch.load_file(file)}


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_the_export_gives_the_trained_logits_and_has_the_keys_of_save_pretrained(trained, tmp_path, monkeypatch, name):
    root, logits = trained
    monkeypatch.setattr(export, "FILE_BYTES", 40_000)
    assert main(["export", str(root / f"{name}.ckpt"), str(tmp_path)]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits[name]), rtol=0, atol=1e-4)
    assert keys(tmp_path) == keys(root / name)
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "tied")
    assert (model.generation_config.top_k == 7) == (name == "tied")


def test_the_export_does_not_load_a_kernel_that_the_stored_config_names(trained, tmp_path):
    path = shutil.copytree(trained[0] / "experts.ckpt", tmp_path / "copy.ckpt")
    (file,) = path.glob("*/models.json")
    described = json.loads(file.read_text())
    for model in described:
        model["files"]["config.json"]["attn_implementation"] = "a_kernel_that_is_not_installed"
    file.write_text(json.dumps(described))
    edit_files(path, {file.name: fingerprint(file)})
    assert main(["export", str(path), str(tmp_path / "out")]) == 0
    assert keys(tmp_path / "out") == keys(trained[0] / "experts")


def test_a_lora_run_gives_an_adapter_that_peft_loads(trained, tmp_path):
    root, logits = trained
    assert main(["export", str(root / "lora.ckpt"), str(tmp_path / "new" / "adapter")]) == 0
    base = AutoModelForCausalLM.from_pretrained(root / "lora")
    base.resize_token_embeddings(100)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "new" / "adapter", torch_device="cpu")
    torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits["lora"]), rtol=0, atol=1e-4)
    assert not any("up_proj" in key for key in keys(tmp_path / "new" / "adapter"))


def test_an_adapter_without_a_task_names_its_base_class_as_peft_does(trained, tmp_path):
    assert main(["export", str(trained[0] / "lora.ckpt"), str(tmp_path / "ours")]) == 0
    peft.get_peft_model(models.model(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "own")
    ours, own = (peft.PeftConfig.from_pretrained(str(tmp_path / name)).auto_mapping for name in ("ours", "own"))
    assert ours == own is not None


@pytest.mark.parametrize(("name", "lines"), [("lora", 1), ("tied", 0)])
def test_trained_weights_outside_the_model_are_named(trained, tmp_path, caplog, name, lines):
    assert main(["export", str(trained[0] / f"{name}.ckpt"), str(tmp_path)]) == 0
    assert caplog.text.count("not exported") == caplog.text.count(": value_head.weight.") == lines


def test_a_folder_with_something_in_it_is_left_alone(trained, tmp_path, capsys):
    (tmp_path / ".notes").write_text("mine")
    assert main(["export", str(trained[0] / "tied.ckpt"), str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == [".notes"]


def test_a_damaged_checkpoint_gives_status_1_and_no_folder(trained, tmp_path, capsys):
    path = shutil.copytree(trained[0] / "tied.ckpt", tmp_path / "copy.ckpt")
    shard = next(path.glob("*/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert main(["export", str(path), str(tmp_path / "out")]) == 1
    assert shard.name in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "message"), [("nothing", "no checkpoint at"), ("tied", "not a checkpoint")])
def test_what_is_no_checkpoint_gives_status_2(trained, tmp_path, capsys, name, message):
    assert main(["export", str(trained[0] / name), str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_an_export_that_fails_half_way_leaves_nothing(trained, tmp_path, monkeypatch):
    def read(self, key):
        raise OSError("Input/output error")

    monkeypatch.setattr(export.Shards, "read", read)
    assert main(["export", str(trained[0] / "tied.ckpt"), str(tmp_path / "out")]) == 2
    assert not (tmp_path / "out").exists()
