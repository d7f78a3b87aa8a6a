"""Telling a checkpoint that training can go on from, from one that NaN has reached."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from lightning_safety.measure.finite import find_non_finite


class NonFiniteError(ValueError):
    """A checkpoint was not saved, because it would have held NaN or infinity."""


def non_finite_weights(module: torch.nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Such as ``"lm_head.weight has NaN"``, for this rank's shards. Infinity in a buffer is taken for a mask."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    kinds = find_non_finite(state)
    return [f"{name} has {kind}" for name, kind in kinds.items() if kind == "NaN" or name in parameters]


def by_design(module: torch.nn.Module) -> set[str]:
    """Before step 1, the findings that are part of the model: all but NaN in a weight that is trained."""
    trained = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    return set(non_finite_weights(module, module.state_dict())) - {f"{name} has NaN" for name in trained}


def non_finite_moments(optimizers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for optimizer in optimizers:
        moments = {
            f"{key} of {name}": value
            for name, state in optimizer["state"].items()
            for key, value in (state.items() if isinstance(state, Mapping) else [("state", state)])
        }
        for name, kind in find_non_finite(moments).items():
            # A single infinite number is a common start for "the smallest so far".
            if kind == "NaN" or moments[name].ndim:
                yield f"the optimizer's {name} has {kind}"


def non_finite_rates(optimizers: Sequence[Mapping[str, Any]]) -> list[str]:
    """The weights are still finite, but the first step of a resumed run would spoil them."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer["param_groups"]]
    return [f"the learning rate is {float(rate)}" for rate in rates if rate is not None and not math.isfinite(rate)]
