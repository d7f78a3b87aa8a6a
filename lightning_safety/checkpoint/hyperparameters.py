"""Hyperparameters, which must never stand in the way of a save or a resume."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

# Lightning stores these for load_from_checkpoint. They often hold the user's own classes, and no resume reads them.
DISPENSABLE = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


def without_unsavable(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint less the hyperparameters that hold a module or cannot be pickled, and their names."""
    kept, left_out = dict(checkpoint), []
    for entry in (entry for entry in DISPENSABLE if not _is_savable(kept.get(entry))):
        if isinstance(values := kept.pop(entry), dict):
            kept[entry] = {name: value for name, value in values.items() if _is_savable(value)}
            left_out += [str(name) for name in values if name not in kept[entry]]
        else:
            left_out.append(entry)
    return kept, left_out


class _Trial(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.nn.Module):  # its weights would be stored a second time, by every rank
            raise pickle.PicklingError
        return "tensor" if isinstance(value, torch.Tensor) else None


def _is_savable(value: Any) -> bool:
    try:
        _Trial(io.BytesIO(), protocol=4).dump(value)
    except Exception:  # an object's own __reduce__ may raise anything
        return False
    return True
