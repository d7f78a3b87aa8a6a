"""Running the user's ``training_step`` once more, so that nobody could tell afterwards."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_safety.callbacks._healing.trail import Trail
from lightning_safety.checkpoint.randomness import random_state, set_random_state
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.torch.sharding.dtensor import local

Undo = Callable[[], None]
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_SMALL = 2**16  # elements. A larger tensor in a plain attribute is taken to be data, which no step writes to.


@contextmanager
def without_a_trace(trainer: Trainer, trail: Trail) -> Iterator[None]:
    """Nothing is logged, and random state, buffers, torchmetrics and the module's own attributes are put back."""
    module = trainer.lightning_module
    with ExitStack() as undo:
        undo.callback(saved_randomness(trainer))
        undo.callback(saved_buffers(module))
        for holder in [module, *(part for part in module.modules() if isinstance(part, Metric))]:
            undo.callback(_saved_attributes(holder))
        for method in [(module, "log"), *((logger, "log_metrics") for logger in trainer.loggers)]:
            undo.enter_context(intercepted(*method, left_out))
        trail.is_rerunning = True
        undo.callback(setattr, trail, "is_rerunning", False)
        yield


def left_out(*_: Any, **__: Any) -> None:
    """Stands in for an intercepted method."""


def saved_randomness(trainer: Trainer) -> Undo:
    device = trainer.strategy.root_device
    return partial(set_random_state, random_state(device, []), device, [])


def saved_buffers(module: nn.Module) -> Undo:
    saved = [(owner, name, buffer, local(buffer).clone()) for owner, name, buffer in buffers(module)]

    @torch.no_grad()
    def undo() -> None:
        for owner, name, buffer, values in saved:
            # One that has not changed is not written to: that may not even be possible, as with an expanded one.
            if not torch.equal(local(buffer), values):
                local(buffer).copy_(values)
            setattr(owner, name, buffer)

    return undo


def buffers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if buffer.layout == torch.strided and not (is_lazy(buffer) or buffer.is_meta):
                yield owner, name, buffer


def _saved_attributes(holder: nn.Module) -> Undo:
    """Which objects they are, and one level of what those hold."""
    before = dict(vars(holder))
    is_metric = isinstance(holder, Metric)
    contents = [_saved_contents(value, is_metric) for name, value in before.items() if name not in _OF_ANY_MODULE]

    def undo() -> None:
        for name in vars(holder).keys() - before.keys():
            del vars(holder)[name]
        vars(holder).update(before)
        for restore in filter(None, contents):
            restore()

    return undo


def _saved_contents(value: Any, of_any_size: bool) -> Undo | None:
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())  # type: ignore[return-value]
    if type(value) is Tensor and value.layout == torch.strided and (of_any_size or value.numel() <= _SMALL):
        saved = value.detach().clone()
        return lambda: None if torch.equal(value, saved) else _write(value, saved)
    if isinstance(value, list | deque | dict | set):
        return partial(_refill, value, dict(value) if isinstance(value, dict) else copy(value))
    return None


def _write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _refill(container: Any, items: Any) -> None:
    if isinstance(items, dict):
        if container.keys() != items.keys() or any(container[key] is not item for key, item in items.items()):
            container.clear()
            container.update(items)
    elif len(container) != len(items) or any(now is not item for now, item in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
