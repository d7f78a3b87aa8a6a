"""The weights outside the blocks, whose gathered copies last for a step and are then thrown away.

What a step does to ``module.parameters()``, such as zeroing, freezing or averaging, must reach the real shards. So
between two calls of the module those are its parameters, and only attributes such as ``head.weight`` give the copies.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_safety.compat.torch.autograd import edits
from lightning_safety.compat.torch.sharding.dtensor import Watched
from lightning_safety.parallel.runtime.writes import LOST


class Root(nn.Module):
    """The FSDP unit of all weights outside the blocks. Never called, it lets the user's module keep its class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        raise NotImplementedError


@dataclass
class _Weight:
    owner: nn.Module
    attribute: str
    name: str
    shard: nn.Parameter
    copy: nn.Parameter

    def __post_init__(self) -> None:
        self.shard_edits, self.copy_edits, self.trained = edits(self.shard), edits(self.copy), self.copy.requires_grad


class Copies:
    def __init__(self, owners: Mapping[str, nn.Module]) -> None:
        self._owners = {name: owner for name, owner in owners.items() if list(owner.parameters(recurse=False))}
        self._weights: list[_Weight] = []
        self._hidden = self._lost = False
        for owner in self._owners.values():  # FSDP's own hooks free the copies
            owner.register_state_dict_pre_hook(self._lose)
            owner.register_load_state_dict_pre_hook(self._lose)

    def make(self, gather: Callable[[], object]) -> None:
        shards = [
            (owner, attribute, f"{name}.{attribute}".lstrip("."), shard)
            for name, owner in self._owners.items()
            for attribute, shard in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        gather()
        weights = (_Weight(*shard, copy=getattr(*shard[:2])) for shard in shards)
        self._weights, self._lost = [weight for weight in weights if weight.copy is not weight.shard], False

    @property
    def stale(self) -> bool:
        return self._lost or any(edits(weight.shard) != weight.shard_edits for weight in self._weights)

    def hide(self) -> None:
        """Make the shards the parameters."""
        self._hidden = True
        for weight in self._weights:
            weight.owner.register_parameter(weight.attribute, weight.shard)
            vars(weight.owner)[weight.attribute] = weight.copy
            if type(weight.copy) is nn.Parameter:  # and not a tensor subclass, such as a fake tensor
                weight.copy.__class__ = Watched

    def show(self) -> None:
        """Make the copies the parameters, as FSDP and a model's forward expect."""
        if not self._hidden:
            return
        self._hidden = False
        for weight in self._weights:
            vars(weight.owner).pop(weight.attribute, None)
            if type(weight.copy) is Watched:
                weight.copy.__class__ = nn.Parameter  # type: ignore[assignment]
            weight.owner.register_parameter(weight.attribute, weight.copy)
            if weight.copy.requires_grad != weight.shard.requires_grad:  # one of them was frozen or thawed
                weight.copy.requires_grad = weight.shard.requires_grad = not weight.trained
            weight.trained = weight.copy.requires_grad

    def check(self) -> None:
        for weight in self._weights:
            if edits(weight.copy) != weight.copy_edits:
                raise RuntimeError(LOST.format(weight.name))

    def forget(self) -> None:
        self.show()
        self._weights = []

    def _lose(self, *_: Any) -> None:
        self.forget()
        self._lost = True
