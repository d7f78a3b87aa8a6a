"""Whole tensors from a sharded model, one at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.hf.weight_files import Tensors
from lightning_safety.compat.torch.sharding.dtensor import full
from lightning_safety.distributed.rendezvous import rendezvous_of
from lightning_safety.distributed.sync_check import Phase, checksum
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.runtime.state import StepPhase

T = TypeVar("T")
_DONE = -1


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A collective call, if the tensor is sharded."""
    with torch.inference_mode(False), torch.no_grad():  # torch 2.7 cannot gather a parameter in inference mode
        return full(tensor.detach())


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Ranks:
    """All the ranks that hold a part of one module."""

    def __init__(self, session: Session, timeout: timedelta) -> None:
        self._session, self._hosts = session, session.mesh.hosts
        self._rendezvous = rendezvous_of(session.mesh, timeout)
        self._lent: Mapping[str, torch.Tensor] | None = None

    @property
    def are_in_a_forward(self) -> bool:
        return self._session.phase is StepPhase.CALL

    @contextmanager
    def together(self, call: str, tensors: Mapping[str, torch.Tensor] | None = None) -> Iterator[None]:
        """Goes around collectives that the user's ``call`` needs. It raises unless every rank has made that call."""
        self._session.wait_for_blocks()
        with self._rendezvous.of_all_ranks(call, checksum([(name, t.shape) for name, t in (tensors or {}).items()])):
            self._session.mesh.checks[Phase.CALL] += 1  # by which an evaluation knows that its step needs all ranks
            yield

    def on_rank_zero(
        self, call: str, state: Tensors, work: Callable[[Callable[[str], torch.Tensor]], T], target: str = ""
    ) -> T | None:
        """Rank 0 does the work, with a function that reads any tensor of ``state`` whole into host memory.

        The others lend their shards on request, so whenever the work fails, it fails on all, and none is left waiting.
        A state without shards needs no other rank, but those that make the call for the same ``target`` wait for it.
        """
        shards = {name: value for name, value in state.items() if isinstance(value, DTensor)}
        read = partial(self._read, state)
        if self._lent is not None:  # push_to_hub calls save_pretrained
            return work(read)
        if not shards:
            with self._rendezvous.of_rank_zero(call, target):
                return work(read) if self._hosts.rank == 0 else None
        with self.together(call, shards), self._lending(shards):
            result = work(read) if self._hosts.rank == 0 else None
        return self._hosts.gather(result)[0]

    @contextmanager
    def _lending(self, shards: Mapping[str, torch.Tensor]) -> Iterator[None]:
        self._lent, tensors = shards, list(shards.values())
        with self._hosts.fail_together():
            try:
                while self._hosts.rank and (number := self._request(_DONE)) != _DONE:
                    whole(tensors[number])
                yield
            finally:
                self._lent = None
                if self._hosts.rank == 0:
                    self._request(_DONE)

    def _request(self, number: int) -> int:
        """Rank 0's number, on every rank."""
        return int(self._hosts.exchange([number])[0][0])

    def _read(self, state: Tensors, name: str) -> torch.Tensor:
        if isinstance(state[name], DTensor):
            self._request(list(self._lent or ()).index(name))
        return whole(state[name]).cpu()
