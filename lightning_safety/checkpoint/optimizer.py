"""Optimizer state by parameter name, since positions mean nothing to a model that was built another way.

Only state that exists is saved and restored: no step is taken to create any, so Adam's counters stay as they are.
"""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_safety.checkpoint.load import shard_like, some


def optimizer_state(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> dict[str, Any]:
    names = [name for group in _names_by_group(optimizer, module) for name in group]
    state = optimizer.state_dict()
    return state | {
        "state": {names[index]: values for index, values in state["state"].items()},
        "param_groups": [group | {"params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def set_optimizer_state(optimizer: torch.optim.Optimizer, module: torch.nn.Module, state: Mapping[str, Any]) -> None:
    groups, stored = _names_by_group(optimizer, module), state["param_groups"]
    if any(isinstance(entry, int) for group in stored for entry in group["params"]):
        optimizer.load_state_dict({**state, "state": _sharded(optimizer, state["state"])})
        return
    here = {f"{name} (group {index})" for index, names in enumerate(groups) for name in names}
    there = {f"{name} (group {index})" for index, group in enumerate(stored) for name in group["params"]}
    if here != there:
        raise ValueError(
            f"The checkpoint's optimizer and this one differ in their parameters: {some(sorted(here ^ there))}. "
            "Freeze and group the parameters as they were when it was saved, or export it and start a new run."
        )
    groups_in_order = [group | {"params": names} for group, names in zip(stored, groups, strict=True)]
    optimizer.load_state_dict({**state, "param_groups": groups_in_order})


def _sharded(optimizer: torch.optim.Optimizer, by_position: Mapping[int, Any]) -> dict[int, Any]:
    """The state that another strategy saved, which is whole and has no names."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {
        index: {key: shard_like(parameter, value) for key, value in by_position[index].items()}
        for index, parameter in enumerate(parameters)
        if index in by_position
    }


def _names_by_group(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [
        [names.get(id(parameter), f"unnamed.{number}.{index}") for index, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]
