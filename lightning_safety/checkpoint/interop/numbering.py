"""Another strategy's optimizer state as a plain optimizer numbers it, however it tells its parameters apart.

| Written by | A parameter is known by |
|---|---|
| A single device, or DDP | Its position in the optimizer |
| ``FSDPStrategy`` and ``ModelParallelStrategy``, in one file | Its position in the *module* |
| The same, in a folder | Its name |
"""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_safety.checkpoint.interop.foreign import unwrapped
from lightning_safety.checkpoint.optimizer import names_by_group, require_same_groups

Weights = Mapping[str, torch.Tensor]


def by_position(optimizer: torch.optim.Optimizer, module: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    if "param_groups" not in state:  # the optimizer has a form of its own
        return dict(state)
    groups = names_by_group(optimizer, module)
    in_optimizer, weights = [name for group in groups for name in group], dict(module.named_parameters())
    keys = [key for group in state["param_groups"] for key in group["params"]]
    if all(isinstance(key, str) for key in keys):
        names = {key: unwrapped(key, weights) for key in keys}
    elif _counts_in_module(keys, state["state"], in_optimizer, weights):
        names = dict(enumerate(weights))
    else:
        names = dict(enumerate(in_optimizer))
    stored = [[names.get(key, f"number {key}") for key in group["params"]] for group in state["param_groups"]]
    require_same_groups(groups, stored)
    position = {name: number for number, name in enumerate(in_optimizer)}
    return {
        **state,
        "state": {position[names[key]]: state["state"][key] for key in keys if key in state["state"]},
        "param_groups": [
            group | {"params": [position[name] for name in its_names]}
            for group, its_names in zip(state["param_groups"], groups, strict=True)
        ],
    }


def _counts_in_module(keys: list[int], states: Mapping[int, Any], in_optimizer: list[str], weights: Weights) -> bool:
    """Nothing in a file says who wrote it. But an optimizer's own numbers run from 0 without a gap.

    So may the module's, since each group's are sorted. Then the shapes tell, or else the order of the state, which is
    still that of the optimizer (``ModelParallelStrategy``) or of the names (``FSDPStrategy``).
    """
    in_module = list(weights)
    if keys != list(range(len(keys))):
        return True
    if len(keys) != len(in_optimizer) or set(in_module[: len(keys)]) != set(in_optimizer):
        return False

    def fitting(names: list[str]) -> int:
        shapes = ((key, getattr(value, "shape", None)) for key in states for value in states[key].values())
        return sum(shape == weights[names[key]].shape for key, shape in shapes)

    if fitting(in_module) != fitting(in_optimizer):
        return fitting(in_module) > fitting(in_optimizer)
    names = [in_module[key] for key in states]
    stepped = set(names)
    return list(states) != sorted(states) and names in (sorted(names), [n for n in in_optimizer if n in stepped])
