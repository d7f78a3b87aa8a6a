"""Reading a checkpoint's entries, and fitting them to a model that may be laid out differently."""

import io
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from lightning_safety.checkpoint.hyperparameters import DISPENSABLE
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.pickles import DataUnpickler, ForeignTypeError, load
from lightning_safety.checkpoint.storage.shards import fill
from lightning_safety.compat.torch.sharding.dtensor import local

log = logging.getLogger(__name__)


def shard_like(weight: torch.Tensor, whole: Any) -> Any:
    """This rank's part of a value that belongs to ``weight``, unless it is sharded already or a single number."""
    is_whole = isinstance(whole, torch.Tensor) and not isinstance(whole, DTensor) and whole.ndim > 0
    return fill(room_for(whole, weight), whole) if is_whole and whole.shape == weight.shape else whole


def set_weights(module: torch.nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    """Load by the names of ``state_dict()``, whatever names the module's own ``load_state_dict`` may want."""
    live, state = module.state_dict(), dict(state)
    require_same_model("that was given", state, live, strict)
    for name, target in live.items():
        if isinstance(target, DTensor) and name in state and not isinstance(state[name], DTensor):
            state[name] = fill(target, state[name])
    torch.nn.Module.load_state_dict(module, state, strict=False)


def require_same_model(path: AnyPath | str, stored: Mapping[str, Any], live: Mapping[str, Any], strict: bool) -> None:
    findings = []
    if reshaped := [
        f"{name} is {tuple(stored[name].shape)} there and {tuple(weight.shape)} here"
        for name, weight in live.items()
        if isinstance(weight, torch.Tensor) and name in stored and stored[name].shape != weight.shape
    ]:
        findings.append(some(reshaped))
    if strict and (missing := [name for name in live if name not in stored]):
        findings.append(f"it lacks {some(missing)}")
    if strict and (unknown := [name for name in stored if name not in live]):
        findings.append(f"the model lacks {some(unknown)}")
    if findings:
        advice = "" if reshaped else ", or set strict_loading = False on the LightningModule to load what matches"
        raise ValueError(
            f"The checkpoint {path} is of another model: {'; '.join(findings)}. "
            f"Build the model as it was when it was saved{advice}."
        )


def some(names: Iterable[str]) -> str:
    first, *others = names
    return ", ".join([first, *others[:2]]) + (f" and {len(others) - 2} more" if len(others) > 2 else "")


def read_entries(file: AnyPath, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    pickled = DataUnpickler(io.BytesIO(file.read_bytes())).load()
    entries = {}
    for name in filter(is_wanted, pickled):
        try:
            entries[name] = load(io.BytesIO(pickled[name]))
        except ForeignTypeError as error:
            if name not in DISPENSABLE:
                raise ValueError(f"Cannot read {name!r} from {file.parent.parent}. {error}") from None
            log.debug(f"{name!r} is left out. {error}")
    return entries


def room_for(meta: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """An empty tensor that can be computed with beside ``weight``, as an optimizer's state is."""
    if not isinstance(weight, DTensor):
        return torch.empty_like(meta, device="cpu")
    if meta.shape == weight.shape:
        return torch.empty_like(weight, dtype=meta.dtype)
    whole = torch.empty_like(meta, device=local(weight).device)
    return DTensor.from_local(whole, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim)
