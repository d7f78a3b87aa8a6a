"""Expert parallelism in one block: each rank keeps some of the experts, and runs them for its whole group's tokens.

The experts are an FSDP unit of their own, but are gathered and freed with their block. So a block's collectives have
one order, with recomputation or without, and a rank that does not need the block can make the same ones in ``serve``.
"""

from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_safety.compat.experts import adapter_state
from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.distributed.collectives import all_gather, local_chunk, pad
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import checksum
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.session import Runtime
from lightning_safety.parallel.runtime.writes import check_none_written
from lightning_safety.parallel.transforms.experts.dispatch import Dispatcher, Offer, Round
from lightning_safety.parallel.transforms.experts.weights import OwnExperts
from lightning_safety.parallel.transforms.recompute import is_recomputed
from lightning_safety.parallel.wrapping import Arguments, Forward, Signature, wrap

_NOT_ONCE = (
    "{} did not run exactly once in a forward of its block. With expert_parallel_size the ranks meet there, so each "
    "must call it once, if need be with no tokens. Or train without expert_parallel_size."
)
_OWN_CHECKPOINT = (
    "{} is recomputed by a checkpoint of your own, but a rank that skipped this forward serves its tokens, and cannot "
    "know of that. Use activation_checkpointing=True instead, or run the model equally often on every rank."
)


class SharedExperts:
    """Make it before the block is split and sharded, and put ``around_block`` outside its recomputation."""

    def __init__(
        self, plan: BlockPlan, stack: Stack, left_out: Set[nn.Parameter], runtime: Runtime, mesh: Mesh, options: Options
    ) -> None:
        assert plan.experts is not None
        self._mesh, self._state, self._audit = mesh, runtime.states[stack], runtime.audit
        self._name, self._on_chunks = f"{plan.name}.{plan.experts.path}", plan.experts.on_chunks
        self._unit = plan.block.get_submodule(plan.experts.path)
        self._own = OwnExperts(self._unit, left_out, mesh, options)
        self._signature = Signature(self._own.base)
        self._dispatcher = Dispatcher(mesh.expert, self._own.held, options.compute_dtype)
        self._is_recomputed = partial(is_recomputed, plan.block, stack, self._state, options)
        self._calls, self._servers_do_not_recompute = 0, False  # as of the last forward

        runtime.lockstep.services[plan.block] = partial(self._serve, self._unit.forward)
        wrap(self._unit, torch.compiler.disable(self._route))  # its sizes depend on the routing
        plan.block.register_forward_pre_hook(self._gather, prepend=True, with_kwargs=True)

    def around_block(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._calls = 0
        with set_checkpoint_early_stop(False):  # where recomputation would stop, a rank that only serves cannot know
            output = inner(*args, **kwargs)
        if not self._calls:
            raise ValueError(_NOT_ONCE.format(self._name))
        if self._audit.is_on:
            check_none_written(self._unit, self._unit.named_parameters(self._name))
        return fsdp.leave(self._unit, output)

    def _gather(self, _: nn.Module, args: Any, kwargs: Any) -> Arguments:
        """It follows the block's own gathering, and like that needs the inputs before any wrapper has had them."""
        return fsdp.enter_with(self._unit, args, kwargs)

    def _route(self, inner: Forward, *args: Any, **kwargs: Any) -> Tensor:
        if self._calls and not in_backward():
            raise ValueError(_NOT_ONCE.format(self._name))
        if self._servers_do_not_recompute and in_backward():
            raise ValueError(_OWN_CHECKPOINT.format(self._name))
        self._calls += 1
        given = self._signature.named(args, kwargs)
        hidden, choices, weights = (given[name] for name in self._signature.names[:3])
        tensor = self._mesh.tensor
        if tensor.size == 1 or (self._on_chunks and self._state.length is not None):
            return self._send(inner, hidden, choices, weights)
        # The tensor-parallel ranks have the same tokens, so each sends a part of them.
        mine = (local_chunk(pad(each, 0, tensor.size), 0, tensor) for each in (hidden, choices, weights))
        return all_gather(self._send(inner, *mine), 0, tensor)[: len(hidden)]

    def _send(self, experts: Forward, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        needs_gradient = hidden.requires_grad and torch.is_grad_enabled()
        offer = Offer(self._adapters(), hidden.shape[-1], needs_gradient, in_backward() or self._is_recomputed())
        agreed = self._dispatcher.agree(choices, offer)
        self._servers_do_not_recompute = agreed.has_servers and not agreed.is_recomputed
        return self._dispatcher.route(experts, agreed, hidden, choices, weights)

    def _serve(self, experts: Forward, token: Tensor, trained: Tensor) -> Tensor:
        """The inside of a dummy forward. ``token`` stands for the block's input, and ``trained`` for its weights."""

        def agree() -> Round:
            return self._dispatcher.agree(token.new_zeros(0), Offer(self._adapters()))

        def run(start: Tensor) -> Tensor:
            served = self._dispatcher.serve(experts, agree() if in_backward() else agreed)
            return (start + served.sum()).sin()  # it saves its input, so backward begins by recomputing, as a block's

        (token,) = fsdp.enter(self._unit, token)
        agreed, start = agree(), token + trained
        result = checkpoint(run, start, use_reentrant=False) if agreed.is_recomputed else run(start)
        return fsdp.leave(self._unit, result)

    def _adapters(self) -> int:
        return checksum(repr(list(map(adapter_state, self._own.adapters))))
