"""Each rank steps its own shard of a weight, so all ranks' optimizers must have the same hyperparameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.sync_check import RanksOutOfStep, checksum

Hyperparameters = dict[tuple[int, str], list[float]]  # by parameter group and name


class Agreed:
    """The ranks compare their hyperparameters after forward, and again before the step if any has changed its own.

    A rank that has done so alone may find that the others have stepped already. It then steps as they did, so that the
    weights stay whole, and the next step raises the error.
    """

    def __init__(self) -> None:
        self._proposed: Hyperparameters | None = None
        self._values: dict[tuple[int, str], Any] = {}
        self._steps: list[tuple[int, Hyperparameters]] = []  # the last two, as this rank meant to take them

    def propose(self, optimizer: Optimizer) -> int:
        """A checksum of the hyperparameters as they are after forward, and of those of the last step."""
        self._proposed = hyperparameters(optimizer)
        self._values = {(group, name): _snapshot(optimizer.param_groups[group][name]) for group, name in self._proposed}
        return checksum(ascii((self._steps[-1:], self._proposed)))

    def before_step(self, number: int, optimizer: Optimizer) -> tuple[int, bool]:
        """A checksum for the ranks to compare, and whether this one has changed anything since ``propose``."""
        self._steps = [*self._steps[-1:], (number, own := hyperparameters(optimizer))]
        return checksum(ascii(self._steps)), number > 0 or ascii(own) != ascii(self._proposed)

    def require_equal(self, hosts: HostGroup, when: str) -> None:
        """A collective call."""
        for everyone in zip(*hosts.gather(self._steps), strict=False):
            _require_equal(everyone, when)

    @contextmanager
    def restored(self, optimizer: Optimizer) -> Iterator[None]:
        groups = optimizer.param_groups
        own = {(group, name): groups[group].get(name) for group, name in self._values}
        for (group, name), value in self._values.items():
            groups[group][name] = value
        yield
        for (group, name), value in own.items():
            groups[group][name] = value


def hyperparameters(optimizer: Optimizer) -> Hyperparameters:
    """The numbers in the parameter groups, but for tensors on the device, which could not be read without a wait."""
    return {
        (index, name): numbers
        for index, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in ("params", "param_names") and (numbers := list(_numbers(value)))
    }


def _require_equal(everyone: Sequence[tuple[int, Hyperparameters]], when: str) -> None:
    """Each rank names its optimizer by number. The last digits may differ, as two machines' math libraries do."""
    optimizer, first = everyone[0]
    for rank, (their_optimizer, theirs) in enumerate(everyone):
        if their_optimizer != optimizer:
            raise RanksOutOfStep(
                f"The ranks are out of step{when}: rank 0 steps optimizer {optimizer} and rank {rank} optimizer "
                f"{their_optimizer}. Each rank has a shard of every weight, so all must step the same one."
            )
        for group, name in sorted(first.keys() | theirs.keys()):
            one, other = first.get((group, name), []), theirs.get((group, name), [])
            if len(one) != len(other) or not np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True):
                raise RanksOutOfStep(
                    f"The optimizer's {'learning rate' if name == 'lr' else name} in parameter group {group} is "
                    f"{_show(one)} on rank 0 and {_show(other)} on rank {rank}{when}. Each rank steps its own shard "
                    "of every weight, so the step was not taken. Set it from values that all ranks share, such as "
                    "trainer.global_step or a metric that is logged with sync_dist=True."
                )


def _snapshot(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy(value)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.is_cpu and value.numel() == 1):
        yield float(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _numbers(item)


def _show(numbers: list[float]) -> str:
    return ", ".join(f"{number:.10g}" for number in numbers) or "missing"
