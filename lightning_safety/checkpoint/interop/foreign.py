"""What Lightning's own strategies write: one file, or the folder of ``ModelParallelStrategy`` and ``FSDPStrategy``.

Such a folder is a ``torch.distributed.checkpoint`` of the weights and the optimizers, and a file with all the rest.
"""

import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.contents import OPTIMIZERS, WEIGHTS, Location, replace_leaves
from lightning_safety.checkpoint.hyperparameters import DISPENSABLE
from lightning_safety.checkpoint.interop.withheld import SHARD, load_withholding, require_plain_data, withheld_in
from lightning_safety.checkpoint.load import require_same_model, shard_like
from lightning_safety.checkpoint.storage.manifest import FOREIGN_REST, MANIFEST, DamagedCheckpointError
from lightning_safety.checkpoint.storage.paths import AnyPath, size_of
from lightning_safety.checkpoint.storage.pickles import load
from lightning_safety.checkpoint.storage.shards import INDEX, Shards
from lightning_safety.compat.torch.stock_checkpoint import WRAPPER_NAMES, file_sizes, is_tensor, piece_of, unflatten
from lightning_safety.distributed.host_group import HostGroup

FSDP_WEIGHTS = "model"  # where ModelParallelStrategy keeps Lightning's usual name
UNAVERAGED = "current_model_state"  # WeightAveraging's, which then loads the entry WEIGHTS into its average


def is_foreign(path: AnyPath) -> bool:
    """Whether another strategy wrote this."""
    if path.is_file():
        return True
    return not (path / MANIFEST).is_file() and ((path / FOREIGN_REST).is_file() or _is_deepspeeds(path))


def _is_deepspeeds(path: AnyPath) -> bool:
    return any(path.glob("checkpoint/*_model_states.pt")) or any(path.glob("*_model_states.pt"))


def _refuse_deepspeed(path: AnyPath) -> None:
    if _is_deepspeeds(path):
        raise ValueError(
            f"{path} is a checkpoint of DeepSpeed, whose ZeRO partitions only DeepSpeed can join. Make one file of it "
            "with lightning.pytorch.utilities.deepspeed.convert_zero_checkpoint_to_fp32_state_dict(folder, file), and "
            "start a new run from YourModule.load_from_checkpoint(file). The optimizer's state does not carry over."
        )


def read_foreign(
    path: AnyPath, weights: Mapping[str, Any], hosts: HostGroup, strict: bool, leave_out: Collection[str] = ()
) -> dict[str, Any]:
    """The checkpoint dictionary. From a folder, each rank reads its part straight into ``weights``."""
    with hosts.fail_together():
        is_folder = not path.is_file()
        checkpoint = _plain_entries(path, leave_out)
        if is_folder:
            shards = _complete_shards(path)
            stored, targets = _with_room(path, shards, weights, strict, OPTIMIZERS not in leave_out)
            checkpoint |= stored
        elif WEIGHTS not in checkpoint:
            raise ValueError(f"{path} is not a Lightning checkpoint: it has no {WEIGHTS!r}.")
        checkpoint[WEIGHTS] = {unwrapped(name, weights): value for name, value in checkpoint[WEIGHTS].items()}
        checkpoint = _with_copies_sharded(checkpoint, weights)
    if is_folder:
        with hosts.fail_together():
            shards.read_into(targets)
    return checkpoint


def read_rest(path: AnyPath) -> dict[str, Any]:
    """All but a folder's shards. A file on a disk is mapped, so each rank reads only what it takes."""
    file = path if path.is_file() else path / FOREIGN_REST
    if file != path:
        _refuse_deepspeed(path)
    with file.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            what = "it" if file == path else f"its {FOREIGN_REST}"
            raise DamagedCheckpointError.at(path, f"{what} is cut short, or is no file of torch.save")
        stream.seek(0)
        found = load_withholding(file if isinstance(file, Path) else stream)
    if not isinstance(found, Mapping):
        require_plain_data(found, str(path))
        raise ValueError(f"{path} is not a Lightning checkpoint: it holds a {type(found).__name__}.")
    return dict(found)


def unwrapped(name: str, known: Collection[str]) -> str:
    """A weight's name without the wrappers of ``torch.compile`` and activation checkpointing, unless it is known."""
    return name if name in known else ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _plain_entries(path: AnyPath, leave_out: Collection[str]) -> dict[str, Any]:
    entries = {name: value for name, value in read_rest(path).items() if name not in leave_out}
    for name, value in list(entries.items()):
        if not (withheld := withheld_in(value)):
            continue
        if SHARD in withheld:
            raise ValueError(
                f"In the checkpoint {path}, {name!r} holds sharded tensors, of which Lightning has saved only rank "
                f"0's part. Resume it once under the old strategy, and save it without that entry."
            )
        if name not in DISPENSABLE:
            require_plain_data(value, f"{name!r} from {path}")
        del entries[name]
    return entries


def _with_copies_sharded(checkpoint: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever keeps tensors under the weights' names, such as their averages, now keeps shards, and expects those."""
    whole = (OPTIMIZERS,) if UNAVERAGED in checkpoint else (OPTIMIZERS, WEIGHTS)

    def shard(location: Location, value: Any) -> Any:
        weight = weights.get(location[-1])
        return shard_like(weight, value) if isinstance(weight, DTensor) else value

    return {
        name: value if name in whole else replace_leaves(value, shard, (name,)) for name, value in checkpoint.items()
    }


def _complete_shards(path: AnyPath) -> Shards:
    """These checkpoints have no checksums, but a file that is missing or too short shows before a weight is changed."""
    if not (path / INDEX).is_file():
        raise DamagedCheckpointError.at(path, f"its {INDEX} is missing")
    shards = Shards(path)
    for name, needed in file_sizes(shards.index).items():
        if not (path / name).is_file():
            raise DamagedCheckpointError.at(path, f"{name} is missing")
        if (size := size_of(path / name)) < needed:
            raise DamagedCheckpointError.at(path, f"{name} has {size} bytes, not {needed}")
    return shards


def _with_room(
    path: AnyPath, shards: Shards, weights: Mapping[str, Any], strict: bool, with_optimizers: bool
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The weights and the optimizers' state, and their tensors by key, still to be read into."""
    values: dict[str, Any] = {}
    targets: dict[str, torch.Tensor] = {}
    stored: dict[str, Any] = {}
    for key, (entry, *location) in shards.index.planner_data.items():
        is_weight = entry in (WEIGHTS, FSDP_WEIGHTS)
        if not (is_weight or with_optimizers):
            continue
        # A weight lies at (name,), and the optimizer's state for it at ("state", name, kind).
        name = unwrapped(str(location[0 if is_weight else 1]), weights) if len(location) > (not is_weight) else ""
        if is_tensor(shards.index, key):
            value = shards.meta_tensor(key)
            values[key] = targets[key] = _room_for(value, weights.get(name), is_weight)
        else:
            value = values[key] = load(shards.stored_bytes(piece_of(key)))
        if is_weight:
            stored[name] = value
    if not stored:
        raise ValueError(f"{path} is not a checkpoint of a Lightning Trainer: it has no {WEIGHTS!r}.")
    require_same_model(path, stored, weights, strict)
    nested = unflatten(values, shards.index)
    found = {WEIGHTS: nested.get(WEIGHTS) or nested[FSDP_WEIGHTS]}
    if count := sum(bool(re.fullmatch(r"optimizer_\d+", entry)) for entry in nested):
        # An empty dictionary, such as the state of plain SGD, leaves no trace in the index.
        found[OPTIMIZERS] = [{"state": {}} | nested[f"optimizer_{number}"] for number in range(count)]
    return found, targets


def _room_for(meta: torch.Tensor, weight: Any, is_weight: bool) -> torch.Tensor:
    """The weight itself, a tensor that is sharded like it, or else a whole one, as a single file would give."""
    if not isinstance(weight, torch.Tensor) or meta.shape != weight.shape or not (is_weight or meta.ndim):
        return torch.empty_like(meta, device="cpu")
    return weight if is_weight else torch.empty_like(weight, dtype=meta.dtype)
