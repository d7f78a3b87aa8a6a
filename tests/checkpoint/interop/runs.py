"""One small run that any strategy can train, and that goes wrong if a resume loses or mixes up anything."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_safety import FSDP2SafeStrategy
from tests.support import ranks, training

ROWS, BATCH = 16, 4  # the global batch, so an epoch has four steps
PLAN = {"up": "colwise", "down": "rowwise"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)  # one shape, so a mix-up would load

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Net(nn.Module):
    def __init__(self, width, seed):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.embedding, self.head = nn.Embedding(ROWS + 1, width), nn.Linear(width, ROWS + 1, bias=False)
            self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def two_groups(parameters):
    """With a frozen weight, so that no parameter has the same number in the optimizer and in the module."""
    trained = [parameter for _, parameter in parameters if parameter.requires_grad]
    biases = {id(parameter) for name, parameter in parameters if name.endswith("bias")}
    return [
        {"params": [parameter for parameter in trained if id(parameter) not in biases]},
        {"params": [parameter for parameter in trained if id(parameter) in biases], "weight_decay": 0.0},
    ]


def backwards(parameters):
    """All of them, so that the numbers have no gap, but in an order that only the state's own order gives away."""
    values = [parameter for _, parameter in parameters]
    return values[:1] + values[5:] + values[1:5]


def module_class(package=lightning.pytorch):
    class Learner(package.LightningModule):
        def __init__(self, width=8, seed=0, groups="two_groups"):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.seen = Net(width, seed), []
            self.model.blocks[0].up.weight.requires_grad_(groups != "two_groups")

        def loss(self, rows):
            logits = self.model(rows[:, None])[:, 0]
            return logits.square().mean() / 10 - logits.log_softmax(-1).gather(1, rows[:, None] + 1).mean()

        def training_step(self, rows):
            self.seen += rows.tolist()
            return self.loss(rows)

        def test_step(self, rows):
            self.log("loss", self.loss(rows), sync_dist=True)

        def predict_step(self, rows):
            return self.model(rows[:, None])

        def configure_optimizers(self):
            named = [(name.replace("_fsdp_wrapped_module.", ""), value) for name, value in self.named_parameters()]
            optimizer = torch.optim.AdamW(globals()[self.hparams.groups](named), lr=0.02, eps=1e-3, foreach=False)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Learner


Learner = module_class()


class Counter(lightning.Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def loader(data_ranks=1):
    return DataLoader(torch.arange(ROWS), batch_size=BATCH // data_ranks)


def shuffled(epoch):
    """The order in which Lightning deals out the rows to several ranks."""
    sampler = DistributedSampler(range(ROWS), num_replicas=1, rank=0)
    sampler.set_epoch(epoch)
    return list(sampler)


def ours(**layout):
    return FSDP2SafeStrategy(verify=False, **layout | ({"tensor_parallel_plan": PLAN} if layout else {}))


def trainer(strategy="auto", *callbacks, **options):
    options = {"enable_checkpointing": any(hasattr(callback, "dirpath") for callback in callbacks)} | options
    return ranks.trainer(strategy=strategy, callbacks=list(callbacks), **options)


def reference(rows, **arguments):
    """The weights after a plain loop over these rows, without a Trainer."""
    module = Learner(**arguments)
    (optimizer,), (schedule,) = module.configure_optimizers()
    for batch in torch.tensor(rows).split(BATCH):
        module.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
        schedule["scheduler"].step()
    return module


def assert_same_weights(module, expected):
    assert module.state_dict().keys() == expected.state_dict().keys()
    for name, weight in module.state_dict().items():
        np.testing.assert_allclose(training.whole(weight), training.whole(expected.state_dict()[name]), atol=1e-5)
