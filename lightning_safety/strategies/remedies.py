"""Remedies for the errors of code that takes sharded tensors for plain ones."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.tensor

_DTENSOR = Path(torch.distributed.tensor.__file__).parent
# What fails inside a module's call or a backward pass is not the user's own handling of shards.
_MODEL_CODE = (torch.nn.modules.module.__file__, torch.autograd.__file__)

SHARDS = (
    "A step or hook failed on sharded gradients or weights. Read a whole tensor with full_tensor(), as in "
    "parameter.grad.full_tensor(), on every rank. Make your own copies of weights after sharding, as in on_fit_start."
)
OPTIMIZER = (
    "The optimizer cannot step sharded weights. Use one that works element by element, such as AdamW or SGD; "
    "cpu_offload=True keeps its state off the device."
)
PENALTY = (
    "The loss was computed from sharded weights, as by a penalty over self.parameters(). Use the optimizer's "
    "weight_decay, or add the penalty's gradient to parameter.grad in on_before_optimizer_step."
)


def refuse_adafactor(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Others that cannot step shards fail when they try. On torch 2.7 this one takes a wrong step instead."""
    if any(isinstance(optimizer, torch.optim.Adafactor) for optimizer in optimizers):
        raise ValueError(f"{OPTIMIZER} Adafactor works on whole rows and columns.")


@contextmanager
def if_shards_fail(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        in_dtensor = any(Path(frame.filename).is_relative_to(_DTENSOR) for frame in frames)
        about_shards = in_dtensor or "DTensor" in str(error)
        # Running out of memory, and a rank that is gone, pass through the same code.
        if not about_shards or isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
            raise
        if str(error).startswith((SHARDS, OPTIMIZER)) or any(frame.filename in _MODEL_CODE for frame in frames):
            raise
        raise RuntimeError(f"{remedy} The error was: {error}") from error
