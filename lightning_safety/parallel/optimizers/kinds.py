"""What is known of each optimizer: how it is stepped, or why it cannot be."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_safety.compat import torchao
from lightning_safety.compat.torch.decorators import replace_body
from lightning_safety.parallel.optimizers import stepping

_ON_SHARDS = partial(stepping.by_tensor, lambda *_: True)
_ON_WHOLE_TENSORS = partial(stepping.by_tensor, lambda *_: False)

# By package and class. None leaves the step to DTensor.
_STEPS: dict[str, Callable[..., Any] | None] = {
    **dict.fromkeys(["torch.Adam", "torch.AdamW", "torch.SGD"]),
    **dict.fromkeys(["torch.Adadelta", "torch.Adagrad", "torch.Adamax", "torch.ASGD"], _ON_SHARDS),
    **dict.fromkeys(["torch.NAdam", "torch.RAdam", "torch.RMSprop", "torch.Rprop"], _ON_SHARDS),
    **dict.fromkeys(["torch.Adafactor", "transformers.Adafactor", "torch.Muon"], _ON_WHOLE_TENSORS),
    "torch.LBFGS": stepping.all_at_once,
    torchao.ADAM: stepping.by_block,
}
_NOTES: dict[object, str] = {
    _ON_WHOLE_TENSORS: "steps whole tensors, which are gathered one at a time",
    stepping.all_at_once: "needs all weights at once, so every rank holds them whole during its step, and its history",
}
_REFUSED = {
    "torch.SparseAdam": (
        "takes only sparse gradients, and those of sharded weights are dense. Use Adam, and embeddings with "
        "sparse=False."
    ),
    "torch.ZeroRedundancyOptimizer": (
        "shares out the state of whole weights, and these are sharded already. Use its optimizer_class directly: the "
        "state is then sharded too."
    ),
    "torchao.CPUOffloadOptimizer": (
        "keeps its own copies of whole weights, and these are sharded. Use its optimizer_class directly, with "
        "cpu_offload=True."
    ),
    "bitsandbytes.Optimizer8bit": (
        "hands the addresses of tensors to the kernels of bitsandbytes, and a sharded tensor has none. Use "
        "torchao.optim.AdamW8bit (pip install torchao), or torch.optim.AdamW with cpu_offload=True."
    ),
}


@dataclass
class Verdict:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def admit(optimizer: Optimizer) -> Verdict:
    """Make an optimizer, and those inside it, ready for sharded weights. Raises for one that cannot step them."""
    verdict = Verdict()
    for member in family(optimizer):
        name, bases = type(member).__name__, lineage(member)
        if refused := next((_REFUSED[base] for base in bases if base in _REFUSED), None):
            raise ValueError(f"The optimizer {name} {refused}")
        known = next((base for base in bases if base in _STEPS), None)
        if known and (step := _STEPS[known]):
            replace_body(bases[known].step, step)
            verdict.notes += [f"optimizer: {name} {_NOTES[step]}"] if step in _NOTES else []
        if torchao.rounds_at_random(member):
            verdict.notes.append(f"optimizer: {name} rounds at random, so its update is exact only on average")
        if not known or inspect.unwrap(type(member).step) is not inspect.unwrap(bases[known].step):
            verdict.warnings.append(_unproved(name, bool(known) or len(family(member)) > 1))
    return verdict


def family(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it holds in its attributes, directly or in a list or a dictionary."""
    found = [optimizer]
    for member in found:
        for value in vars(member).values():
            items = value.values() if isinstance(value, Mapping) else value
            for item in items if isinstance(value, Mapping | list | tuple) else [value]:
                if isinstance(item, Optimizer) and item not in found:
                    found.append(item)
    return found


def lineage(optimizer: Optimizer) -> dict[str, Any]:
    """Its classes, nearest first, by names such as ``torch.AdamW``."""
    classes: Iterable[type] = type(optimizer).__mro__
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": kind for kind in classes}


def _unproved(name: str, delegates: bool) -> str:
    subject = f"what {name}.step adds to the optimizers that it builds on" if delegates else f"the optimizer {name}"
    return (
        f"fsdp2_safe cannot vouch for {subject}. It gets the weights and gradients as DTensors. Arithmetic on them "
        "element by element gives one process's update, but code that takes a rank's shard for the whole tensor, "
        "draws random numbers or reads the loss may not. Compare a few steps with a run on one device, or use an "
        "optimizer of torch.optim."
    )
