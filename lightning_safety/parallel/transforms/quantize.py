"""4-bit bases: marked weights are packed before a block is split and sharded, and get their values after that."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.torch.sharding.integers import allow_integer_shards
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.compat.transformers.quantization import FOUR_BITS, method_of
from lightning_safety.distributed.mesh import Group, Mesh
from lightning_safety.parallel.four_bit import layers, loading
from lightning_safety.parallel.four_bit.averaging import spare_from_averaged_models
from lightning_safety.parallel.four_bit.marks import Mark, marked, oriented, quantize, set_mark
from lightning_safety.parallel.four_bit.packed import ATTRIBUTE, Packed, entries, packed_in, tensors_of
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.linear import LINEAR_KINDS, LinearKind, base_layer, linear_kind

SUPPORTED = (
    "Of quantized weights, only the 4-bit ones of bitsandbytes can be sharded exactly. Load a model that was saved in "
    "16 bits, with quantization_config=BitsAndBytesConfig(load_in_4bit=True) or without quantization."
)


def check_quantized(module: nn.Module) -> None:
    """Refuse other quantizers, and 4-bit weights that are to be trained."""
    for model in find_models(module):
        if (method := method_of(model)) not in (None, FOUR_BITS):
            raise ValueError(f"{type(model).__name__} is quantized with {method}. {SUPPORTED}")
    in_4_bits = {parameter for _, _, parameter, _ in marked(module)}
    for name, parameter in module.named_parameters():
        if bitsandbytes.is_quantized_parameter(parameter):
            raise ValueError(f"{name} is quantized, as a {type(parameter).__name__} of no Linear4bit. {SUPPORTED}")
        if parameter.dtype.itemsize == 1 and parameter.dtype != torch.bool:
            raise ValueError(f"{name} ({parameter.dtype}) is quantized. {SUPPORTED}")
        if parameter in in_4_bits and parameter.requires_grad:
            raise ValueError(
                f"{name} is a 4-bit weight, which cannot be trained. Freeze it and add an adapter with PEFT's "
                "get_peft_model, or keep it in 16 bits by naming its module in llm_int8_skip_modules."
            )


@contextmanager
def four_bit_weights_follow(module: nn.Module, mesh: Mesh, options: Options) -> Iterator[None]:
    """Goes around the sharding. A rank reads and quantizes its part of each weight once it knows which that is."""
    marks = {(owner, name): _with_source(owner, weight, mark) for owner, name, weight, mark in marked(module)}
    yield
    home = torch.device("cpu") if options.cpu_offload else mesh.device
    for owner, name in list(marks):
        packed_in(owner)[name] = loading.locate(packed_in(owner)[name], tensors_of(owner, name)[0])
        if (mark := marks.pop((owner, name))).has_source:
            loading.load(owner, name, mark, mesh, home)


def _with_source(owner: nn.Module, weight: nn.Parameter, mark: Mark) -> Mark:
    """A weight has values if somebody has needed them. If they were changed since, they are quantized anew."""
    set_mark(weight, Mark(mark.format, mark.shape))  # whoever still holds the weight is not to hold its source
    if not _has_values(weight):
        return mark
    values = oriented(weight.detach(), owner, mark.format)
    if mark.has_source:
        mark = Mark.of(mark.whole(), mark.format, mark.shape)
        if values.equal(mark.dequantized().to(values)):
            return mark
    return Mark.of(quantize(values, mark.format), mark.format, mark.shape)


def _has_values(weight: nn.Parameter) -> bool:
    return weight.untyped_storage().device.type != "meta"  # as that of a fake tensor is, too


def pack_weights(
    module: nn.Module,
    options: Options,
    left_out: Set[nn.Parameter] = frozenset(),
    is_recomputed: Callable[[], bool] = bool,
) -> None:
    """Put the three tensors of ``packed.py`` in the place of each marked weight."""
    found: dict[Any, dict[str, Packed]] = {}
    for owner, name, weight, mark in marked(module):
        if weight in left_out:
            continue
        like = weight.new_empty(0, device="meta" if _has_values(weight) else None)
        packed = found.setdefault(owner, {})[name] = Packed.whole(mark.format, mark.shape)
        (codes, scales, state), names = packed.empty(like), entries(name)
        delattr(owner, name)
        owner.register_parameter(names[0], nn.Parameter(codes, requires_grad=False))
        owner.register_parameter(names[1], nn.Parameter(scales, requires_grad=False))
        owner.register_buffer(names[2], state)
    heads = [model.get_output_embeddings() for model in find_models(module)] if options.fused_loss and found else []
    for owner, weights in found.items():
        allow_integer_shards()
        spare_from_averaged_models()
        owner.register_load_state_dict_pre_hook(_check_format)
        vars(owner).update({ATTRIBUTE: weights, "weight_dtype": options.compute_dtype, "is_recomputed": is_recomputed})
        stock: type = type(owner)
        if (kind := linear_kind(owner)) and kind.is_plain and "forward" not in vars(owner):
            owner.__class__, owner.is_fused_head = layers.linear_class(stock), owner in heads
            LINEAR_KINDS[type(owner)] = LinearKind()
        else:
            outer = _outermost_adapter(module, owner)
            owner.__class__ = layers.general_class(stock, tuple(weights), outer is not None)
            if outer is not None:
                layers.go_around(outer)


def _check_format(owner: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, packed in packed_in(owner).items():
        if (state := state_dict.get(prefix + entries(name)[2])) is not None:
            packed.require_alike(state, prefix + name)


def _outermost_adapter(module: nn.Module, owner: nn.Module) -> nn.Module | None:
    """PEFT's wrapper for a parameter of ``owner``. Those for several are nested."""
    wrappers = (part for part in module.modules() if hasattr(type(part), "get_param"))
    return next((part for part in wrappers if any(base_layer(inner) is owner for inner in part.modules())), None)


def split_columns(layer: nn.Module, group: Group) -> dict[nn.Parameter, None]:
    """Have a packed linear layer compute with this rank's inputs. Returns what cannot be cut there, and stays whole."""
    if (packed := packed_in(layer).get("weight")) is None:
        return {}
    width, (codes, scales, _) = packed.shape[-1] // group.size, entries("weight")
    packed_in(layer)["weight"] = packed.from_column(group.rank * width, width)
    units = {codes: 2, scales: packed.format.blocksize}
    return {layer.get_parameter(name): None for name, unit in units.items() if width % unit}
