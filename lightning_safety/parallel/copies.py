"""``copy.deepcopy`` of a sharded module, as weight averaging and a moving-average teacher make it.

The copy is the module as it was before it was parallelized, with shards of its own that are laid out like the
original's. It is no FSDP unit and is not split: a call gathers its weights block by block, and computes in full.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.compat.torch.sharding.dtensor import full
from lightning_safety.compat.torch.sharding.foreach import take_mixed_lists
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, sync_check
from lightning_safety.parallel.four_bit import layers
from lightning_safety.parallel.four_bit.packed import packed_in
from lightning_safety.parallel.plan.structure import has_forward
from lightning_safety.parallel.runtime.cache import watch_calls
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.wrapping import Forward, standing_in, wrap

_OUR_PACKAGES = ("lightning_safety.", "torch.distributed.")
_ABSENT, _OUTERMOST = object(), object()
_REMEDY = "Make the copy in __init__, setup or configure_model, where it is sharded like the rest of the module."

Snapshot = Mapping[nn.Module, tuple[type, dict[str, Any]]]


def snapshot(module: nn.Module) -> Snapshot:
    """The class and the attributes of each part, to be taken before the module is parallelized."""
    return {part: (type(part), dict(vars(part))) for part in module.modules()}


def allow_copies(before: Snapshot, session: Session) -> None:
    """Have ``copy.deepcopy`` leave out all that has been done to these parts since the snapshot."""
    take_mixed_lists()
    for part, (kind, was) in before.items():
        if packed_in(part):  # its weights stay in 4 bits
            kind, attributes = layers.unsplit(part)
            was = was | attributes
        undo = {name: was.get(name, _ABSENT) for name, now in vars(part).items() if now is not was.get(name, _ABSENT)}
        if undo or next(part.parameters(), None) is not None:
            vars(part)["__deepcopy__"] = _Copier(part, kind, undo, isinstance(part, FSDPModule), session)


@dataclass(frozen=True, eq=False, repr=False)
class _Copier:
    """One part's ``__deepcopy__``."""

    module: nn.Module
    kind: type
    undo: Mapping[str, Any]
    is_block: bool
    session: Session

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        in_a_step = fsdp.copies(self.module).items() if isinstance(self.module, FSDPModule) else ()
        shards = {gathered: shard for shard, gathered in in_a_step}
        for found in self.module.parameters():
            # torch's own way would copy the mesh too.
            if id(found) not in memo and isinstance(shard := shards.get(found, found), DTensor):
                memo[id(found)] = nn.Parameter(shard.detach().clone(), shard.requires_grad)
        memo.setdefault(id(_OUTERMOST), self)
        with self._as_it_was():
            twin = copy.deepcopy(self.module, memo)
        undo = {"forward": vars(twin).get("forward", _ABSENT)}
        if layers.goes_around(self.module):
            layers.go_around(twin)
        if memo[id(_OUTERMOST)] is self:
            del memo[id(_OUTERMOST)]
            watch_calls(twin, states={}, announce=lambda _: None)  # it keeps packed documents apart, like the original
        if has_forward(twin):
            wrap(twin, partial(_with_whole_weights, twin, self.session))
        vars(twin)["__deepcopy__"] = replace(self, module=twin, undo=undo)
        return twin

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        module, kind, attributes = self.module, type(self.module), vars(self.module)
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        plain = {
            name: _without_ours(value) if name.endswith("_hooks") and isinstance(value, dict) else value
            for name, value in {**attributes, **self.undo}.items()
            if not (value is _ABSENT or name in parameters or (hasattr(self.kind, name) and _is_ours(value)))
        }
        if not hasattr(self.kind, "__deepcopy__"):
            plain["__deepcopy__"] = None  # were it missing, PEFT's wrappers would hand out that of the model inside
        module.__dict__, module.__class__ = plain, self.kind
        try:
            yield
        finally:
            module.__dict__, module.__class__ = attributes, kind


def _without_ours(hooks: dict[Any, Any]) -> dict[Any, Any]:
    return type(hooks)((key, hook) for key, hook in hooks.items() if not _is_ours(hook))


def _is_ours(value: Any) -> bool:
    """Whether it is a hook or a wrapper of ours or of FSDP's. In a copy, it would go on acting on the original."""
    function = value.func if isinstance(value, partial) else value
    if not callable(function):
        return False
    homes = getattr(function, "__module__", None), getattr(function, "__globals__", {}).get("__name__")
    return any(str(home).startswith(_OUR_PACKAGES) for home in homes)


def _with_whole_weights(module: nn.Module, session: Session, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not (shards := dict(_shards_outside_blocks(module))):  # an outer module has gathered them
        return inner(*args, **kwargs)
    try:
        session.wait_for_blocks()
        sync_check(session.mesh, Message(Phase.CALL))
    except RanksOutOfStep as error:
        raise RanksOutOfStep(
            f"A copy that was made of the sharded model must be called equally often on every rank. {_REMEDY}"
        ) from error
    whole = {shard: _gather(shard) for shard in dict.fromkeys(shards.values())}
    with standing_in({slot: whole[shard] for slot, shard in shards.items()}):
        return inner(*args, **kwargs)


def _shards_outside_blocks(module: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(parameter, DTensor) and name not in vars(module):
            yield (module, name), parameter
    for child in module.children():
        if not getattr(vars(child).get("__deepcopy__"), "is_block", False):
            yield from _shards_outside_blocks(child)


def _gather(shard: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():  # torch 2.7 cannot gather a parameter in inference mode
        whole = full(shard).detach()
    if shard.requires_grad and torch.is_grad_enabled():
        whole.requires_grad_().register_hook(_refuse_gradient)
    return whole


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "A gradient reached a copy that was made of the sharded model, and such a copy cannot be trained. If it is a "
        f"teacher, freeze it with requires_grad_(False). Otherwise, it must exist before sharding. {_REMEDY}"
    )
