"""``from_pretrained`` under our strategy, against transformers' own loading."""

import copy

import peft
import pytest
import safetensors.torch
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader, default_collate
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf.pretrained import streaming
from lightning_safety.compat.transformers.weights import dtype_argument
from tests.support import models, ranks, training

TP = {"tensor_parallel_size": 2}


class Loading(LightningModule):
    def __init__(self, build):
        super().__init__()
        self.build = build

    def configure_model(self):
        torch.manual_seed(3)
        self.model = self.build(from_pretrained)
        self.unread = [name for name, parameter in self.model.named_parameters() if parameter.is_meta]

    def predict_step(self, batch):
        model = self.model["student"] if isinstance(self.model, torch.nn.ModuleDict) else self.model
        return model(input_ids=batch["input_ids"]).logits.float().cpu()


def stock(folder, auto_class=AutoModelForCausalLM, dtype="auto", **options):
    return auto_class.from_pretrained(folder, **{dtype_argument(): dtype}, **options)


def compare(build, layout=None, exactly=True):
    """Returns the loaded module, having checked its weights, buffers, ties and logits."""
    module, rows = Loading(build), models.rows(2, kind="full")
    trainer = training.trainer(layout=layout, use_distributed_sampler=False)
    (logits,) = trainer.predict(module, DataLoader(rows, batch_size=2))
    torch.manual_seed(3)
    reference = build(stock).float().eval()

    def tensors(model):
        return {name: training.whole(tensor) for name, tensor in [*model.named_parameters(), *model.named_buffers()]}

    found, wanted = tensors(module.model), tensors(reference)
    assert training.differences(found, wanted) == [] if exactly else found.keys() == wanted.keys()
    if exactly:
        reference = reference["student"] if isinstance(reference, torch.nn.ModuleDict) else reference
        torch.testing.assert_close(logits, reference(default_collate(rows)["input_ids"]).logits, rtol=0, atol=1e-4)
    return module, found, wanted


def saved(folder, family="llama", dtype=torch.float32, max_shard_size="1GB", **changes):
    models.model(family, **changes).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_each(folders, layout):
    for folder in folders:
        module, *_ = compare(lambda load, folder=folder: load(folder), layout)
        assert module.unread == [name for name, _ in module.model.named_parameters()]
        assert module.model.generation_config.to_diff_dict() == stock(folder).generation_config.to_diff_dict()


@pytest.mark.parametrize("layout", [{"cpu_offload": True}, TP], ids=["dp", "tp"])
def test_models_come_out_as_transformers_loads_them(tmp_path, layout):
    tied = saved(tmp_path / "tied", dtype=torch.bfloat16, tie_word_embeddings=True, vocab_size=97)
    (tied / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    fused = saved(tmp_path / "experts", "mixtral", max_shard_size="20KB")
    ranks.run(2, load_each, [tied, fused, saved(tmp_path / "phi3", "phi3")], layout)


def load_odd_files(bare, twice):
    module, *_ = compare(lambda load: load(bare))
    assert len(module.unread) == len(list(module.parameters()))
    compare(lambda load: load(twice))


def test_keys_without_their_prefix_and_a_tied_weight_that_is_stored_twice(tmp_path):
    bare = saved(tmp_path / "bare", "gpt2", auto=AutoModel)
    twice = saved(tmp_path / "twice", tie_word_embeddings=True)
    tensors = safetensors.torch.load_file(twice / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, twice / "model.safetensors", {"format": "pt"})
    ranks.run(1, load_odd_files, bare, twice)


def load_with_new_head(folder):
    module, found, wanted = compare(
        lambda load: load(folder, auto_class=AutoModelForSequenceClassification, num_labels=40), exactly=False
    )
    assert training.differences(found, wanted) in ([], ["score.weight"])
    assert found["score.weight"].shape == (40, 32)
    assert found["score.weight"].std() == pytest.approx(module.model.config.initializer_range, rel=0.1)


def test_a_new_head_is_initialised_and_the_rest_is_loaded(tmp_path):
    ranks.run(2, load_with_new_head, saved(tmp_path))


def change_after_loading(folder, adapter):
    def changed(change):
        def build(load):
            model = load(folder)
            torch.manual_seed(4)
            return change(model) or model

        module, *_ = compare(build, TP)
        return len(module.unread)

    def lora(**options):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
        return lambda model: peft.get_peft_model(model, config)

    def resize(model):
        model.resize_token_embeddings(101)

    def edit(model):
        model.lm_head.weight.data[:5] = 0.5
        torch.nn.init.ones_(model.model.norm.weight)

    def with_teacher(model):
        return torch.nn.ModuleDict({"student": model, "teacher": copy.deepcopy(model).bfloat16().requires_grad_(False)})

    everything = len(list(models.model().parameters()))
    assert changed(lora()) == everything
    assert changed(lambda model: peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")) == everything
    assert changed(lora(modules_to_save=["lm_head"])) >= everything
    assert changed(resize) == everything - 2
    assert changed(edit) == everything - 2
    assert changed(with_teacher) == 2 * everything


def test_changes_to_the_unread_model_come_out_as_on_a_loaded_one_and_read_only_what_they_need(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(models.model(), config).save_pretrained(tmp_path / "adapter")
    ranks.run(2, change_after_loading, saved(tmp_path / "model"), tmp_path / "adapter")


def test_outside_our_strategy_the_model_is_an_ordinary_one_in_train_mode(tmp_path):
    model = from_pretrained(saved(tmp_path, dtype=torch.bfloat16))
    assert model.training
    torch.testing.assert_close(model.state_dict(), stock(tmp_path).state_dict(), rtol=0, atol=0)


def test_a_model_keeps_the_head_that_it_was_saved_with(tmp_path):
    assert from_pretrained(saved(tmp_path, auto=AutoModelForSequenceClassification)).score.out_features == 2


def load_with_a_device_map(folder):
    module, *_ = compare(lambda load: load(folder, **({} if load is stock else {"device_map": "cpu"})))
    assert module.unread


def test_a_device_map_gives_way_to_the_strategy(tmp_path):
    ranks.run(1, load_with_a_device_map, saved(tmp_path))


def without(folder, key):
    tensors = safetensors.torch.load_file(saved(folder) / "model.safetensors")
    del tensors[key]
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def refusals(folder):
    def build_on_meta(_):
        with torch.device("meta"):
            return torch.nn.Linear(2, 2)

    for build, kind, message in [
        (lambda load: load(folder / "layer"), ValueError, "missing.*layers.1.mlp.up_proj"),
        (lambda load: load(folder / "head"), ValueError, "missing.*lm_head"),
        (lambda load: load(folder / "cut"), ValueError, "model.safetensors are damaged"),
        (lambda load: load(folder / "head", hidden_size=16), ValueError, "other shapes"),
        (lambda load: load(folder / "head", colour="red"), ValueError, "colour is no option"),
        (build_on_meta, ValueError, "meta device.*model.weight"),
    ]:
        with pytest.raises(kind, match=message):
            training.trainer().predict(Loading(build), DataLoader(models.rows()))


def test_weights_that_are_missing_damaged_or_of_another_shape_are_refused(tmp_path):
    without(tmp_path / "head", "lm_head.weight")
    file = saved(tmp_path / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"missing.*layers\.1\.mlp\.up_proj"):
        from_pretrained(without(tmp_path / "layer", "model.layers.1.mlp.up_proj.weight"))
    ranks.run(2, refusals, tmp_path)


def test_a_quantized_model_is_not_said_to_lack_safetensors_files(tmp_path, caplog):
    folder = saved(tmp_path, quantization_config={"quant_method": "one that transformers passes over"})
    with streaming():
        from_pretrained(folder)
    assert "is loaded with a quantization_config, so every rank" in caplog.text
    assert "safetensors" not in caplog.text.replace(str(folder), "")
