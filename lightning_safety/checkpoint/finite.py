"""Telling a checkpoint that training can go on from, from one that NaN has reached."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from lightning_safety.checkpoint.storage.shards import local


class NonFiniteError(ValueError):
    """A checkpoint was not saved, because it would have held NaN or infinity."""


def non_finite_weights(module: torch.nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Such as ``"lm_head.weight has NaN"``, for this rank's shards. Infinity in a buffer is taken for a mask."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    kinds = {name: _non_finite(value) for name, value in state.items()}
    return [f"{name} has {kind}" for name, kind in kinds.items() if kind == "NaN" or (kind and name in parameters)]


def by_design(module: torch.nn.Module) -> set[str]:
    """Before step 1, the findings that are part of the model: all but NaN in a weight that is trained."""
    trained = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    return set(non_finite_weights(module, module.state_dict())) - {f"{name} has NaN" for name in trained}


def nan_in_trained_weights(module: torch.nn.Module) -> bool:
    return any(_non_finite(parameter) == "NaN" for parameter in module.parameters() if parameter.requires_grad)


def non_finite_moments(optimizers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for optimizer in optimizers:
        for name, state in optimizer["state"].items():
            for key, value in state.items() if isinstance(state, Mapping) else [("state", state)]:
                # A single infinite number is a common start for "the smallest so far".
                if (kind := _non_finite(value)) == "NaN" or (kind and value.ndim):
                    yield f"the optimizer's {key} of {name} has {kind}"


def non_finite_rates(optimizers: Sequence[Mapping[str, Any]]) -> list[str]:
    """The weights are still finite, but the first step of a resumed run would spoil them."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer["param_groups"]]
    return [f"the learning rate is {float(rate)}" for rate in rates if rate is not None and not math.isfinite(rate)]


def _non_finite(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if not (part := local(value)).numel() or part.is_meta or part.layout != torch.strided:
        return None
    part = torch.view_as_real(part) if part.is_complex() else part.float() if part.itemsize == 1 else part
    ends = torch.stack(part.aminmax()).tolist()  # one pass, and no mask as large as the tensor
    return "NaN" if any(map(math.isnan, ends)) else "infinity" if any(map(math.isinf, ends)) else None
