import os
import signal

import lightning
import nemo_run
import pytest
import torch
from nemo import lightning as nl
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lightning_safety import FSDP2SafeStrategy
from lightning_safety.checkpoint.hf.export import export
from lightning_safety.integrations.nemo import apply
from tests.integrations.nemo2 import job
from tests.support import ranks

both_schemes = pytest.mark.parametrize("peft", ["none", "lora"])


class Preempt(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def train(assets, folder, options=None, change=None, **settings):
    recipe = apply(job.recipe(assets, folder, **settings), **(options or {}))
    if change is not None:
        change(recipe)
    return job.train(recipe)


def last_checkpoint(folder):
    [checkpoint] = folder.glob("default/checkpoints/*last")
    return checkpoint


def assert_continues(result, whole_run):
    assert result.losses == pytest.approx({step: whole_run.losses[step] for step in (3, 4)}, abs=1e-4)
    torch.testing.assert_close(result.weights, whole_run.weights, atol=1e-4, rtol=0)


def save_every_step(recipe):
    recipe.log.ckpt.train_time_interval = None
    recipe.log.ckpt.every_n_train_steps = 1
    recipe.log.ckpt.monitor = "reduced_train_loss"
    recipe.log.ckpt.filename = "run--{reduced_train_loss:.4f}-{step}"
    recipe.log.ckpt.save_top_k = 2


@both_schemes
def test_a_finished_run_continues_in_another_layout(assets, tmp_path, peft):
    ranks.run(2, train, assets, tmp_path, peft=peft, steps=2, rows=2)
    result, _ = ranks.run(2, train, assets, tmp_path, {"tensor_parallel_size": 2}, peft=peft)
    assert_continues(result, job.without_us(assets, peft=peft))


def preempt(recipe):
    recipe.trainer.callbacks.append(nemo_run.Config(Preempt))


@both_schemes
def test_a_preempted_run_continues(assets, tmp_path, peft):
    outcomes = ranks.launch(2, train, assets, tmp_path, change=preempt, peft=peft, rows=2)
    assert [outcome.exitcode for outcome in outcomes] == [128 + signal.SIGTERM] * 2, outcomes[0].output
    result, _ = ranks.run(2, train, assets, tmp_path, peft=peft, rows=2)
    assert_continues(result, job.without_us(assets, peft=peft))


@pytest.mark.parametrize("background", [False, True])
def test_checkpoints_named_for_the_loss_are_pruned_and_resumed(assets, tmp_path, background):
    options = {"async_checkpoint": background}
    ranks.run(2, train, assets, tmp_path, options, save_every_step, steps=2, rows=2)
    result, _ = ranks.run(2, train, assets, tmp_path, options, save_every_step, rows=2)
    assert_continues(result, job.without_us(assets, peft="none"))
    assert last_checkpoint(tmp_path).name.endswith("step=4-last")
    assert len(list(last_checkpoint(tmp_path).parent.iterdir())) == 3


@both_schemes
def test_a_damaged_checkpoint_stops_the_run(assets, tmp_path, peft):
    ranks.run(1, train, assets, tmp_path, peft=peft, steps=2)
    max(last_checkpoint(tmp_path).glob("data*/*"), key=lambda file: file.stat().st_size).write_bytes(b"torn")
    [outcome] = ranks.launch(1, train, assets, tmp_path, peft=peft)
    assert last_checkpoint(tmp_path).name in outcome.error


def test_a_lora_run_does_not_resume_from_a_full_one(assets, tmp_path):
    ranks.run(1, train, assets, tmp_path, steps=2)
    [outcome] = ranks.launch(1, train, assets, tmp_path, peft="lora")
    assert "lora_a" in outcome.error


def resume_under_the_plain_strategy(assets, folder):
    recipe = job.recipe(assets, ".", peft="lora")
    recipe.trainer.strategy = nemo_run.Config(FSDP2SafeStrategy)
    recipe.resume.resume_from_path = str(last_checkpoint(folder))
    with pytest.warns(UserWarning, match="Use apply"):
        return job.train(recipe)


def test_the_plain_strategy_points_to_the_integration_and_does_not_start_again(assets, tmp_path):
    ranks.run(1, train, assets, tmp_path, peft="lora", steps=2)
    [result] = ranks.run(1, resume_under_the_plain_strategy, assets, tmp_path)
    assert_continues(result, job.without_us(assets, peft="lora"))


def restore_weights(recipe):
    recipe.resume.restore_config = nemo_run.Config(nl.RestoreConfig, path="elsewhere", load_artifacts=False)


def test_a_restore_config_is_refused_and_not_ignored(assets, tmp_path):
    [outcome] = ranks.launch(1, train, assets, tmp_path, change=restore_weights)
    assert "restore_config names elsewhere" in outcome.error


def halve_alpha(recipe):
    recipe.peft.alpha = 16


def test_a_lora_run_exports_an_adapter_for_peft(assets, tmp_path):
    result, _ = ranks.run(2, train, assets, tmp_path, {"tensor_parallel_size": 2}, halve_alpha, peft="lora", steps=2)
    export(last_checkpoint(tmp_path), tmp_path / "adapter")

    base = AutoModelForCausalLM.from_pretrained(assets / "model")
    merged = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    for name, weight in merged.named_parameters(prefix="model"):
        expected, layer = result.weights[name], name.removesuffix(".weight")
        if layer.endswith("_proj"):
            update = result.weights[f"{layer}.lora_b.weight"] @ result.weights[f"{layer}.lora_a.weight"]
            assert update.any()
            expected = expected + update / 2
        torch.testing.assert_close(weight, expected)
