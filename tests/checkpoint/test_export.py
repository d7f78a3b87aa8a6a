"""``lightning-safety export``, judged by what transformers and PEFT make of its folder."""

import json
import shutil

import fsspec
import peft
import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf import export
from lightning_safety.checkpoint.hf.weight_files import Weights, write_weights
from lightning_safety.checkpoint.storage.manifest import fingerprint
from lightning_safety.cli import main
from lightning_safety.compat.transformers.weights import dtype_argument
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
    words = Tokenizer(WordLevel({"?": 0, "hello": 5}, unk_token="?"))
    for name in ("tied", "lora"):
        PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ 1 }}").save_pretrained(root / name)
    return root, ranks.run(2, train_each, root)[0]


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()}


def keys(folder):
    return set(tensors(folder))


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


def with_models_changed(checkpoint, tmp_path, change):
    path = shutil.copytree(checkpoint, tmp_path / "copy.ckpt")
    (file,) = path.glob("*/models.json")
    described = json.loads(file.read_text())
    for model in described:
        change(model)
    file.write_text(json.dumps(described))
    edit_files(path, {file.name: fingerprint(file)})
    return path


def test_the_export_does_not_load_a_kernel_that_the_stored_config_names(trained, tmp_path):
    def name_a_kernel(model):
        model["files"]["config.json"]["attn_implementation"] = "a_kernel_that_is_not_installed"

    path = with_models_changed(trained[0] / "experts.ckpt", tmp_path, name_a_kernel)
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


@pytest.mark.parametrize("name", ["experts", "lora"])
def test_dtype_rounds_each_weight_once_and_is_what_the_config_says(trained, tmp_path, name):
    checkpoint = str(trained[0] / f"{name}.ckpt")
    assert main(["export", checkpoint, str(tmp_path / "exact")]) == 0
    assert main(["export", checkpoint, str(tmp_path / "half"), "--dtype", "bfloat16"]) == 0
    rounded = {key: value.bfloat16() for key, value in tensors(tmp_path / "exact").items()}
    torch.testing.assert_close(tensors(tmp_path / "half"), rounded, rtol=0, atol=0)
    if name == "experts":
        assert (
            AutoModelForCausalLM.from_pretrained(tmp_path / "half", **{dtype_argument(): "auto"}).dtype
            == torch.bfloat16
        )


def test_a_weight_that_float16_cannot_hold_is_refused(trained, tmp_path, monkeypatch, capsys):
    read = export.Shards.read
    monkeypatch.setattr(export.Shards, "read", lambda self, key: read(self, key) * 1e9)
    assert main(["export", str(trained[0] / "tied.ckpt"), str(tmp_path / "out"), "--dtype", "fp16"]) == 2
    assert "embed_tokens.weight has values that are too large for float16" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_merge_gives_a_plain_model_with_the_trained_logits(trained, tmp_path):
    root, logits = trained
    assert main(["export", str(root / "lora.ckpt"), str(tmp_path), "--merge"]) == 0
    assert keys(tmp_path) == keys(root / "lora")
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits["lora"]), rtol=0, atol=1e-4)


def test_merge_is_refused_without_an_adapter_or_without_its_base(trained, tmp_path, capsys):
    assert main(["export", str(trained[0] / "tied.ckpt"), str(tmp_path / "out"), "--merge"]) == 2
    assert "no adapter to merge" in capsys.readouterr().err
    earlier = with_models_changed(trained[0] / "lora.ckpt", tmp_path, lambda model: model.pop("base", None))
    assert main(["export", str(earlier), str(tmp_path / "out"), "--merge"]) == 2
    assert "merge_and_unload" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def lora(*targets, **options):
    return peft.LoraConfig(r=2, target_modules=list(targets), **{"init_lora_weights": False} | options)


ADAPTERS = {
    "tied": ({"tie_word_embeddings": True}, lora("q_proj")),
    "on a tied head": ({"tie_word_embeddings": True}, lora("lm_head")),
    "beside a tied head": ({"tie_word_embeddings": True}, lora("q_proj", modules_to_save=["lm_head"])),
    "embedding": ({}, lora("embed_tokens")),
    "dora": ({}, lora("up_proj", use_dora=True, use_rslora=True, rank_pattern={"layers.1.mlp.up_proj": 3})),
    "pissa": ({}, lora("v_proj", init_lora_weights="pissa")),
    "ia3": ({}, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
    "experts": ({"family": "mixtral"}, lora("q_proj")),
    "conv1d": ({"family": "gpt2"}, lora("c_fc", fan_in_fan_out=True)),
}


def train_adapters(root):
    logits = {}
    for name, (recipe, adapter) in ADAPTERS.items():
        trainer, module = training.trainer(max_steps=2), training.Module(**recipe)
        module.model = peft.get_peft_model(module.model, adapter, "mine")
        trainer.fit(module, training.loader())
        trainer.save_checkpoint(root / f"{name}.ckpt")
        with torch.no_grad():
            logits[name] = module.model(TOKENS.to(module.device)).logits.tolist()
    return logits


@pytest.mark.slow
def test_each_kind_of_adapter_is_merged(tmp_path):
    for name, logits in ranks.run(2, train_adapters, tmp_path)[0].items():
        assert main(["export", str(tmp_path / f"{name}.ckpt"), str(tmp_path / name), "--merge"]) == 0, name
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(model(TOKENS).logits, torch.tensor(logits), rtol=0, atol=1e-4, msg=name)
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert is_tied == (name in ("tied", "conv1d")), name


def test_the_tokenizer_comes_along_from_where_the_model_came(trained, tmp_path, caplog):
    assert main(["export", str(trained[0] / "tied.ckpt"), str(tmp_path)]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.convert_tokens_to_ids("hello"), tokenizer.chat_template) == (5, "{{ 1 }}")
    assert "no tokenizer" not in caplog.text


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("experts", {}, "there is none in"),
        ("lora", {}, "is for 96 embeddings, and the model has 100"),
        ("tied", {"source": None}, "does not say where the model came from"),
        ("tied", {"source": {"name": "/gone/model", "revision": None}}, "not on this machine"),
    ],
)
def test_a_tokenizer_that_is_not_there_or_does_not_fit_is_left_out_in_one_line(
    trained, tmp_path, caplog, name, source, reason
):
    path = with_models_changed(trained[0] / f"{name}.ckpt", tmp_path, lambda model: model.update(source))
    assert main(["export", str(path), str(tmp_path / "out")]) == 0
    assert reason in caplog.text
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_a_hub_models_tokenizer_is_taken_from_the_cache(trained, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--me--tiny", "0" * 40
    shutil.copytree(trained[0] / "tied", repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = {"name": "me/tiny", "revision": commit}
    path = with_models_changed(trained[0] / "tied.ckpt", tmp_path, lambda model: model.update(source=source))
    assert main(["export", str(path), str(tmp_path / "out")]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("hello") == 5


def test_urls_are_read_and_written_like_folders(trained, tmp_path, capsys):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put(str(trained[0] / "tied.ckpt"), f"{url}/run.ckpt", recursive=True)
    assert main(["export", f"{url}/run.ckpt", f"{url}/out"]) == 0
    assert main(["export", f"local://{trained[0]}/tied.ckpt", f"local://{tmp_path}"]) == 0
    assert {file.rpartition("/")[2]: store.cat(file) for file in store.find(f"{url}/out")} == {
        file.name: file.read_bytes() for file in tmp_path.iterdir()
    }
    assert main(["export", f"{url}/run.ckpt", f"{url}/out"]) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_tensors_of_odd_sizes_and_mixed_types_are_stored_aligned(tmp_path):
    values = {"a": torch.ones(3, dtype=torch.bool), "b": torch.rand(5).half(), "c": torch.rand(2), "d": torch.tensor(7)}
    weights = Weights({name: value.to("meta") for name, value in values.items()}, values.__getitem__)
    write_weights(weights, lambda name: (tmp_path / name).open("wb"), 10**6, "Writing")
    torch.testing.assert_close(tensors(tmp_path), values, rtol=0, atol=0)
    content = (tmp_path / "model.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    assert not any(header[name]["data_offsets"][0] % value.itemsize for name, value in values.items())


@pytest.mark.slow
def test_a_merged_export_goes_from_one_place_in_s3_to_another(trained, tmp_path, store):
    bucket = fsspec.filesystem("s3")
    bucket.put(str(trained[0] / "lora.ckpt"), f"{store.url}/run.ckpt", recursive=True)
    assert main(["export", f"{store.url}/run.ckpt", f"{store.url}/out", "--merge"]) == 0
    bucket.get(f"{store.url}/out", str(tmp_path / "out"), recursive=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model(TOKENS).logits, torch.tensor(trained[1]["lora"]), rtol=0, atol=1e-4)
