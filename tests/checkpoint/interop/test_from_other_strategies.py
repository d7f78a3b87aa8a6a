"""Checkpoints that Lightning's own strategies wrote, resumed under ours."""

import shutil
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_safety.compat.torch.sharding.fsdp import ensure_mean
from tests.checkpoint.interop import runs
from tests.checkpoint.test_load import Touches
from tests.support import ranks, training
from tests.support.layouts import OFFLOAD, TP

UNBROKEN = runs.shuffled(0) + runs.shuffled(1)


class Parallel(runs.Learner):
    def configure_model(self):
        ensure_mean(self.device_mesh["data_parallel"])  # or torch 2.7 would sum the gradients on CPUs
        for block in self.model.blocks:
            if self.device_mesh["tensor_parallel"].size() > 1:
                styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                is_trained = block.up.weight.requires_grad
                parallelize_module(block, self.device_mesh["tensor_parallel"], styles)
                block.up.weight.requires_grad_(is_trained)  # torch 2.7 has just thawed it
            fully_shard(block, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


class FSDPOnAnyDevice(FSDPStrategy):
    """The Trainer refuses a CPU for the class itself, and torch takes one only if it is named."""

    def _setup_model(self, model):
        stock = FullyShardedDataParallel.__init__

        def init(self, *args, **kwargs):
            stock(self, *args, **kwargs | {"device_id": torch.device(ranks.DEVICE)})

        with patch.object(FullyShardedDataParallel, "__init__", init):
            return super()._setup_model(model)

    def lightning_module_state_dict(self):
        with copied_not_offloaded("torch.distributed.fsdp.FullStateDictConfig"):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer):
        with copied_not_offloaded("torch.distributed.fsdp.api.FullOptimStateDictConfig"):
            return super().optimizer_state(optimizer)


def copied_not_offloaded(config):
    """To offload a gathered tensor that is on the CPU already, torch does not copy it, and then reuses its memory."""
    stock = getattr(torch.distributed.fsdp, config.rpartition(".")[2])
    return patch(config, lambda **_: stock(offload_to_cpu=False, rank0_only=False))


def model_parallel(tensor_parallel_size=1, **options):
    data_ranks = torch.distributed.get_world_size() // tensor_parallel_size if tensor_parallel_size > 1 else 2
    return ModelParallelStrategy(data_ranks, tensor_parallel_size, **options), Parallel, data_ranks


def fsdp(**options):
    return FSDPOnAnyDevice(auto_wrap_policy={runs.Block}, **options), runs.Learner, 2


WRITERS = {
    "model parallel": model_parallel,
    "model parallel, one file": lambda: model_parallel(save_distributed_checkpoint=False),
    "fsdp": lambda: fsdp(state_dict_type="sharded"),
    "fsdp, one file": fsdp,
    "ddp": lambda: ("ddp", runs.Learner, 2),
}


def write(writer, folder, steps, every=1, **arguments):
    strategy, kind, data_ranks = writer
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1, save_last=True)
    trainer = runs.trainer(strategy, runs.Counter(), saver, max_steps=steps)
    trainer.fit(kind(**arguments), runs.loader(data_ranks))
    return trainer


def resume(path, layout, *callbacks, **arguments):
    module, counter = runs.Learner(seed=1, **arguments), runs.Counter()
    trainer = runs.trainer(runs.ours(**layout), counter, *callbacks, max_steps=7)
    trainer.fit(module, runs.loader(trainer.world_size // layout.get("tensor_parallel_size", 1)), ckpt_path=path)
    runs.assert_same_weights(module, runs.reference(UNBROKEN[:28], **arguments))
    assert (counter.batches, trainer.global_step) == (7, 7)
    return module


def write_and_resume(folder, writers, layouts, every, names, groups):
    for name in writers:
        write(WRITERS[name](), folder / name, 5, every, groups=groups).save_checkpoint(folder / name / "after.ckpt")
        for layout in layouts:
            for checkpoint in names:
                print(name, layout, checkpoint)  # shown if it fails
                resume(folder / name / f"{checkpoint}.ckpt", layout, groups=groups)


def test_a_file_and_a_folder_each_go_on_as_an_unbroken_plain_run(tmp_path):
    ranks.run(2, write_and_resume, tmp_path, ["model parallel, one file", "fsdp"], [TP], 0, ["after"], "two_groups")


@pytest.mark.slow
@pytest.mark.parametrize("groups", ["two_groups", "backwards"])
def test_every_kind_does_in_any_layout_and_from_any_point_of_an_epoch(tmp_path, groups):
    ranks.run(
        2, write_and_resume, tmp_path, list(WRITERS), [{}, TP | OFFLOAD], 2, ["step=2", "step=4", "after"], groups
    )


class Validated(runs.Learner):
    def validation_step(self, rows):
        self.loss(rows)

    def val_dataloader(self):
        return runs.loader(2)


def resume_from_the_end_of_an_epoch(folder):
    moments = {
        "last batch": {"every_n_train_steps": 4},
        "validation": {"save_on_train_epoch_end": False},
        "epoch": {"save_on_train_epoch_end": True},
    }
    for name, moment in moments.items():
        runs.trainer("ddp", ModelCheckpoint(folder, name, **moment), max_epochs=1).fit(Validated(), runs.loader(2))
        for limit in ({"max_steps": 8}, {"max_epochs": 2}):
            print(name, limit)  # shown if it fails
            trainer = runs.trainer(runs.ours(), **limit)
            trainer.fit(module := Validated(seed=1), runs.loader(2), ckpt_path=folder / f"{name}.ckpt")
            runs.assert_same_weights(module, runs.reference(UNBROKEN))


@pytest.mark.slow
def test_a_finished_epoch_is_followed_by_the_next(tmp_path):
    ranks.run(2, resume_from_the_end_of_an_epoch, tmp_path)


def write_in_two_dimensions(folder):
    runs.trainer(runs.ours(), max_steps=1).fit(runs.Learner(), runs.loader(4))  # which makes the process group
    write(model_parallel(2), folder, 2)
    for layout in (TP, {"replicate_size": 2}):
        resume(folder / "last.ckpt", layout)


@pytest.mark.slow
def test_shards_that_are_cut_twice_are_put_together(tmp_path):
    ranks.run(4, write_in_two_dimensions, tmp_path)


def write_wrapped_and_resume(path):
    module = runs.Learner()
    module.model.blocks[1] = torch.compile(module.model.blocks[1], backend="eager")
    trainer = runs.trainer("ddp", runs.Counter(), max_steps=2)
    trainer.fit(module, runs.loader(2))
    trainer.save_checkpoint(path)
    assert any("_orig_mod" in name for name in torch.load(path)["state_dict"])
    resume(path, {})


@pytest.mark.slow
def test_the_names_that_compiling_added_are_dropped(tmp_path):
    ranks.run(2, write_wrapped_and_resume, tmp_path / "compiled.ckpt")


def carry_on_in_the_folder(folder):
    write(model_parallel(), folder, 3)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True)
    assert len(resume("last", {}, saver).seen) == 4 * runs.BATCH // 2
    assert not (folder / "last.ckpt" / "meta.pt").exists()
    runs.assert_same_weights(runs.Learner.load_from_checkpoint(folder / "last.ckpt"), runs.reference(UNBROKEN[:28]))

    tester = runs.trainer(runs.ours())
    (found,) = tester.test(runs.Learner(seed=1), runs.loader(2), ckpt_path=folder / "step=2.ckpt", verbose=False)
    assert found["loss"] == pytest.approx(runs.reference(UNBROKEN[:8]).loss(torch.arange(runs.ROWS)).item(), 1e-5)


def test_last_is_found_among_them_and_they_can_be_tested(tmp_path):
    ranks.run(2, carry_on_in_the_folder, tmp_path)


def change_rest(path, **entries):
    torch.save(torch.load(path / "meta.pt") | entries, path / "meta.pt")


def deepspeed_folder(path):
    shutil.rmtree(path)
    (path / "checkpoint").mkdir(parents=True)
    (path / "checkpoint" / "zero_pp_rank_0_mp_rank_00_model_states.pt").touch()


FAULTS = {
    "distcp has 9 bytes": lambda path: (path / "__1_0.distcp").write_bytes(b"cut short"),
    "distcp is missing": lambda path: (path / "__1_0.distcp").unlink(),
    ".metadata is missing": lambda path: (path / ".metadata").unlink(),
    "meta.pt is cut short": lambda path: (path / "meta.pt").write_bytes(b""),
    "'callbacks'.*could run code": lambda path: change_rest(path, callbacks=Touches(path.parent / "touched")),
    "DeepSpeed.*convert_zero_checkpoint_to_fp32_state_dict": deepspeed_folder,
}


def refuse(folder):
    write(model_parallel(), folder, 1)
    good = folder / "last.ckpt"

    def copy(name, change):
        if training.rank() == 0:
            change(shutil.copytree(good, folder / name))
        torch.distributed.barrier()
        return folder / name

    def assert_refused(path, message, **arguments):
        module = runs.Learner(seed=1, **arguments)
        with pytest.raises(ValueError, match=message):
            runs.trainer(runs.ours(), max_steps=2).fit(module, runs.loader(2), ckpt_path=path)
        return module

    for number, (message, damage) in enumerate(FAULTS.items()):
        runs.assert_same_weights(assert_refused(copy(str(number), damage), message), runs.Learner(seed=1))
    shard = distribute_tensor(torch.ones(4), init_device_mesh(ranks.DEVICE, (2,)), [Shard(0)])
    assert_refused(copy("shard", lambda path: change_rest(path, average=shard)), "'average'.*only rank 0's part")
    assert_refused(good, "of another model", width=4)
    assert_refused(good, r"differ in their parameters.*blocks\.0", groups="backwards")
    odd = {"hyper_parameters": {"odd": Touches(folder / "touched")}, "own": [np.ones(2), {1}, b"", defaultdict(int)]}
    resume(copy("odd", lambda path: change_rest(path, **odd)), {})
    assert not (folder / "touched").exists()


def test_what_cannot_be_resumed_is_named_and_no_code_of_it_runs(tmp_path):
    ranks.run(2, refuse, tmp_path)


class Average(Callback):
    def on_fit_start(self, trainer, module):
        self.sums = {name: torch.zeros_like(weight) for name, weight in module.state_dict().items()}
        self.load_state_dict(getattr(self, "loaded", {}))

    def on_train_batch_end(self, trainer, module, *_):
        for name, weight in module.state_dict().items():
            self.sums[name] += weight

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.loaded = state  # under ddp, this comes before on_fit_start
        for name in state if hasattr(self, "sums") else ():
            self.sums[name].copy_(state[name])


def hand_an_average_back_and_forth(folder):
    path = None
    for steps, strategy in enumerate(["ddp", runs.ours(), "ddp"], 1):
        trainer = runs.trainer(strategy, average := Average(), max_steps=steps)
        trainer.fit(runs.Learner(), runs.loader(2), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{steps}.ckpt")
    along_the_way = [runs.reference(UNBROKEN[: steps * runs.BATCH]).state_dict() for steps in (1, 2, 3)]
    for name, total in average.sums.items():
        torch.testing.assert_close(total.cpu(), sum(weights[name] for weights in along_the_way))


def hand_the_loss_scale_back_and_forth(folder):
    scale, path = 64.0, None
    for steps, strategy in enumerate(["ddp", runs.ours(), "ddp"], 1):
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=scale if path is None else 1.0, growth_interval=1)
        trainer = runs.trainer(strategy, max_steps=steps, plugins=MixedPrecision("16-mixed", ranks.DEVICE, scaler))
        trainer.fit(runs.Learner(), runs.loader(2), ckpt_path=path)
        assert scaler.get_scale() == scale * 2**steps
        trainer.save_checkpoint(path := folder / f"{steps}.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("handing", [hand_the_loss_scale_back_and_forth, hand_an_average_back_and_forth])
def test_the_loss_scale_and_a_callbacks_copy_of_the_weights_are_carried_over_in_both_directions(tmp_path, handing):
    ranks.run(2, handing, tmp_path)
