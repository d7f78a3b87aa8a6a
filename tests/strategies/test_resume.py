"""A run that is stopped and resumed, against the same run unbroken."""

import random

import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import models, ranks, training

DROPOUT = {"attention_dropout": 0.3}

pytestmark = pytest.mark.slow


def unbroken_and_resumed(folder, layout, options):
    def run(seed, steps, path=None):
        seed_everything(seed)
        module, losses = training.Module(seed=seed, **DROPOUT), training.LossSum()
        saver = ModelCheckpoint(folder, save_last=True)
        trainer = training.trainer(
            losses, *[saver] * (steps < 8 or bool(path)), layout=layout, max_steps=steps, **options
        )
        trainer.fit(
            module, training.loader(count=6 * trainer.distributed_sampler_kwargs["num_replicas"]), ckpt_path=path
        )
        return training.state(trainer), module.seen, (losses.total, trainer.precision_plugin.state_dict())

    wanted, first, second = run(0, 8), run(0, 4), run(1, 8, "last")
    assert training.differences(wanted[0], first[0])
    assert not training.differences(wanted[0], second[0])
    assert first[1] + second[1] == wanted[1]
    assert second[2] == wanted[2]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param({}, {}, id="dp"),
        pytest.param({"tensor_parallel_size": 2, "sequence_parallel": True}, {}, id="tp"),
        pytest.param({"cpu_offload": True, "async_checkpoint": True}, {"precision": "16-mixed"}, id="offload-fp16"),
    ],
)
def test_a_run_stopped_in_mid_epoch_ends_bit_for_bit_as_an_unbroken_one(tmp_path, layout, options):
    ranks.run(2, unbroken_and_resumed, tmp_path, layout, options)


def save_or_resume(path, layout, batch_size, resume):
    module = training.Module(seed=resume, tie_word_embeddings=True, vocab_size=97)
    states = []

    class Look(Callback):
        def on_train_start(self, trainer, _):
            states.append(training.state(trainer))

    trainer = training.trainer(Look(), layout=layout, max_epochs=1, max_steps=-1 if resume else 2)
    trainer.fit(module, training.loader(8, batch_size), ckpt_path=path if resume else None)
    if not resume:
        trainer.save_checkpoint(path)
    return states[0] if resume else training.state(trainer), [row for batch in module.seen for row in batch]


def test_a_checkpoint_of_tp_2_and_cp_2_resumes_under_dp_2_and_on_one_rank(tmp_path):
    path, layout = tmp_path / "run.ckpt", {"tensor_parallel_size": 2, "context_parallel_size": 2}
    saved, seen = ranks.run(4, save_or_resume, path, layout, 2, resume=False)[0]
    assert any(name.endswith("exp_avg_sq") for name in saved)
    for size in (2, 1):
        results = ranks.run(size, save_or_resume, path, {}, 1, resume=True)
        assert not training.differences(saved, results[0][0])
        rest = [row for _, rows in results for row in rows]
        assert sorted(seen + rest) == sorted(row["input_ids"].tolist() for row in models.rows(8))


class Small(training.LightningModule):
    """Cheap enough to resume from every hook of a run. It validates, and has both kinds of plateau scheduler."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
        self.events = []

    def training_step(self, batch, index):
        self.events.append((self.current_epoch, index, self.global_step, batch.tolist()))
        return self.layers(batch).square().mean() * (random.random() + np.random.rand())

    def validation_step(self, batch):
        self.log("score", self.global_step + torch.rand(()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        schedulers = torch.optim.lr_scheduler
        plateaus = [
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0), "interval": interval}
            | {"monitor": "score", "strict": False}
            for interval in ("step", "epoch")
        ]
        return [optimizer], [*plateaus, schedulers.ExponentialLR(optimizer, 0.8)]


class Augmented(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Rows(Augmented):
    def __getitem__(self, index):
        return torch.tensor([index, 1.0])


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, 1.0]) for index in torch.randperm(5))


class Cursor:
    """A loader without a length that can only be resumed by its own state: no epoch repeats another."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given % 6 < 5:
            self.given += 1
            yield torch.tensor([[self.given / 10, 1.0]])
        self.given += 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), shuffle=True),
    "workers": lambda: DataLoader(Augmented(), shuffle=True, num_workers=1),
    "weighted": lambda: DataLoader(Augmented(), sampler=WeightedRandomSampler([1] * 5, 5, generator=own_generator())),
    "stream": lambda: DataLoader(Stream()),
    "torchdata": lambda: StatefulDataLoader(Augmented(), shuffle=True),
    "torchdata-workers": lambda: StatefulDataLoader(Rows(), shuffle=True, num_workers=1, persistent_workers=True),
    "cursor": Cursor,
}


def own_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


def resume_from_everywhere(folder, loader, hooks, accumulate):
    paths = []

    def save(_, trainer, *__):
        if not trainer.sanity_checking and trainer.current_epoch < 2 and trainer.global_step:
            paths.append(folder / f"{len(paths)}.ckpt")
            trainer.save_checkpoint(paths[-1])

    def run(seed, *callbacks, path=None):
        seed_everything(seed)
        module = Small()
        trainer = training.trainer(*callbacks, max_epochs=3, accumulate_grad_batches=accumulate, val_check_interval=2)
        trainer.fit(module, LOADERS[loader](), DataLoader(range(1)), ckpt_path=path)
        return training.state(trainer), module.events

    wanted, events = run(0)
    saving, _ = run(0, type("Saver", (Callback,), dict.fromkeys(hooks, save))())
    assert not training.differences(wanted, saving), "saving changed the run"
    for path in paths:
        resumed, rest = run(1, path=path)
        assert rest == events[-len(rest) :], (path, rest[0], events[-len(rest)])
        assert not training.differences(wanted, resumed), path
    return len(paths)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_checkpoint_from_any_hook_resumes_bit_for_bit(tmp_path, accumulate):
    hooks = ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_validation_end"]
    assert (
        ranks.run(1, resume_from_everywhere, tmp_path, "shuffled", [*hooks, "on_train_epoch_end"], accumulate)[0] > 20
    )


@pytest.mark.parametrize("loader", [name for name in LOADERS if name != "shuffled"])
def test_each_kind_of_loader_goes_on_from_its_next_batch(tmp_path, loader):
    assert (
        ranks.run(1, resume_from_everywhere, tmp_path, loader, ["on_train_batch_end", "on_train_epoch_end"], 2)[0] > 10
    )


def count_reads_of_a_resume(path):
    class Counted(Augmented):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    trainer = training.trainer(max_steps=3)
    trainer.fit(Small(), StatefulDataLoader(Counted(), shuffle=True))
    trainer.save_checkpoint(path)
    training.trainer(max_epochs=1).fit(Small(), StatefulDataLoader(data := Counted(), shuffle=True), ckpt_path=path)
    return data.reads


def test_a_stateful_loader_does_not_read_again_what_is_done(tmp_path):
    assert ranks.run(1, count_reads_of_a_resume, tmp_path / "run.ckpt") == [2]


def stop_early_and_resume(path):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 7

    class WithoutPlateaus(Small):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            steps = self.trainer.estimated_stepping_batches  # which sets the loader up before the checkpoint is read
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def run(*callbacks, path=None):
        seed_everything(0)
        trainer = training.trainer(*callbacks, max_epochs=3)
        trainer.fit(WithoutPlateaus(), LOADERS["torchdata"](), DataLoader(range(1)), ckpt_path=path)
        return trainer

    run(Stop()).save_checkpoint(path)
    resumed, wanted = run(path=path), run()
    assert resumed.global_step == 15
    return training.differences(training.state(wanted), training.state(resumed))


def test_the_extra_validation_of_an_early_stop_leaves_no_trace_in_the_resumed_run(tmp_path):
    assert ranks.run(1, stop_early_and_resume, tmp_path / "run.ckpt") == [[]]


def resume_with_reloads(folder):
    class Curriculum(Small):
        def train_dataloader(self):
            return DataLoader(torch.arange(4.0).view(2, 2) + self.current_epoch, shuffle=True)

    def save(_, trainer, *__):
        if trainer.current_epoch in (1, 2):
            trainer.save_checkpoint(folder / f"{len(list(folder.iterdir()))}.ckpt")

    def run(seed, *callbacks, path=None):
        seed_everything(0)  # which Lightning gives to the sampler of each new loader
        torch.manual_seed(seed)
        trainer = training.trainer(*callbacks, max_epochs=5, reload_dataloaders_every_n_epochs=2)
        trainer.fit(module := Curriculum(), ckpt_path=path)
        return training.state(trainer), module.events

    hooks = ["on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"]
    wanted, events = run(0, type("Saver", (Callback,), dict.fromkeys(hooks, save))())
    for path in sorted(folder.iterdir()):
        resumed, rest = run(1, path=path)
        assert rest == events[-len(rest) :], path
        assert not training.differences(wanted, resumed), path


def test_loaders_are_reloaded_in_the_epochs_of_the_unbroken_run(tmp_path):
    ranks.run(1, resume_with_reloads, tmp_path)
    assert len(list(tmp_path.iterdir())) == 8


class Normalised(training.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))

    def on_train_start(self):
        self.at_start = self.layers[0].running_mean.tolist()

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_normalised(steps, *callbacks, path=None, **layout):
    trainer = training.trainer(*callbacks, layout=layout, max_steps=steps, use_distributed_sampler=False)
    trainer.fit(Normalised(), DataLoader(torch.arange(16.0).view(8, 2) + 100 * training.rank(), 2), ckpt_path=path)
    return trainer


def resume_own_buffers(root):
    saver = ModelCheckpoint(root, "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken, resumed = fit_normalised(3, saver, async_checkpoint=True), fit_normalised(3, path=root / "step=2.ckpt")
    assert not training.differences(training.state(unbroken), training.state(resumed))
    return resumed.lightning_module.at_start


def buffers_at_start(root):
    return fit_normalised(3, path=root / "step=2.ckpt").lightning_module.at_start


def test_each_rank_resumes_with_its_own_buffers_and_a_new_rank_with_those_of_an_old_one(tmp_path):
    first, second = ranks.run(2, resume_own_buffers, tmp_path)
    assert first != second
    assert ranks.run(3, buffers_at_start, tmp_path) == [first, second, first]


class Backboned(training.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.head(self.backbone(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.1)


def finetune(path):
    def run(strategy, epochs, path=None):
        trainer = ranks.trainer(strategy=strategy, callbacks=[BackboneFinetuning(1)], max_epochs=epochs)
        trainer.fit(Backboned(), DataLoader(torch.ones(2, 2)), ckpt_path=path)
        return trainer

    run("fsdp2_safe", 2).save_checkpoint(path)
    return training.state(run("fsdp2_safe", 3, path)), training.state(run("auto", 3))


def test_a_backbone_that_a_callback_has_unfrozen_goes_on_training_as_in_a_plain_run(tmp_path):
    ((resumed, plain),) = ranks.run(1, finetune, tmp_path / "run.ckpt")
    assert resumed.keys() == plain.keys() > {"backbone.weight/exp_avg"}
    for name in plain:
        np.testing.assert_allclose(resumed[name], plain[name], rtol=1e-5, err_msg=name)
