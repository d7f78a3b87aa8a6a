"""Backward passes that a step starts by itself: ``loss.backward()`` and ``torch.autograd.grad``.

FSDP takes any backward for the step's last, and frees the weights that the step is still using. So each one that
reaches the module is caught on its way into autograd's engine, and run as the session runs its own.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.graph import BackwardPass, engine_intercepted, leaves
from lightning_safety.distributed.collectives import mean
from lightning_safety.parallel.runtime.gradients import gradients_set_aside
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.runtime.state import StepPhase

Engine = Callable[[BackwardPass], Any]


class UserAutograd:
    def __init__(self, session: Session, weigh: Callable[[Tensor], Tensor]) -> None:
        """``weigh`` ends the forward pass, and gives a loss its weight."""
        self._session, self._weigh = session, weigh

    def supported(self) -> AbstractContextManager[None]:
        return engine_intercepted(self._run)

    def _run(self, engine: Engine, given: BackwardPass) -> Any:
        session = self._session
        if in_backward() or session.phase is StepPhase.BACKWARD:
            return engine(given)
        parameters, copies = set(session.parameters), session.gathered_copies()
        if given.accumulate_grad:
            ours = parameters.union(copies.values())
            trains = any(tensor in ours for tensor in given.inputs or leaves(given.outputs))
        else:
            trains = any(isinstance(tensor, DTensor) and tensor in parameters for tensor in given.inputs)
        if not trains:
            return self._side_backward(engine, given)
        if given.create_graph or not (given.accumulate_grad or parameters.issuperset(given.inputs)):
            raise ValueError(
                "The gradients of sharded parameters are reduced over the ranks, so they cannot be differentiated "
                "again (create_graph=True), or come from one torch.autograd.grad with those of other tensors. Ask for "
                "the parameters' gradients alone, and without create_graph."
            )
        # FSDP's gradients arrive at the copies, and a penalty's at the shards.
        translated = given._replace(inputs=(*given.inputs, *(copies[x] for x in given.inputs if x in copies)))
        if given.accumulate_grad:
            return self._backward(engine, translated)
        with gradients_set_aside(session.parameters) as gradients:
            self._backward(engine, translated._replace(allow_unreachable=True, accumulate_grad=True))
        found = dict(zip(session.parameters, gradients, strict=True))
        if not given.allow_unreachable and any(found[parameter] is None for parameter in given.inputs):
            raise RuntimeError(
                "torch.autograd.grad was asked for a parameter that no rank used. Set allow_unused=True."
            )
        return tuple(found[parameter] for parameter in given.inputs)

    def _backward(self, engine: Engine, given: BackwardPass) -> Any:
        """Accumulate into the shards, as ``manual_backward`` does."""
        session, (loss, *others) = self._session, given.outputs
        with torch.enable_grad():
            if not others and loss.numel() == 1:
                loss = self._weigh(loss)
            else:
                session.finish_forward()
            with session.backward(loss, only_one=False, inputs=given.inputs) as loss:
                return engine(given._replace(outputs=(loss, *others)))

    def _side_backward(self, engine: Engine, given: BackwardPass) -> Any:
        session, mesh = self._session, self._session.mesh
        with session.side_backward(given.retain_graph, given.create_graph) as reached:
            gradients = engine(given)
        if mesh.topology.model_parallel_size == 1 or not (reached or session.options.fused_loss):
            return gradients
        if given.create_graph and reached:
            raise ValueError(
                "torch.autograd.grad with create_graph=True differentiates the backward pass, which tensor and context "
                "parallelism cannot do. Train without tensor_parallel_size and context_parallel_size."
            )
        # Each rank has the gradient of its own share of the work; see ``collectives``.
        return gradients and tuple(g if g is None else mean(g, mesh.tensor, mesh.context) for g in gradients)
