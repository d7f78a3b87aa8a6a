"""Optimizer state by parameter name, since positions mean nothing to a model that was built another way.

Only state that exists is saved and restored: no step is taken to create any, so Adam's counters stay as they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_safety.checkpoint.contents import replace_leaves
from lightning_safety.checkpoint.load import shard_like, some
from lightning_safety.compat import torchao
from lightning_safety.parallel.optimizers.kinds import family, lineage
from lightning_safety.parallel.optimizers.quantized import Quantized

# What ``state_dict`` gave, if that was not in torch's form. The entries by name then say whose its tensors are.
_OWN_FORM = "own_form"
_QUANTIZED = "$quantized"


def optimizer_state(optimizer: Optimizer, module: torch.nn.Module) -> dict[str, Any]:
    groups, state = names_by_group(optimizer, module), optimizer.state_dict()
    names = [name for group in groups for name in group]
    if _has_torchs_form(state, len(names)):
        named = state | {
            "state": {names[index]: values for index, values in state["state"].items()},
            "param_groups": [g | {"params": [names[i] for i in g["params"]]} for g in state["param_groups"]],
        }
    else:
        by_name = {
            name: member.state[parameter]
            for member in family(optimizer)
            for name, parameter in module.named_parameters()
            if getattr(member, "state", {}).get(parameter)
        }
        rates = [{"params": g, "lr": own.get("lr")} for g, own in zip(groups, optimizer.param_groups, strict=True)]
        named = {"state": by_name, "param_groups": rates, _OWN_FORM: state}
    stored: dict[int, Any] = {}  # so that a moment that occurs twice is stored once
    return replace_leaves(named, lambda _, value: stored.setdefault(id(value), _stored(value)))


def set_optimizer_state(optimizer: Optimizer, module: torch.nn.Module, state: Mapping[str, Any]) -> None:
    state = _restored(dict(state))
    if (stored := state.get("param_groups")) is None:
        raise ValueError(
            f"The checkpoint has the state of {type(optimizer).__name__} in a form of its own, from another strategy, "
            "and we cannot tell which weights its tensors belong to. Load the weights alone, and start a new run."
        )
    if any(isinstance(entry, int) for group in stored for entry in group["params"]):
        optimizer.load_state_dict({**state, "state": _sharded(optimizer, state["state"])})
    else:
        _load_by_name(optimizer, module, state)
    for member in family(optimizer):
        if torchao.ADAM in lineage(member):  # and not a wrapper that shows the same state as its own
            _give_plain_weights_torchaos_moments(member)
    _require_a_taker_of_quantized(optimizer)


def _load_by_name(optimizer: Optimizer, module: torch.nn.Module, state: Mapping[str, Any]) -> None:
    groups, stored = names_by_group(optimizer, module), state["param_groups"]
    require_same_groups(groups, [group["params"] for group in stored], in_order=_OWN_FORM in state)
    if _OWN_FORM in state:
        optimizer.load_state_dict(state[_OWN_FORM])
    else:
        groups_in_order = [group | {"params": names} for group, names in zip(stored, groups, strict=True)]
        optimizer.load_state_dict({**state, "param_groups": groups_in_order})
    for member in family(optimizer):
        if "transformers.Adafactor" in lineage(member):  # it keeps fp32, which torch has rounded to the weight's dtype
            named = ((p, state["state"].get(name)) for name, p in module.named_parameters() if p in member.state)
            member.state.update({parameter: dict(values) for parameter, values in named if values})


def _give_plain_weights_torchaos_moments(optimizer: Optimizer) -> None:
    """Without our strategy, nothing stands between a ``Quantized`` and the optimizer's own code."""
    for weight, key in _quantized_in(optimizer):
        if not isinstance(weight, DTensor):
            values = optimizer.state[weight]
            values[key] = torchao.new_moment(optimizer, key, weight, values[key].whole_parts())


def _require_a_taker_of_quantized(optimizer: Optimizer) -> None:
    members = family(optimizer)
    if any(map(_quantized_in, members)) and not any(torchao.ADAM in lineage(member) for member in members):
        raise ValueError(
            f"The checkpoint has the quantized moments of torchao's low-bit Adam, which {type(optimizer).__name__} "
            "cannot use. Build the optimizer as it was when it was saved, or load the weights alone."
        )


def _quantized_in(optimizer: Optimizer) -> list[tuple[torch.Tensor, str]]:
    states = [(weight, values) for weight, values in getattr(optimizer, "state", {}).items() if type(values) is dict]
    return [(weight, key) for weight, values in states for key in values if isinstance(values[key], Quantized)]


def _has_torchs_form(state: Any, parameters: int) -> bool:
    if not (isinstance(state, dict) and {"state", "param_groups"} <= state.keys()):
        return False
    positions = [position for group in state["param_groups"] for position in group["params"]]
    return positions == list(range(parameters)) and set(state["state"]) <= set(positions)


def require_same_groups(live: Sequence[list[str]], stored: Sequence[list[str]], in_order: bool = False) -> None:
    def described(groups: Sequence[list[str]]) -> set[str]:
        return {
            f"{name} (group {index}, place {place})" if in_order else f"{name} (group {index})"
            for index, names in enumerate(groups)
            for place, name in enumerate(names)
        }

    if different := described(live) ^ described(stored):
        raise ValueError(
            f"The checkpoint's optimizer and this one differ in their parameters: {some(sorted(different))}. "
            "Freeze and group the parameters as they were when it was saved, or export it and start a new run."
        )


def _stored(value: Any) -> Any:
    return {_QUANTIZED: (moment.codes, moment.scale)} if (moment := Quantized.of(value)) else value


def _restored(value: Any) -> Any:
    if type(value) is dict:
        return Quantized(*value[_QUANTIZED]) if _QUANTIZED in value else {k: _restored(v) for k, v in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value


def _sharded(optimizer: Optimizer, by_position: Mapping[int, Any]) -> dict[int, Any]:
    """The state that another strategy saved, which is whole and has no names."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {
        index: {key: Quantized.of(value) or shard_like(parameter, value) for key, value in by_position[index].items()}
        for index, parameter in enumerate(parameters)
        if index in by_position
    }


def names_by_group(optimizer: Optimizer, module: torch.nn.Module) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [
        [names.get(id(parameter), f"unnamed.{number}.{index}") for index, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]
