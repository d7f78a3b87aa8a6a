"""Train through the Trainer on every rank, and compare with one plain process. Call these on a rank."""

import os
from functools import partial

import torch
from lightning import LightningModule
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, default_collate

from lightning_safety import FSDP2SafeStrategy
from tests.support import models, ranks

SGD = partial(torch.optim.SGD, lr=0.1)  # Adam would hide a gradient of the wrong size


def model_loss(model, batch):
    return model(**batch, use_cache=False).loss


class Task(LightningModule):
    """What a user would write, with the parts that tests vary passed in."""

    def __init__(self, model, step=model_loss, optimizer=SGD):
        super().__init__()
        self.model, self.step, self.make_optimizer = model, step, optimizer

    def training_step(self, batch):
        return self.step(self.model, batch)

    def configure_optimizers(self):
        return self.make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])


def data_ranks(options):
    """This rank's index among the data-parallel ranks, and their number."""
    group_size = options.get("tensor_parallel_size", 1) * options.get("context_parallel_size", 1)
    return int(os.environ["RANK"]) // group_size, int(os.environ["WORLD_SIZE"]) // group_size


def loader(batches):
    return DataLoader(batches, batch_size=None)


def trainer(options=None, **settings):
    """A Trainer with our strategy, for loaders that are already split by rank."""
    strategy = FSDP2SafeStrategy(**(options or {}))
    return ranks.trainer(strategy=strategy, **({"max_epochs": 1, "use_distributed_sampler": False} | settings))


def whole_weights(model):
    def whole(tensor):
        return (
            tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor
        ).cpu()

    return {name: whole(parameter.detach()).clone() for name, parameter in model.named_parameters()}


def assert_same_update(before, got, expected, tolerance):
    updates = {name: (expected[name] - before[name]).norm() for name in expected}
    floor = max(updates.values()) / 1000
    assert floor > 0, "the reference did not train"
    for name, update in updates.items():
        error = (got[name] - expected[name]).norm() / (update + floor)
        assert error < tolerance, f"{name} is off by {error:.1e} of its update"


def assert_parity(
    options=None,
    *,
    build=models.model,
    rows=None,
    step=model_loss,
    optimizer=SGD,
    task=Task,
    micro_batch=2,
    mean_of_means=False,
    tolerance=1e-3,
    **settings,
):
    """Train on ``rows``, by default two optimizer steps' worth, and return the trained module.

    The reference takes each step's rows as one batch or, with ``mean_of_means``, averages its micro-batches' losses.
    """
    index, count = data_ranks(options or {})
    window = count * settings.get("accumulate_grad_batches", 1)
    rows = rows or models.rows(2 * window * micro_batch)
    batches = [rows[start : start + micro_batch] for start in range(0, len(rows), micro_batch)]

    module = task(build(), step, optimizer)
    trainer(options, **settings).fit(module, loader([default_collate(batch) for batch in batches[index::count]]))

    plain = build().float()
    before, plain_optimizer = whole_weights(plain), Task(plain, step, optimizer).configure_optimizers()
    for start in range(0, len(batches), window):
        parts = batches[start : start + window]
        plain_optimizer.zero_grad()
        for together in parts if mean_of_means else [[row for part in parts for row in part]]:
            result = step(plain, default_collate(models.unpacked(together)))
            ((result["loss"] if isinstance(result, dict) else result) / (window if mean_of_means else 1)).backward()
        if limit := settings.get("gradient_clip_val"):
            by_value = settings.get("gradient_clip_algorithm") == "value"
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(plain.parameters(), limit)
        plain_optimizer.step()
    assert_same_update(before, whole_weights(module.model), whole_weights(plain), tolerance)
    return module
