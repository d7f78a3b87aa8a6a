"""Checkpoints that must not be loaded, and what else a checkpoint may hold."""

import json
import pickle
import shutil
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning import Callback, Trainer

from lightning_safety.checkpoint.storage.manifest import fingerprint
from tests.support import models, ranks, training


def save_one_step(path):
    trainer = training.trainer(max_steps=1)
    trainer.fit(training.Module(), training.loader())
    trainer.save_checkpoint(path)
    return training.state(trainer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.ckpt"
    return path, ranks.run(2, save_one_step, path)[0]


def largest(path):
    return max(path.glob("*/*.distcp"), key=lambda file: file.stat().st_size)


def edit_manifest(path, **fields):
    file = path / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_files(path, entries):
    files = json.loads((path / "checkpoint.json").read_text())["files"] | entries
    edit_manifest(path, files={name: entry for name, entry in files.items() if entry is not None})


def flip_a_bit(path):
    content = bytearray(largest(path).read_bytes())
    content[len(content) // 2] ^= 1
    largest(path).write_bytes(content)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def plant_a_call(path):
    (index,) = path.glob("*/.metadata")
    index.write_bytes(pickle.dumps(Touches(path.parent / "touched")))
    edit_files(path, {".metadata": fingerprint(index)})


class Scripted(torch.nn.Module):
    """TorchScript runs ``__setstate__`` when it loads an archive."""

    @torch.jit.export
    def __getstate__(self) -> bool:
        return True

    @torch.jit.export
    def __setstate__(self, state: bool) -> None:
        self.training = state
        raise RuntimeError("The checkpoint's code ran.")


def plant_a_script(path):
    (file,) = path.glob("*/rank-0.pkl")
    archive = torch.jit.script(Scripted()).save_to_buffer()
    (path.parent / "script.ckpt").write_bytes(archive)
    file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()) | {"callbacks": archive}))
    edit_files(path, {file.name: fingerprint(file)})


DAMAGE = {
    r"distcp has 100 bytes": lambda path: largest(path).write_bytes(largest(path).read_bytes()[:100]),
    r"distcp does not match its checksum": flip_a_bit,
    r"distcp is missing": lambda path: largest(path).unlink(),
    r"checkpoint.json is missing": lambda path: (path / "checkpoint.json").unlink(),
    r"checkpoint.json cannot be read": lambda path: (path / "checkpoint.json").write_text('{"version": 1'),
    r"files is of the wrong type": lambda path: edit_manifest(path, files=[]),
    r"it counts 0 ranks": lambda path: edit_manifest(path, ranks=0),
    r"lacks the size and checksum of rank-0.pkl": lambda path: edit_files(path, {"rank-0.pkl": {}}),
    r"lacks the size and checksum of __1.*distcp": lambda path: edit_files(path, {"__1_0_0.distcp": None}),
    r"format version 3.*Upgrade": lambda path: edit_manifest(path, version=3, novelty=True),
    r"could run code": plant_a_call,
    r"__torch__.*Scripted.*could run code": plant_a_script,
}


def refusal(path, module, match):
    before = {name: training.whole(tensor) for name, tensor in module.state_dict().items()}
    with pytest.raises(ValueError, match=match) as refused:
        training.trainer(max_steps=2).fit(module, training.loader(), ckpt_path=path)
    after = {name: training.whole(tensor) for name, tensor in module.state_dict().items()}
    assert not training.differences(before, after)
    return str(refused.value)


def resume_damaged(root):
    refusal(root / "script.ckpt", training.Module(), "could run code")
    return [refusal(root / str(number), training.Module(), match) for number, match in enumerate(DAMAGE)]


def test_a_damaged_or_newer_checkpoint_is_one_error_on_all_ranks_and_no_weight_is_touched(saved, tmp_path):
    for number, damage in enumerate(DAMAGE.values()):
        damage(shutil.copytree(saved[0], tmp_path / str(number)))
    first, second = ranks.run(2, resume_damaged, tmp_path)
    assert first == second
    assert not (tmp_path / "touched").exists()


def resume_into_other_models(path, state):
    refusal(path, training.Module(intermediate_size=64), r"another model: .*gate_proj.weight is \(48, 32\) there")
    refusal(path, training.Module(num_hidden_layers=3), "another model: it lacks model.model.layers.2")
    refusal(path, training.Module(num_hidden_layers=1), "another model: the model lacks model.model.layers.1")

    frozen = training.Module()
    frozen.model.lm_head.requires_grad_(False)
    with pytest.raises(ValueError, match=r"differ in their parameters: model\.lm_head\.weight"):
        training.trainer(max_steps=2).fit(frozen, training.loader(), ckpt_path=path)

    deeper = training.Module(seed=1, num_hidden_layers=3)
    deeper.strict_loading, deeper.predict_step = False, lambda batch: 0
    trainer = training.trainer()
    trainer.predict(deeper, training.loader(2), ckpt_path=path)
    assert all(
        "layers.2" in name or "/" in name or name == "lr"
        for name in training.differences(state, training.state(trainer))
    )


def test_a_checkpoint_of_another_model_is_refused_unless_loading_is_lenient(saved):
    ranks.run(2, resume_into_other_models, *saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_itself_reads_the_tensors(saved):
    path, state = saved
    tensors = {"state_dict/model.lm_head.weight": torch.empty(96, 32)}
    dcp.load(tensors, checkpoint_id=next(path.glob("data-*")))
    assert np.array_equal(tensors["state_dict/model.lm_head.weight"], state["model.lm_head.weight"])


class Settings:
    pass


class Stateful(Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Averaging(training.Module):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters("settings", logger=False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = [2 * self.model.lm_head.weight.detach()]

    def on_load_checkpoint(self, checkpoint):
        self.average = checkpoint["average"][0]


def round_trip(path, state):
    trainer = training.trainer(Stateful(state), max_steps=1)
    trainer.fit(Averaging(Settings()), training.loader())
    trainer.save_checkpoint(path)
    callback, module = Stateful(), Averaging(Settings())
    training.trainer(callback, max_steps=1).fit(module, training.loader(), ckpt_path=path)
    assert np.array_equal(
        training.whole(module.average - module.model.lm_head.weight), training.whole(module.model.lm_head.weight)
    )
    return callback.state


def keep_odd_state(path):
    own = {"path": Path("a"), "recent": deque([training.rank()], 3), "lists": defaultdict(list), "x": np.float32(2)}
    assert round_trip(path, own) == own
    with pytest.raises(ValueError, match=r"'callbacks'.*Settings.*add_safe_globals"):
        round_trip(path, {"settings": Settings()})
    with torch.serialization.safe_globals([Settings]):
        assert isinstance(round_trip(path, {"settings": Settings()})["settings"], Settings)


def test_each_rank_gets_back_its_own_plain_state_and_sharded_extras_but_no_unknown_class(tmp_path):
    ranks.run(2, keep_odd_state, tmp_path / "run.ckpt")


class GivenItsModel(training.Module):
    def __init__(self, model, rate):
        super().__init__()
        self.save_hyperparameters()
        self.model = model

    def on_train_start(self):
        self.hparams.schedule = lambda step: 1

    def on_load_checkpoint(self, checkpoint):
        self.stored = checkpoint["hyper_parameters"]


def save_odd_hyperparameters(path):
    trainer = training.trainer(max_steps=1)
    trainer.fit(GivenItsModel(models.model(), 0.1), training.loader())
    for _ in range(2):
        trainer.save_checkpoint(path)
    module = GivenItsModel(models.model(), 0.2)
    training.trainer(max_steps=1).fit(module, training.loader(), ckpt_path=path)
    return module.stored


def test_hyperparameters_that_are_modules_or_do_not_pickle_are_left_out_and_named_once(tmp_path):
    (outcome,) = ranks.launch(1, save_odd_hyperparameters, tmp_path / "run.ckpt")
    assert outcome.value == {"rate": 0.1}, outcome.output
    assert outcome.output.count("do not pickle: model, schedule\n") == 1


def save_before_step_one(path):
    class Early(Callback):
        def on_train_start(self, trainer, _):
            trainer.save_checkpoint(path)

    def run(*callbacks, ckpt_path=None):
        trainer = training.trainer(*callbacks, max_steps=2)
        trainer.fit(training.Module(), training.loader(), ckpt_path=ckpt_path)
        return training.state(trainer)

    plain = run()
    return training.differences(plain, run(Early())) + training.differences(plain, run(ckpt_path=path))


def test_a_save_before_step_one_leaves_adams_counter_alone(tmp_path):
    assert ranks.run(1, save_before_step_one, tmp_path / "run.ckpt") == [[]]


def resume_from_a_file(path):
    trainer = training.trainer(max_steps=1, layout={"tensor_parallel_size": 2})
    trainer.fit(training.Module(seed=1), training.loader(), ckpt_path=path)
    state = training.state(trainer)
    trainer.fit_loop.epoch_loop.max_steps = 2
    trainer.fit(trainer.lightning_module, training.loader())
    return state, trainer.global_step


def test_the_single_file_of_another_strategy_is_resumed_with_its_optimizer(tmp_path):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=1, **quiet)
    trainer.fit(training.Module(), training.loader())
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    state, step = ranks.run(2, resume_from_a_file, tmp_path / "plain.ckpt")[0]
    assert not training.differences(training.state(trainer), state)
    assert step == 2
