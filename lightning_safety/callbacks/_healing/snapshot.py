"""This rank's part of all that training changes, copied to the host and back. Nothing here is collective."""

import inspect
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from lightning_safety.callbacks._healing.traces import buffers
from lightning_safety.compat.lightning.rerun import free_gathered_weights
from lightning_safety.compat.torch.sharding.dtensor import local, with_local
from lightning_safety.parallel.optimizers.kinds import family
from lightning_safety.parallel.optimizers.quantized import Quantized

_SAMPLE = 1024  # elements of a frozen weight, by which a change is noticed


@dataclass(frozen=True)
class _Held:
    """The plain tensors that make up one value, on the host."""

    parts: list[Tensor]
    device: torch.device
    is_sharded: bool

    @classmethod
    def of(cls, value: Any, room: Any = None) -> "_Held":
        """The memory of an earlier copy is used again: touching new pages takes longer than the copy itself."""
        parts = _parts(value)
        if isinstance(room, _Held) and room.fits(parts):
            copies = [copy.copy_(part) for copy, part in zip(room.parts, parts, strict=True)]
        else:
            copies = [part.to("cpu", copy=True) for part in parts]
        return cls(copies, parts[0].device, isinstance(value, DTensor))

    def fits(self, parts: list[Tensor]) -> bool:
        return [(p.shape, p.dtype, p.layout) for p in parts] == [(p.shape, p.dtype, p.layout) for p in self.parts]

    def written_to(self, live: Any, weight: Any = None) -> Any:
        """``live`` with these values, or a new tensor if it no longer has their shape."""
        if isinstance(live, Tensor | Quantized) and self.fits(parts := _parts(live)):
            for part, values in zip(parts, self.parts, strict=True):
                if 0 not in part.stride() or not torch.equal(part.cpu(), values):  # an expanded one cannot be written
                    part.copy_(values)
            return live
        new = self.parts[0].to(self.device, copy=True)
        return with_local(weight, new) if self.is_sharded else new


class Changing:
    """Knows which weights change: those that are trained, and frozen ones that are seen to, such as a teacher's."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.weights: dict[Tensor, None] = {}
        self._frozen: dict[Tensor, Tensor] = {}

    def modules(self) -> list[nn.Module]:
        """With the averages that callbacks keep."""
        held = (value for callback in self._trainer.callbacks for value in vars(callback).values())  # type: ignore[attr-defined]
        return [self._trainer.lightning_module, *(value for value in held if isinstance(value, AveragedModel))]

    def newly_trained(self) -> list[Tensor]:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return self._add(weight for group in groups for weight in group["params"] if weight.requires_grad)

    def newly_written(self) -> list[Tensor]:
        """Compare a sample of each other weight with the one of the last call."""
        free_gathered_weights(self._trainer)
        module, *averages = self.modules()
        frozen = (w for w in module.parameters() if w not in self.weights and not (w.requires_grad or is_lazy(w)))
        before, self._frozen = self._frozen, {w: _sample(w) for w in frozen if w.is_floating_point() and not w.is_meta}
        written = [weight for weight, now in self._frozen.items() if not torch.equal(now, before.get(weight, now))]
        return self._add([*written, *(weight for average in averages for weight in average.parameters())])

    def adam_bytes(self) -> int:
        return sum(2 * local(weight).numel() * weight.itemsize for weight in self.weights if weight.requires_grad)

    def _add(self, weights: Iterable[Tensor]) -> list[Tensor]:
        new = [weight for weight in weights if weight not in self.weights and not is_lazy(weight)]
        self.weights |= dict.fromkeys(new)
        return new


class Weights:
    """The weights that change, and all buffers."""

    def __init__(self) -> None:
        self._weights: dict[Tensor, _Held] = {}
        self._buffers: dict[tuple[nn.Module, str], _Held] = {}

    def take(self, changing: Changing) -> None:
        self.add(changing.weights)
        found = (entry for module in changing.modules() for entry in buffers(module))
        self._buffers = {(m, name): _Held.of(buffer, self._buffers.get((m, name))) for m, name, buffer in found}

    @torch.inference_mode(False)
    def add(self, weights: Iterable[Tensor]) -> None:
        self._weights |= {weight: _Held.of(weight, self._weights.get(weight)) for weight in weights}

    def restore(self, trainer: Trainer) -> None:
        free_gathered_weights(trainer)
        for weight, held in self._weights.items():
            held.written_to(weight)
        for (owner, name), held in self._buffers.items():
            live = getattr(owner, name, None)
            with torch.inference_mode(live is not None and live.is_inference()):
                setattr(owner, name, held.written_to(live))

    @property
    def size(self) -> int:
        return _size([self._weights, self._buffers])


class OptimizerStates:
    """With the loss scale. Hyperparameters are left out, since the schedule runs on."""

    def __init__(self) -> None:
        self._states: dict[Optimizer, dict[Any, Any]] = {}
        self._counters: dict[Optimizer, list[dict[str, Any]]] = {}
        self._scale: dict[str, Any] = {}

    def take(self, trainer: Trainer) -> None:
        self._states = {o: _hold(dict(o.state), self._states.get(o)) for o in _optimizers(trainer)}
        self._counters = {o: [_counters(o, group) for group in o.param_groups] for o in _optimizers(trainer)}
        self._scale = scaler.state_dict() if (scaler := getattr(trainer.precision_plugin, "scaler", None)) else {}

    def restore(self, trainer: Trainer) -> None:
        """State that has come into being since is dropped, so that the optimizer makes it anew."""
        for optimizer in _optimizers(trainer):
            live, held = dict(optimizer.state), self._states.get(optimizer, {})
            optimizer.state.clear()
            optimizer.state.update({key: _release(value, live.get(key), key) for key, value in held.items()})
            for group, counters in zip(optimizer.param_groups, self._counters.get(optimizer, []), strict=False):
                for key in _counters(optimizer, group):
                    del group[key]
                group.update(deepcopy(counters))
        if self._scale:
            trainer.precision_plugin.scaler.load_state_dict(self._scale)  # type: ignore[attr-defined]

    @property
    def size(self) -> int:
        return _size(self._states)


def state_tensors(trainer: Trainer) -> Iterator[Tensor]:
    """The plain tensors of all optimizers' state."""
    for optimizer in _optimizers(trainer):
        for value in _leaves(dict(optimizer.state)):
            yield from _parts(value) if isinstance(value, Tensor | Quantized) else ()


def _optimizers(trainer: Trainer) -> list[Optimizer]:
    return [member for optimizer in trainer.optimizers for member in family(optimizer)]


def _counters(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The numbers that some optimizers, such as Prodigy, keep among their hyperparameters."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not object)
    settings = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    numbers = {key: value for key, value in group.items() if type(value) in (int, float) and key not in settings}
    return {key: value for key, value in numbers.items() if not key.endswith(("lr", "momentum", "decay", "eps"))}


def _parts(value: Any) -> list[Tensor]:
    quantized = Quantized.of(local(value) if isinstance(value, DTensor) else value)
    return [local(part) for part in ((quantized.codes, quantized.scale) if quantized else (value,))]


def _sample(weight: Tensor) -> Tensor:
    flat = local(weight).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE)].clone().view(torch.uint8)


def _hold(value: Any, room: Any) -> Any:
    if isinstance(value, Tensor | Quantized):
        return _Held.of(value, room)
    if isinstance(value, dict):
        return {key: _hold(item, room.get(key) if isinstance(room, dict) else None) for key, item in value.items()}
    return type(value)(_hold(item, None) for item in value) if type(value) in (list, tuple) else deepcopy(value)


def _release(held: Any, live: Any, weight: Any) -> Any:
    if isinstance(held, _Held):
        return held.written_to(live, weight)
    if isinstance(held, dict):
        lives = live if isinstance(live, dict) else {}
        return {key: _release(item, lives.get(key), weight) for key, item in held.items()}
    return type(held)(_release(item, None, weight) for item in held) if type(held) in (list, tuple) else deepcopy(held)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _size(held: Any) -> int:
    parts = (part for leaf in _leaves(held) if isinstance(leaf, _Held) for part in leaf.parts)
    return sum(part.numel() * part.itemsize for part in parts)
