"""Checkpoints that leave a frozen base in its own files. The reference is the weights as they were at the save."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lightning_safety import from_pretrained
from lightning_safety.cli import main
from tests.support import models, ranks, training

WIDE = {"hidden_size": 128, "intermediate_size": 1024, "tie_word_embeddings": True}
NORM, UP = "model.layers.0.input_layernorm.weight", "model.layers.1.mlp.up_proj.weight"


class Adapted(training.Module):
    def __init__(self, folder, loader="ours", vocabulary=None, lora=None, **options):
        super().__init__()
        self.save_hyperparameters()
        self.options, self.model = options, None

    def configure_model(self):
        if self.model is None:
            load = {"ours": from_pretrained, "theirs": AutoModelForCausalLM.from_pretrained}.get(self.hparams.loader)
            model = load(self.hparams.folder, **self.options) if load else models.model(seed=5, **WIDE)
            if self.hparams.vocabulary:
                model.resize_token_embeddings(self.hparams.vocabulary)
            lora = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
            self.model = peft.get_peft_model(model, peft.LoraConfig(**lora | (self.hparams.lora or {})))

    def validation_step(self, batch):
        self.model(**batch)

    def base(self, name):
        return self.model.get_base_model().get_parameter(name)


def fit(module, steps=1, path=None, precision="32-true", callbacks=(), **layout):
    trainer = training.trainer(*callbacks, layout=layout, max_steps=steps, precision=precision)
    trainer.fit(module, training.loader(), ckpt_path=path)
    return trainer


def weights(module):
    return {name: training.whole(tensor) for name, tensor in module.state_dict().items()}


def restored(module, path, precision="32-true", **layout):
    training.trainer(layout=layout, precision=precision).validate(module, training.loader(2), path, verbose=False)
    return weights(module)


def left_out(path):
    names = [entry["name"] for f in path.glob("*/base.json") for entry in json.loads(f.read_text())["tensors"].values()]
    assert json.loads((path / "checkpoint.json").read_text())["version"] == (2 if names else 1)
    return set(names)


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def on_rank_zero(trainer, work):
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        work()
    trainer.strategy.barrier()


def save_and_resume(root):
    base, path = str(root / "base"), root / "small.ckpt"
    saver = ModelCheckpoint(root, "small", every_n_train_steps=2)
    trainer = fit(module := Adapted(base), 2, callbacks=[saver], async_checkpoint=True)
    at_save = weights(module)
    resumed = fit(Adapted(str(root / "moved")), 2, path)
    assert not training.differences(training.state(resumed), training.state(trainer))
    assert not training.differences(restored(Adapted(base), path, tensor_parallel_size=2), at_save)
    with pytest.raises(ValueError, match=r"of its base, \S*base, and \S*other is another base: it differs in \S*up_p"):
        fit(Adapted(str(root / "other")), 3, path)
    with pytest.raises(ValueError, match="lora_alpha is 8 there and 16 here"):
        fit(Adapted(base, lora={"lora_alpha": 16}), 3, path)

    module.base(UP).data.mul_(2)  # as if thawed and trained since
    module.base(NORM).requires_grad_(True)
    trainer.save_checkpoint(root / "changed.ckpt")
    changed = weights(module)
    assert not training.differences(restored(module, path), at_save)
    assert not training.differences(restored(Adapted(base), root / "changed.ckpt", replicate_size=2), changed)
    fit(Adapted(base), exclude_frozen_parameters=False).save_checkpoint(root / "whole.ckpt")
    return at_save, changed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    model = models.model(**WIDE)
    model.save_pretrained(root / "base")
    model.save_pretrained(root / "moved", max_shard_size="1MB")
    model.get_parameter(UP).data[-1, -1] += 0.001  # in rank 1's shard alone
    model.save_pretrained(root / "other")
    return root, *ranks.run(2, save_and_resume, root)[0]


def test_a_lora_checkpoint_is_within_four_times_its_adapter_and_a_megabyte(saved, tmp_path):
    root = saved[0]
    assert main(["export", str(root / "small.ckpt"), str(tmp_path)]) == 0
    assert size(root / "small.ckpt") < 4 * size(tmp_path) + 10**6 < size(root / "base") < size(root / "whole.ckpt")
    assert not left_out(root / "whole.ckpt")


def test_only_what_the_source_holds_is_left_out(saved):
    everything = set(safetensors.torch.load_file(saved[0] / "base/model.safetensors"))
    assert left_out(saved[0] / "small.ckpt") == everything
    assert left_out(saved[0] / "changed.ckpt") == everything - {UP, NORM}


def test_one_process_reads_it_from_a_moved_base_or_the_named_one_but_not_from_another(saved):
    root, at_save, _ = saved
    path = root / "small.ckpt"
    for given in ({}, {"folder": str(root / "moved"), "loader": "theirs"}, {"loader": "from its config"}):
        assert not training.differences(weights(Adapted.load_from_checkpoint(path, **given)), at_save)
    ranks.trainer().validate(module := Adapted(str(root / "moved")), training.loader(2), path, verbose=False)
    assert not training.differences(weights(module), at_save)
    with pytest.raises(ValueError, match="other is another base"):
        Adapted.load_from_checkpoint(path, folder=str(root / "other"))
    with pytest.raises(ValueError, match="other is another base"):
        ranks.trainer(max_steps=3).fit(Adapted(str(root / "other")), training.loader(), ckpt_path=path)


def test_a_resume_refuses_settings_under_which_the_adapter_acts_otherwise(saved, recwarn):
    def resume(strict=True, **lora):
        (module := Adapted(str(saved[0] / "base"), lora=lora)).strict_loading = strict
        ranks.trainer(max_steps=2).fit(module, training.loader(), ckpt_path=path)

    path = saved[0] / "small.ckpt"
    resume(lora_dropout=0.1, init_lora_weights="gaussian", target_modules=r".*\.[qv]_proj", task_type="CAUSAL_LM")
    assert not [warning for warning in recwarn if "other settings" in str(warning.message)]
    with pytest.raises(ValueError, match="use_rslora is False there and True here"):
        resume(use_rslora=True)
    with pytest.warns(UserWarning, match="alpha_pattern is {} there and {'q_proj': 2} here"):
        resume(strict=False, alpha_pattern={"q_proj": 2})
    with pytest.warns(UserWarning, match="lora_alpha is 8 there and 4 here"):
        Adapted.load_from_checkpoint(path, lora={"lora_alpha": 4})


def test_a_merge_takes_the_base_from_its_files_and_says_so_if_they_are_gone_or_changed(saved, tmp_path, capsys):
    root, _, changed = saved
    (module := Adapted(str(root / "base"))).configure_model()
    module.load_state_dict({name: torch.tensor(values) for name, values in changed.items()})
    assert main(["export", str(root / "changed.ckpt"), str(tmp_path / "out"), "--merge"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), module.model.merge_and_unload().state_dict())

    merge = ["export", str(root / "small.ckpt"), str(tmp_path / "refused"), "--merge"]
    (root / "base").rename(root / "away")
    try:
        assert main(merge) == 2
        assert "Put the base back" in capsys.readouterr().err
        assert main(["export", str(root / "small.ckpt"), str(tmp_path / "adapter")]) == 0
        (root / "base").symlink_to(root / "other")
        assert main(merge) == 2
        assert "what is there now is another base" in capsys.readouterr().err
        assert not (tmp_path / "refused").exists()
    finally:
        (root / "base").unlink(missing_ok=True)
        (root / "away").rename(root / "base")


def resume_exactly(root):
    def run(steps, path=None):
        torch.manual_seed(0)
        return fit(Adapted(str(root / "base"), attention_dropout=0.1), steps, path)

    run(2).save_checkpoint(root / "exact.ckpt")
    assert UP in left_out(root / "exact.ckpt")
    assert not training.differences(training.state(run(4, root / "exact.ckpt")), training.state(run(4)))


def change_dtype(root):
    base = str(root / "base")
    fit(module := Adapted(base), precision="bf16-true").save_checkpoint(root / "half.ckpt")
    trainer = fit(wider := Adapted(base), 1, root / "half.ckpt", tensor_parallel_size=2)
    assert not training.differences(weights(wider), weights(module)), "the rounded base, as in a whole checkpoint"
    trainer.save_checkpoint(root / "widened.ckpt")
    assert left_out(root / "widened.ckpt") == left_out(root / "half.ckpt") == left_out(root / "small.ckpt")
    assert not training.differences(restored(Adapted(base), root / "widened.ckpt"), weights(module))
    restored(narrower := Adapted(base), root / "small.ckpt", "bf16-true")
    assert training.whole(narrower.base(UP)).tobytes() == training.whole(module.base(UP)).tobytes()


def resize_and_fuse(root):
    for name, given in {"base": {"vocabulary": 101}, "experts": {"loader": "theirs"}}.items():
        path = root / f"of-{name}.ckpt"
        fit(module := Adapted(str(root / name), **given), tensor_parallel_size=2).save_checkpoint(path)
        assert not training.differences(restored(Adapted(str(root / name), **given), path), weights(module))
    assert left_out(root / "small.ckpt") - left_out(root / "of-base.ckpt") == {"model.embed_tokens.weight"}
    assert any("experts" in name for name in left_out(root / "of-experts.ckpt"))


def lose_the_source(root):
    trainer = fit(Adapted(str(root / "doomed")))
    trainer.save_checkpoint(root / "before.ckpt")
    on_rank_zero(trainer, lambda: shutil.copy(root / "other/model.safetensors", root / "doomed"))
    trainer.save_checkpoint(root / "overwritten.ckpt")
    on_rank_zero(trainer, lambda: shutil.rmtree(root / "doomed"))
    trainer.save_checkpoint(root / "deleted.ckpt")
    assert left_out(root / "before.ckpt") - left_out(root / "overwritten.ckpt") == {UP}
    assert not left_out(root / "deleted.ckpt")


def load_from_elsewhere(root):
    places = {
        "org/base": {"cache_dir": str(root / "cache"), "local_files_only": True},
        str(root): {"subfolder": "base"},
    }
    for name, options in places.items():
        fit(module := Adapted(name, **options)).save_checkpoint(path := root / "elsewhere.ckpt")
        assert left_out(path) == left_out(root / "small.ckpt")
        assert not training.differences(restored(Adapted("", "from its config"), path), weights(module))


def run_all(root):
    for case in (resume_exactly, change_dtype, resize_and_fuse, lose_the_source, load_from_elsewhere):
        case(root)


@pytest.mark.slow
def test_other_dtypes_resized_embeddings_fused_experts_and_a_source_that_changes_lose_nothing(saved):
    models.model("mixtral").save_pretrained(saved[0] / "experts")
    shutil.copytree(saved[0] / "base", saved[0] / "doomed")
    cached, commit = saved[0] / "cache/models--org--base", "a" * 40
    shutil.copytree(saved[0] / "base", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    ranks.run(2, run_all, saved[0])
