"""4-bit weights, which a source holds only once they are quantized, and which one process keeps in another form."""

import copy
from collections.abc import Callable, Container, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import Format
from lightning_safety.parallel.four_bit.loading import pack_whole
from lightning_safety.parallel.four_bit.marks import Mark, marked
from lightning_safety.parallel.four_bit.packed import Packed, entries, packed_in

_BLOCKS_AT_ONCE = 2**14  # on a CPU, bitsandbytes needs about 20 bytes to quantize one value


def formats(model: nn.Module) -> dict[str, Format]:
    """For the names of the codes and the scales of a sharded model. Each weight's small state is always stored."""
    return {
        entry: packed.format._replace(compute_dtype=None)
        for name, packed in _packed_weights(model)
        for entry in entries(name)[:2]
    }


def require_same_formats(model: nn.Module, stored: Container[str], read: Callable[[str], Tensor]) -> None:
    """Before any weight is read into a sharded model, and however lenient the loading is about names."""
    packed = dict(_packed_weights(model))
    unpacked = (name for name, _ in model.named_parameters() if entries(name)[0] in stored)
    if name := next(chain(unpacked, (name for name in packed if name in stored)), None):
        there, here = ("unquantized", "in 4 bits") if name in packed else ("in 4 bits", "unquantized")
        raise ValueError(
            f"{name} was saved {there}, and this model has it {here}. Load the model with the quantization_config of "
            "that run. To put an adapter on another base, export the checkpoint and load the adapter with PEFT."
        )
    for name in {each.format: name for name, each in packed.items()}.values():  # one stands for all of its format
        if (state := entries(name)[2]) in stored:
            packed[name].require_alike(read(state), name)


def weight_name(entry: str) -> str:
    return entry.rpartition("_")[0]


def device_of(tensor: Tensor) -> torch.device:
    """On which it was quantized, even if it is offloaded."""
    return torch.device(tensor.device_mesh.device_type) if isinstance(tensor, DTensor) else tensor.device


def quantized(values: Tensor, form: Format, device: torch.device) -> Mark:
    """Of a whole weight. Devices may round differently, so only one of the kind that loaded it gives the same bits."""
    pieces = values.flatten().split(_BLOCKS_AT_ONCE * form.blocksize)
    codes, scales = zip(*(bitsandbytes.quantize(piece.to(device), form) for piece in pieces), strict=True)
    return Mark.of(bitsandbytes.with_scales(torch.cat(codes), torch.cat(scales), form), form, values.shape)


def packed_state(module: nn.Module) -> dict[str, Tensor]:
    """What the state dict of a module that is not sharded would have for its 4-bit weights if it were."""
    return {
        entry: tensor
        for name, mark in _marks(module)
        for entry, tensor in zip(entries(name), pack_whole(mark), strict=True)
    }


def as_in_module(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """For a module that is not sharded. bitsandbytes' layers load no scales, so they must have the right ones."""
    state = copy.copy(state)
    for name, mark in _marks(module):
        if not state.keys() >= set(entries(name)):
            continue
        codes, scales, _ = (state.pop(entry).cpu() for entry in entries(name))
        if not all(map(torch.equal, (codes, scales), pack_whole(mark))):
            raise ValueError(
                f"The 4-bit weight {name} is not the checkpoint's, and only fsdp2_safe can load another into it. Load "
                "the base with the quantization_config and the dtype of the run, or use `lightning-safety export`."
            )
        state[name] = module.get_parameter(name)
    return state


def _packed_weights(model: nn.Module) -> Iterator[tuple[str, Packed]]:
    for path, owner in model.named_modules(remove_duplicate=False):
        yield from ((f"{path}.{name}".lstrip("."), packed) for name, packed in packed_in(owner).items())


def _marks(module: nn.Module) -> Iterator[tuple[str, Mark]]:
    paths = {owner: f"{path}." * bool(path) for path, owner in module.named_modules()}
    for owner in filter(bitsandbytes.is_linear_4bit, paths):
        if getattr(owner.weight, "quant_state", None) is not None:
            yield f"{paths[owner]}weight", Mark.of(*bitsandbytes.take_apart(owner.weight))
    yield from ((paths[owner] + name, mark) for owner, name, _, mark in marked(module) if mark.has_source)
