"""One of our checkpoints as Lightning's usual dictionary of whole tensors. No other rank takes part."""

import io
from collections.abc import Callable, Collection
from typing import Any

import torch

from lightning_safety.checkpoint.base import four_bit
from lightning_safety.checkpoint.base.completion import ShardsWithBase
from lightning_safety.checkpoint.contents import (
    OPTIMIZERS,
    TENSOR,
    WEIGHTS,
    Location,
    is_stand_in,
    rank_file,
    replace_leaves,
)
from lightning_safety.checkpoint.hf.adapters import compare_adapters
from lightning_safety.checkpoint.interop.withheld import load_withholding, require_plain_data
from lightning_safety.checkpoint.load import read_entries
from lightning_safety.checkpoint.storage.manifest import DATA_PATTERN, MANIFEST, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.pickles import DataUnpickler
from lightning_safety.checkpoint.storage.visibility import look_again

# Lightning imports and calls whatever a hyperparameter of this name says. Its older releases do not look at it first.
INSTANTIATOR = "_instantiator"
CLI_INSTANTIATORS = ("lightning.pytorch.cli.instantiate_module", "pytorch_lightning.cli.instantiate_module")


def is_ours(path: AnyPath) -> bool:
    """Be it whole or damaged."""
    look_again(path)
    return path.is_dir() and ((path / MANIFEST).is_file() or any(path.glob(DATA_PATTERN)))


def read_whole(
    path: AnyPath,
    is_wanted: Callable[[str], bool],
    module: torch.nn.Module | None = None,
    data_rank: int = 0,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """The wanted entries, with what was that data-parallel rank's own. Tied weights are one tensor.

    A frozen base that was left out comes from the ``module`` that the weights are meant for.
    """
    manifest = Manifest.of(path)
    own_file = rank_file(data_rank * manifest.peers % manifest.ranks)
    manifest.verify(path, [own_file])
    entries = read_entries(path / manifest.data / own_file, is_wanted)
    tensors: dict[str, torch.Tensor] = {}
    shards = None

    def read(_: Location, value: Any) -> Any:
        nonlocal shards
        if not is_stand_in(value):
            return value
        if shards is None:  # a data module's state needs none of the large files
            manifest.verify(path, sorted(manifest.files))
            shards = ShardsWithBase(path, manifest, module)
        if (key := value[TENSOR]) not in tensors:
            tensors[key] = shards.read(key).to(device)
        return tensors[key]

    checkpoint = replace_leaves(entries, read)
    if module is not None and WEIGHTS in checkpoint:
        compare_adapters(path, manifest, module, is_resume=is_wanted(OPTIMIZERS))
        checkpoint[WEIGHTS] = four_bit.as_in_module(checkpoint[WEIGHTS], module)
    return checkpoint


def read_hyperparameters(path: AnyPath, entry: str, type_entry: str, given: Collection[str]) -> dict[str, Any]:
    """These two entries, less the ``given`` names. A resume skips what it cannot read, but a constructor must not."""
    pickled = DataUnpickler(io.BytesIO((path / Manifest.of(path).data / rank_file(0)).read_bytes())).load()
    found = {name: load_withholding(io.BytesIO(pickled[name])) for name in (entry, type_entry) if name in pickled}
    if isinstance(values := found.get(entry), dict):
        found[entry] = {name: value for name, value in values.items() if name not in given}
        for name, value in found[entry].items():
            remedy = f", or pass {name}=... to load_from_checkpoint"
            require_plain_data(value, f"the hyperparameter {name!r} from {path}", remedy)
        if (called := found[entry].get(INSTANTIATOR)) not in (None, *CLI_INSTANTIATORS):
            raise ValueError(
                f"The checkpoint {path} asks to be built by {called!r}, and calling that could run code. Pass "
                f"{INSTANTIATOR}=None to load_from_checkpoint, to have the class itself called."
            )
    require_plain_data(found, f"the hyperparameters from {path}", ", or pass hparams_file to load_from_checkpoint")
    return found


def device_for(map_location: Any) -> torch.device:
    """Where ``torch.load`` would put a tensor that was saved from the CPU, for any form of ``map_location``."""
    stream = io.BytesIO()
    torch.save(torch.empty(1, device="cpu"), stream)
    stream.seek(0)
    return torch.load(stream, map_location=map_location, weights_only=True).device
