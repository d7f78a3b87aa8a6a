"""Small runs for the callbacks' tests, under each strategy, and the same training in one plain process."""

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, default_collate

from lightning_safety import FSDP2SafeStrategy
from lightning_safety.compat.torch.sharding.fsdp import ensure_mean
from tests.support import models, ranks

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.1),
    "fused_adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.1, fused=True),
}


class FSDPOnAnyDevice(FSDPStrategy):
    """Lightning allows its ``fsdp`` on GPUs alone, though torch runs it on the CPU when it is given that device."""

    def _setup_model(self, model):
        if ranks.ON_GPU or isinstance(model.model.model.layers[0], FullyShardedDataParallel):
            return super()._setup_model(model)
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def is_block(module, recurse, **_):
    return recurse or type(module).__name__.endswith("DecoderLayer")


# Each layout's ranks, how many of them get different batches, and its strategy.
LAYOUTS = {
    "one_device": (1, 1, lambda: "auto"),
    "ddp": (2, 2, lambda: "ddp"),
    "fsdp": (2, 2, lambda: FSDPOnAnyDevice(auto_wrap_policy=is_block)),
    "model_parallel_dp": (2, 2, lambda: ModelParallelStrategy(2, 1)),
    "model_parallel_tp": (2, 1, lambda: ModelParallelStrategy(1, 2)),
    "safe_dp": (2, 2, lambda: "fsdp2_safe"),
    "safe_tp": (2, 1, lambda: FSDP2SafeStrategy(tensor_parallel_size=2, sequence_parallel=True, verify=False)),
    "safe_cp": (2, 1, lambda: FSDP2SafeStrategy(context_parallel_size=2, verify=False)),
    "safe_dp_tp": (4, 2, lambda: FSDP2SafeStrategy(tensor_parallel_size=2, verify=False)),
}


def on_ranks(layout, function, *args, **kwargs):
    """What ``function(layout, ...)`` returns on each of the layout's ranks."""
    return ranks.run(LAYOUTS[layout][0], function, layout, *args, **kwargs)


class Memo(Logger):
    """Keeps what is logged, by step."""

    name, version = "memo", 0

    def __init__(self):
        super().__init__()
        self.steps = {}

    def log_metrics(self, metrics, step=None):
        self.steps.setdefault(step, {}).update(metrics)

    def log_hyperparams(self, params):
        pass

    def series(self, key):
        return [metrics[key] for metrics in self.steps.values() if key in metrics]


def trainer(layout, callbacks, **options):
    """A Trainer that logs each step to a ``Memo``, and takes the loader's batches as they are."""
    defaults = {"logger": Memo(), "log_every_n_steps": 1, "max_epochs": 1, "use_distributed_sampler": False}
    return ranks.trainer(strategy=LAYOUTS[layout][2](), callbacks=callbacks, **(defaults | options))


class Tuned(L.LightningModule):
    """A tiny Llama. Each of ``batches`` is a list of rows for the whole job, of which a rank takes its share."""

    def __init__(self, batches, optimizer="sgd", scheduled=False):
        super().__init__()
        self.model, self.batches, self.optimizer, self.scheduled = models.model(), batches, optimizer, scheduled
        self.is_split = False

    def configure_model(self):
        if self.device_mesh is None or self.is_split or not isinstance(self.trainer.strategy, ModelParallelStrategy):
            return
        self.is_split, data, tensor = True, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        ensure_mean(data)  # on gloo, torch 2.7 would sum
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in self.model.model.layers:
            parallelize_module(layer.mlp, tensor, plan) if tensor.size() > 1 else fully_shard(layer, mesh=data)
        if data.size() > 1:
            fully_shard(self.model, mesh=data)

    def train_dataloader(self):
        sampling = getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"rank": 0, "num_replicas": 1})
        shares = [batch[sampling["rank"] :: sampling["num_replicas"]] for batch in self.batches]
        return DataLoader(shares, batch_size=None, collate_fn=default_collate)

    def training_step(self, batch, batch_idx):
        return self.model(**batch, use_cache=False).loss

    def configure_optimizers(self):
        # Stock tensor parallelism mixes DTensors and plain tensors, which an optimizer takes only in separate groups.
        kinds = dict.fromkeys(type(parameter) for parameter in self.parameters())
        groups = [{"params": [p for p in self.parameters() if type(p) is kind]} for kind in kinds]
        optimizer = OPTIMIZERS[self.optimizer](groups)
        if not self.scheduled:
            return optimizer
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


def batches(count, kind="right", last=4):
    """Batches of four rows, but for the last."""
    rows = models.rows(4 * (count - 1) + last, kind=kind)
    return [rows[start : start + 4] for start in range(0, len(rows), 4)]


def weights(fitted):
    """The whole weights of a Trainer's module. All ranks call this."""
    module = fitted.model if isinstance(fitted.strategy, FSDPStrategy) else fitted.lightning_module
    whole = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    return {name: tensor.detach().cpu().clone() for name, tensor in whole.items()}


def plain_gradients(job_batches, shares=1):
    """Each step's gradients in one plain process, whose loss is the mean over ``shares`` parts of the batch."""
    model, steps = models.model(), []
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    for batch in job_batches:
        optimizer.zero_grad()
        for share in range(shares):
            (model(**default_collate(batch[share::shares]), use_cache=False).loss / shares).backward()
        steps.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})
        optimizer.step()
    return steps


class Regression(L.LightningModule):
    """A model that knows nothing of tokens. ``before_step(module, batch_idx)`` may disturb it, or scale its loss."""

    def __init__(self, steps, before_step=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.data = [(torch.randn(16, 4), torch.randn(16, 1) + 3) for _ in range(steps)]
        self.before_step = before_step

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=None)

    def training_step(self, batch, batch_idx):
        factor = self.before_step(self, batch_idx) if self.before_step else None
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]) * (1 if factor is None else factor)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)
