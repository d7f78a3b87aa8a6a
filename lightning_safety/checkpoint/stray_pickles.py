"""A warning for ``torch.save(module.state_dict())``, which under sharding writes one rank's part of each tensor."""

import copyreg
import inspect
import warnings
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.sharding.dtensor import local

# These take a tensor apart as pickle does, but keep no file: copy.copy, and Lightning's test of the hyperparameters.
HARMLESS_CALLERS = ("copy", "lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing")
_meshes: set[DeviceMesh] = set()


def warn_when_pickled(module: torch.nn.Module) -> None:
    """For all that is sharded as the module's weights are: its state dict, gradients, optimizer state and copies.

    Our own checkpoints take the sharded tensors out before they pickle the rest.
    """
    _meshes.update(weight.device_mesh for weight in module.parameters() if isinstance(weight, DTensor))
    copyreg.pickle(DTensor, _reduce)


def _reduce(tensor: DTensor) -> Any:
    frame = inspect.currentframe()
    caller = frame.f_back.f_globals.get("__name__") if frame and frame.f_back else None
    if tensor.device_mesh in _meshes and local(tensor).numel() < tensor.numel() and caller not in HARMLESS_CALLERS:
        warnings.warn(
            "This saves only this rank's shard of each tensor: fsdp2_safe has split the weights and the optimizer "
            "state over the ranks. Call trainer.save_checkpoint(path) on every rank, or model.save_pretrained(folder) "
            "for a Hugging Face folder. For one file, call torch.distributed.checkpoint.state_dict."
            "get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True)) on every "
            "rank, and save rank 0's result.",
            stacklevel=2,
        )
    return tensor.__reduce_ex__(2)
