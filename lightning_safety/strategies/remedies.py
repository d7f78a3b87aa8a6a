"""Remedies for the errors of code that takes sharded tensors for plain ones."""

import traceback
from collections.abc import Iterator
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
    "The optimizer's code cannot step sharded weights. Use one of torch.optim, transformers' Adafactor or torchao's "
    "AdamW8bit, or build yours on them."
)
PENALTY = (
    "The loss has a term that was computed from sharded weights outside the step, as in a hook. Compute it in "
    "training_step, and if tensor parallelism is combined with reshard_after_forward=False, before the forward."
)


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
