"""``save_pretrained`` and PEFT's merging on a sharded model, against what the libraries do with a plain one."""

import copy
import json
import os
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from huggingface_hub import HfApi, ModelCard
from lightning import Callback
from lightning.pytorch import callbacks
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM
from transformers.utils import hub

from lightning_safety import safety_callbacks
from lightning_safety.checkpoint.hf.export import export
from lightning_safety.distributed import rendezvous
from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.support import lines, models, ranks, training
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

BATCH = default_collate(models.rows(2, kind="full"))
TOKENS = BATCH["input_ids"]
REMEDY = "was not called on every rank: {}.*Call it on every rank"


def lora(*targets, **options):
    targets = list(targets or ("q_proj", "o_proj", "down_proj"))
    return peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False, **options)


class Module(training.Module):
    def __init__(self, family="llama", adapter=None, **changes):
        super().__init__(family, **changes)
        self.recipe = family, adapter, changes
        if adapter is not None:
            self.model = peft.get_peft_model(self.model, adapter)

    def validation_step(self, batch):
        self.loss = self.model(**batch).loss.item()

    def plain(self):
        """An unsharded model with the weights that this one has now."""
        family, adapter, changes = self.recipe
        model = Module(family, adapter, **changes).model.to(next(self.parameters()).dtype)
        model.load_state_dict({k: torch.tensor(training.whole(v)) for k, v in self.model.state_dict().items()})
        return model.eval()


def fitted(module, layout=None, *callbacks, **options):
    trainer = training.trainer(*callbacks, layout=layout, **{"max_steps": 1, "limit_val_batches": 0} | options)
    trainer.fit(module, training.loader())
    return trainer


def tensors_in(folder):
    return {
        key: value for file in folder.rglob("*.safetensors") for key, value in safetensors.torch.load_file(file).items()
    }


def assert_saved_as(plain, folder, tolerance=0.0, **options):
    """The folder has the files, tensors and configs that the library writes for the plain model."""
    reference = folder.with_name(f"{folder.name}-plain")
    if training.rank() == 0:
        plain.save_pretrained(reference, **options)
    dist.barrier()
    assert {file.name for file in folder.iterdir()} == {file.name for file in reference.iterdir()}
    torch.testing.assert_close(tensors_in(folder), tensors_in(reference), rtol=0, atol=tolerance)
    assert tensors_in(folder)
    for file in reference.glob("*config.json"):
        assert json.loads((folder / file.name).read_text()) == json.loads(file.read_text())


def save_after_fit(folder, layout, precision="32-true", **recipe):
    fitted(module := Module(**recipe), layout, precision=precision)
    module.model.save_pretrained(folder)
    assert_saved_as(module.plain(), folder)


def merge_and_go_on(folder, layout, adapter, unload=False, **recipe):
    fitted(module := Module(adapter=adapter, **recipe), layout)
    plain, method = module.plain(), "unload" if unload else "merge_and_unload"
    module.model, plain = getattr(module.model, method)().eval(), getattr(plain, method)()
    module.model.save_pretrained(folder)
    loaded, tokens = AutoModelForCausalLM.from_pretrained(folder), TOKENS.to(module.device)
    with torch.no_grad():
        torch.testing.assert_close(loaded(TOKENS).logits, plain(TOKENS).logits, rtol=0, atol=1e-5)
        torch.testing.assert_close(module.model(tokens).logits.cpu(), plain(TOKENS).logits, rtol=0, atol=1e-4)
    assert module.model.generate(tokens, max_new_tokens=3).tolist() == plain.generate(TOKENS, max_new_tokens=3).tolist()
    trainer = training.trainer(layout=layout, use_distributed_sampler=False)
    trainer.validate(module, torch.utils.data.DataLoader([BATCH], batch_size=None), verbose=False)
    assert module.loss == pytest.approx(plain(**BATCH).loss.item(), abs=1e-4)


def arguments(root):
    fitted(module := Module(tie_word_embeddings=True), TP)
    model, plain, folder = module.model, module.plain(), root / "again"
    model.save_pretrained(folder)
    assert_saved_as(plain, folder)

    model.save_pretrained(folder, max_shard_size="20KB")
    files = list(folder.glob("*.safetensors"))
    assert folder / "model.safetensors" not in files
    assert max(sum(t.nbytes for t in safetensors.torch.load_file(file).values()) for file in files) <= 20_000
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), plain.state_dict())
    dist.barrier()

    def some(model):
        return {name: 2 * value for name, value in model.state_dict().items() if "mlp" in name}

    model.save_pretrained(root / "some", state_dict=some(model), variant="ema")
    assert_saved_as(plain, root / "some", state_dict=some(plain), variant="ema")
    if training.rank() == 0:  # whole tensors need no other rank
        model.save_pretrained(root / "whole", state_dict=plain.state_dict())
    assert_saved_as(plain, root / "whole")
    model.model.save_pretrained(root / "inner", is_main_process=training.rank() == 0)
    assert_saved_as(plain.model, root / "inner")

    with pytest.raises(OSError, match=r"config.json.*on rank 0"):
        model.save_pretrained(folder / "config.json")
    with pytest.raises(ValueError, match=r"is a URL.*export"):
        model.save_pretrained("memory://model")
    with pytest.raises(RanksOutOfStep, match="rank 1 called save_pretrained with other weights"):
        (model.model if training.rank() else model).save_pretrained(root / "never")


def whole_tensors(root):
    fitted(module := Module())
    save = partial(module.model.save_pretrained, state_dict=(state := module.plain().state_dict()))
    if training.rank() == 0:
        save(root / "alone")
        time.sleep(1.5)
    save(root / "all")
    torch.testing.assert_close(tensors_in(root / "all"), state, rtol=0, atol=0)
    with pytest.raises(OSError, match=r"config\.json"):
        save(root / "all" / "config.json")
    if training.rank() == 1:
        save(root / "never")
    dist.barrier()


@pytest.mark.slow
def test_a_rank_that_passes_whole_tensors_too_waits_for_the_files(tmp_path):
    ranks.run(2, whole_tensors, tmp_path)


def copies(root):
    fitted(module := Module(adapter=lora()), TP)
    twin, plain = copy.deepcopy(copy.deepcopy(module.model)), module.plain()
    with torch.no_grad():
        for weight in module.parameters():
            weight.zero_()
    twin.save_pretrained(root / "adapter of a copy")
    assert_saved_as(plain, root / "adapter of a copy")
    twin, plain = twin.merge_and_unload(), plain.merge_and_unload()
    twin.save_pretrained(root / "copy")
    assert_saved_as(plain, root / "copy", 1e-6)
    with torch.no_grad():
        torch.testing.assert_close(twin(TOKENS.to(module.device)).logits.cpu(), plain(TOKENS).logits, rtol=0, atol=1e-4)
    if training.rank() == 0:
        with pytest.raises(RanksOutOfStep, match=REMEDY.format("rank 1 has gone on")):
            twin.save_pretrained(root / "never")
    dist.barrier()


@pytest.mark.slow
def test_a_copy_of_the_sharded_model_saves_and_merges_its_own_weights(tmp_path):
    ranks.run(2, copies, tmp_path)


def copy_alone(root):
    fitted(module := Module(adapter=lora()))
    for finish in (lambda twin: twin, lambda twin: twin.merge_and_unload(), lambda twin: twin.get_base_model()):
        if training.rank() == 0:
            with pytest.raises(RanksOutOfStep, match=REMEDY.format("rank 1 has gone on")):
                finish(copy.deepcopy(module.model)).save_pretrained(root / "never")
        dist.barrier()


@pytest.mark.slow
def test_a_copy_that_rank_0_alone_makes_is_told_the_remedy(tmp_path):
    ranks.run(2, copy_alone, tmp_path)


def merge_in_validation():
    class Merges(Module):
        def validation_step(self, batch):
            self.model.merge_adapter()
            torch.testing.assert_close(self.model(**batch).loss.cpu(), plain(**batch).loss.cpu())
            self.model.unmerge_adapter()
            seen.append(len(batch["labels"]))

    module, seen = Merges(adapter=lora()), []
    plain, trainer = copy.deepcopy(module.model).eval().to(ranks.DEVICE), training.trainer(use_distributed_sampler=True)
    with lines.warned_of("counts 1 of its rows twice") as warned:
        trainer.validate(module, torch.utils.data.DataLoader(models.rows(5), 2), verbose=False)
    return seen, len(warned)


@pytest.mark.slow
def test_a_validation_step_that_merges_keeps_the_repeated_row():
    assert ranks.run(2, merge_in_validation) == [([2, 1], 1), ([2, 1], 0)]


def merge_beside_an_average(root):
    class ExportsMidway(Callback):
        def on_validation_batch_start(self, trainer, module, *_):
            if trainer.state.fn == "fit":
                copy.deepcopy(module.model).merge_and_unload().save_pretrained(root / "midway")

    for saves_first in (True, False):
        module, average = Module(adapter=lora()), callbacks.EMAWeightAveraging(decay=0.5)
        trainer = training.trainer(average, ExportsMidway(), max_steps=2, val_check_interval=2, num_sanity_val_steps=0)
        trainer.fit(module, training.loader(), torch.utils.data.DataLoader([BATCH] * 2, batch_size=None))
        plain, module.model = module.plain().merge_and_unload(), module.model.merge_and_unload()
        assert_saved_as(plain, root / "midway", 1e-6)
        if saves_first:
            trainer.save_checkpoint(root / "merged.ckpt")
            export(root / "merged.ckpt", out := root / f"exported by {training.rank()}")
            torch.testing.assert_close(tensors_in(out), plain.state_dict())
        trainer.validate(module, torch.utils.data.DataLoader([BATCH] * 2, batch_size=None), verbose=False)
        assert module.loss == pytest.approx(plain(**BATCH).loss.item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="this Lightning has no EMAWeightAveraging")
def test_a_weight_average_is_merged_and_then_validated_and_exported(tmp_path):
    ranks.run(2, merge_beside_an_average, tmp_path)


def usual_cases(root):
    arguments(root)
    save_after_fit(root / "experts", TP, family="mixtral")
    save_after_fit(root / "adapter", {}, adapter=lora(modules_to_save=["lm_head"]))
    merge_and_go_on(root / "merged", TP, lora(modules_to_save=["lm_head"]), tie_word_embeddings=True)


def test_the_libraries_own_files_are_written_from_shards(tmp_path):
    ranks.run(2, usual_cases, tmp_path)


def call_alone(root):
    class SavesAlone(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero and trainer.global_step == 1:
                with pytest.raises(RanksOutOfStep, match=REMEDY.format("rank 1 has gone on")):
                    module.model.save_pretrained(root / "never")

    fitted(module := Module(adapter=lora()), {}, SavesAlone(), *safety_callbacks(), max_steps=2)
    if training.rank() == 0:
        with pytest.raises(RanksOutOfStep, match="merge_and_unload " + REMEDY.format("rank 1 has gone on")):
            module.model.merge_and_unload()
    dist.barrier()
    time.sleep(1.5 * training.rank())  # late by more than it takes to tell a rank that will not come
    module.model.save_pretrained(root / "late")
    assert_saved_as(module.plain(), root / "late")
    if training.rank() == 0:
        module.model.save_pretrained(root / "never")


@pytest.mark.slow
def test_rank_0_alone_is_told_the_remedy_and_a_late_rank_is_waited_for(tmp_path):
    first, second = ranks.launch(2, call_alone, tmp_path)
    assert second.exitcode == 0, second.output
    assert "save_pretrained was not called on every rank: rank 1 has ended" in first.error, first.output
    assert not (tmp_path / "never").exists()


def stay_away(root, caller):
    fitted(module := Module())
    if training.rank() == 0:
        with (
            mock.patch.object(rendezvous, "PATIENCE_SECONDS", 2),
            pytest.raises(RanksOutOfStep, match=REMEDY.format("rank 1 did not come within 2 s")),
        ):
            module.model.save_pretrained(root / "never")
        (root / "done").touch()
    while not (root / "done").exists():
        time.sleep(0.05)
    dist.barrier()
    if training.rank() == caller:
        module.model.save_pretrained(root / "never")
    else:
        time.sleep(1)
        os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize("caller", [0, 1])
def test_a_rank_that_idles_or_dies_without_a_word_leaves_nobody_waiting(tmp_path, caller):
    outcome = ranks.launch(2, stay_away, tmp_path, caller)[caller]
    assert f"rank {1 - caller} has ended" in outcome.error, outcome.output


def hooks(root, layout):
    class Saves(Module):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.save("step")
            return loss

        def validation_step(self, batch):
            before = self.model(**batch).loss
            if self.saves:
                self.model.merge_adapter()
                torch.testing.assert_close(self.model(**batch).loss, before)
                self.model.unmerge_adapter()

        def on_save_checkpoint(self, checkpoint):
            self.save("checkpoint")

        def on_train_end(self):
            self.save("end")

        def save(self, name):
            if self.saves:
                self.model.save_pretrained(root / name)

    ends = []
    for Saves.saves in (False, True):
        torch.manual_seed(0)
        trainer = training.trainer(layout=layout, max_steps=2, val_check_interval=1, limit_val_batches=1)
        trainer.fit(module := Saves(adapter=lora("q_proj", "o_proj", "lm_head")), training.loader(), training.loader())
        trainer.save_checkpoint(root / "run.ckpt")
        ends.append(module.plain().state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)
    for name in ("checkpoint", "end"):
        assert_saved_as(module.plain(), root / name)
    assert tensors_in(root / "step").keys() == tensors_in(root / "end").keys()
    module.model.merge_adapter()
    module.model.disable_adapter_layers()
    with pytest.raises(RuntimeError, match="Call unmerge_adapter"):
        module.model(TOKENS.to(module.device))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"reshard_after_forward": False}, TP], ids=["dp", "tp"])
def test_saving_and_merging_in_hooks_and_steps_leaves_training_as_it_was(tmp_path, layout):
    ranks.run(2, hooks, tmp_path, layout)


def push(root):
    """The Hub's client is replaced by one that keeps what it is given."""
    fitted(module := Module())
    plain, uploads = module.plain(), []

    def commit(_, repo_id, operations, **__):
        (weights,) = (operation for operation in operations if operation.path_in_repo == "model.safetensors")
        uploads.append((repo_id, safetensors.torch.load_file(weights.path_or_fileobj)))
        return "the commit"

    def upload(_, repo_id, folder_path, **__):
        uploads.append((repo_id, tensors_in(folder_path)))

    def create(*args, **options):
        if (name := options.get("repo_id", args[-1] if args else None)) == "me/forbidden":
            raise PermissionError("403 Forbidden")
        return SimpleNamespace(repo_id=name)

    with ExitStack() as stack:
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(mock.patch.multiple(HfApi, create_repo=create, create_commit=commit, upload_folder=upload))
        stack.enter_context(mock.patch.object(hub, "create_and_tag_model_card", return_value=ModelCard("")))
        for name, function in {"create_repo": create, "create_commit": partial(commit, None)}.items():
            stack.enter_context(mock.patch.object(hub, name, function, create=True))  # as older releases import them
        assert module.model.push_to_hub("me/one") == "the commit"
        module.model.save_pretrained(root / "pushed", push_to_hub=True, repo_id="me/two")
        with pytest.raises(PermissionError, match="403"):
            module.model.push_to_hub("me/forbidden")
        if training.rank() == 0:
            with pytest.raises(RanksOutOfStep, match="push_to_hub " + REMEDY.format("rank 1 has gone on")):
                module.model.push_to_hub("me/one")
    dist.barrier()
    expected = dict.fromkeys(() if training.rank() else ("me/one", "me/two"), plain.state_dict())
    torch.testing.assert_close(dict(uploads), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_rank_0_uploads_and_its_failure_is_every_ranks(tmp_path):
    ranks.run(2, push, tmp_path)


def other_cases(root):
    for name, layout in {"cp": CP, "offload": OFFLOAD | RECOMPUTE, "sp": SP}.items():
        merge_and_go_on(root / name, layout, lora())
    merge_and_go_on(root / "dora", {}, lora("q_proj", use_dora=True))
    merge_and_go_on(root / "embedding", {}, lora("embed_tokens", "up_proj"))
    merge_and_go_on(
        root / "ia3", {}, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    )
    merge_and_go_on(root / "unloaded", TP, lora(), unload=True)
    merge_and_go_on(root / "gpt2", TP, lora("c_fc", "c_proj", fan_in_fan_out=True), family="gpt2")
    save_after_fit(root / "bf16", TP, "bf16-true")
    save_after_fit(root / "mixed", OFFLOAD, "bf16-mixed", family="qwen3_moe", num_experts_per_tok=2)
    save_after_fit(root / "embeddings", TP, adapter=lora("embed_tokens", "q_proj"))
    prompt = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    save_after_fit(root / "prompt", {}, adapter=prompt)


@pytest.mark.slow
def test_other_layouts_precisions_and_kinds_of_adapter(tmp_path):
    ranks.run(2, other_cases, tmp_path)


def injected(root):
    module, plain = Module(), models.model()
    for model in (module.model, plain):
        model.add_adapter(lora())
    fitted(module, TP)
    module.model.save_pretrained(root / "injected")
    plain.load_state_dict({k: torch.tensor(training.whole(v)) for k, v in module.model.state_dict().items()})
    assert_saved_as(plain, root / "injected")


def fused(root):
    layout = {"fused_loss": True}
    fitted(module := Module(adapter=lora(modules_to_save=["lm_head"])), layout)
    expected = module.plain()(**BATCH).loss
    output = module.model.merge_and_unload()(**{key: value.to(module.device) for key, value in BATCH.items()})
    assert output.logits is None
    torch.testing.assert_close(output.loss.cpu(), expected)


def checkpoint_after_merging(root):
    trainer = fitted(module := Module(adapter=lora()))
    merged = module.model.merge_and_unload()
    merged.save_pretrained(root / "saved")
    trainer.save_checkpoint(root / "wrapped.ckpt")
    module.model = merged
    trainer.save_checkpoint(root / "bare.ckpt")


@pytest.mark.slow
def test_a_checkpoint_of_a_merged_model_is_exported_as_a_whole_model(tmp_path):
    ranks.run(2, checkpoint_after_merging, tmp_path)
    for name in ("wrapped", "bare"):
        export(tmp_path / f"{name}.ckpt", tmp_path / name)
        torch.testing.assert_close(tensors_in(tmp_path / name), tensors_in(tmp_path / "saved"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", [injected, fused])
def test_an_adapter_of_transformers_own_is_saved_and_a_merged_head_keeps_its_fused_loss(tmp_path, case):
    ranks.run(2, case, tmp_path)


def save_and_merge(root, layout):
    torch.compile = partial(torch.compile, backend="aot_eager")  # which traces and guards, but writes no code
    save_after_fit(root / "model", layout, vocab_size=97, intermediate_size=52)
    merge_and_go_on(root / "merged", layout, lora(), intermediate_size=52)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "layout"),
    [(1, {}), (3, {}), (4, TP), (4, {"replicate_size": 2}), (2, TP | {"compile": True})],
    ids=["one", "uneven", "dp-tp", "hsdp", "compile"],
)
def test_any_number_of_ranks_saves_and_merges(tmp_path, size, layout):
    ranks.run(size, save_and_merge, tmp_path, layout)
