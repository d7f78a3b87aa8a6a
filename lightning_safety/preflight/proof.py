"""The proof itself: a twin goes through ``parallelize``, and must compute what an unsplit one does.

Both take two steps, since some faults need what an earlier one left behind, as in memory that a kernel does not write.
Every function here is collective, and ends the same way on all ranks.
"""

import traceback
import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_safety.compat.torch.graph import leaves
from lightning_safety.compat.torch.kernels.matmul import full_float32
from lightning_safety.compat.transformers.models import take_over_checkpointing
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import seeded
from lightning_safety.distributed.sync_check import Phase, checksum
from lightning_safety.parallel.loss.logits import Unfusable
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.parallelize import parallelize
from lightning_safety.parallel.plan.module import Original
from lightning_safety.parallel.plan.tensor_parallel.styles import Styles
from lightning_safety.parallel.runtime.cache import watch_calls
from lightning_safety.parallel.runtime.documents.packing import PaddingKept
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.parallel.transforms.sequence import SequenceSplit
from lightning_safety.preflight.probe import Batch, Probe, batches, differences, first_stray
from lightning_safety.preflight.twin import Twin, build_guide

_ROUNDING = 1e-6
_proved: set[Hashable] = set()


class Unproved(Exception):
    """No twin could be built and run, so nothing is known. The message says why."""


class Inexact(Exception):
    """The split twin failed, or computed something else. The message says where."""


def prove(model: Any, styles: Styles, mesh: Mesh, options: Options) -> set[nn.Module]:
    """Returns the model's modules whose twins ran, and for which the proof therefore holds."""
    original = Original(styles, options.compute_dtype)
    options = replace(options, precision="32-true", compile=False, cpu_offload=False, tensor_parallel_plan={})
    has_head = model.get_output_embeddings() is not None
    options = replace(options, float8=False, fused_loss=options.fused_loss and has_head)
    with seeded(0, mesh.device), torch.inference_mode(False), full_float32(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", PaddingKept)  # or the proof would hold for an option that did nothing
        with mesh.hosts.fail_together(_verdict):
            guide = build_guide(model, options.tensor_parallel_size, options.expert_parallel_size)
        try:
            return _compare(model, guide, original, mesh, options, seed=1)
        except Inexact:  # rounding can tip a router's near tie, but hardly again with other weights
            return _compare(model, guide, original, mesh, options, seed=2)


def _compare(
    model: Any, guide: nn.Module, original: Original, mesh: Mesh, options: Options, seed: int
) -> set[nn.Module]:
    sequence, styles = SequenceSplit.of(mesh, options), original.styles
    with mesh.hosts.fail_together(_verdict):
        plain, twin = (Twin(model, guide, mesh.device, seed) for _ in range(2))
        given = batches(plain.model, sequence.size, mesh.device, options.padding_free)
        wholes = _run_whole(plain.model, given, options)
    ran = {name for whole in wholes for name in whole.modules}
    covered = {module for name, module in model.named_modules() if name in ran}

    # The results identify what the twin computes, whichever function or setting made it so.
    parts = tuple((type(module).forward, styles.get(module)) for module in model.modules())
    key = (parts, checksum([whole.outputs for whole in wholes]), repr(options), original.dtype, mesh.topology)
    if not mesh.hosts.any([twin.patched or key not in _proved])[0]:
        return covered

    with mesh.hosts.fail_together(_verdict):  # the twin's sizes may not suit the mesh, though the model's do
        twin_styles = {part: style for module, style in styles.items() if (part := twin.of(module)) is not None}
        session = parallelize(twin.model, mesh, options, Original(twin_styles, original.dtype))
    for number, (batch, whole) in enumerate(zip(given, wholes, strict=True), 1):
        with mesh.hosts.fail_together(partial(_verdict, split_twin=twin.model)):
            split = _step_split(twin.model, batch, session)
        if difference := min(filter(None, mesh.hosts.gather(next(differences(whole, split), None))), default=None):
            with mesh.hosts.fail_together(_verdict):
                _check_steady(Twin(model, guide, mesh.device, seed).model, given, wholes, options)
            stray = min(filter(None, mesh.hosts.gather(first_stray(whole, split, sequence, mesh))), default=None)
            what, error = difference if stray is None else (f"the output of {stray[1]}", stray[2])
            raise Inexact(f"{what} is the first to differ from the unsplit twin's, by {error:.1%} in step {number}")
    _proved.add(key)
    return covered


def _run_whole(model: nn.Module, given: list[Batch], options: Options) -> list[Probe]:
    # Packed documents are kept apart in every layout, and here by the model's own attention under a mask.
    watch_calls(model, states={}, announce=lambda _: None, builds_masks=True)
    for module in model.modules():  # the model's own recomputation would not keep them so
        take_over_checkpointing(module)
    return [_step_whole(model, batch, options) for batch in given]


def _step_whole(model: nn.Module, batch: Batch, options: Options) -> Probe:
    whole, streams = Probe(options.padding_free), _random_state(batch)
    loss = whole.forward(model, batch)
    if _random_state(batch) != streams:
        (again := Probe(options.padding_free)).forward(model, batch)
        if any(not torch.allclose(again.outputs[name], value, 1e-4, 1e-5) for name, value in whole.outputs.items()):
            raise ValueError("it draws random numbers other than for dropout")
    if not {leaf for leaf in leaves([loss]) if isinstance(leaf, nn.Parameter)} <= set(model.parameters()):
        raise ValueError("a hook or a patch uses weights from outside the twin")
    loss.backward()
    whole.descend(model)
    if not all(tensor.isfinite().all() for tensor in (loss, *whole.gradients.values())):
        raise ValueError("its results with random weights are not finite")
    return whole


def _check_steady(model: nn.Module, given: list[Batch], wholes: list[Probe], options: Options) -> None:
    """A difference says nothing about a twin that blows up the last bits of its weights as much."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.data *= 1 + torch.randn_like(parameter) * _ROUNDING
    if any(map(any, map(differences, wholes, _run_whole(model, given, options)))):
        raise ValueError("with random weights, rounding alone changes its results")


def _step_split(model: nn.Module, batch: Batch, session: Session) -> Probe:
    split = Probe(session.options.padding_free)
    with session.step(session.agree(Phase.SETUP), backward_follows=True):
        loss = split.forward(model, batch)
    session.finish_forward()
    with session.backward(loss) as loss:
        loss.backward()
    session.rest()
    split.descend(model)
    return split


def _verdict(error: Exception, split_twin: nn.Module | None = None) -> Exception:
    """Only a failure of the split twin counts against the layout."""
    if isinstance(error, Unfusable):  # no fault of the layout
        return error
    reason = " ".join(str(error).split())[:300].rstrip(".")
    reason = reason if type(error) in (ValueError, PaddingKept) else f"{type(error).__name__}: {reason}"
    return Unproved(reason) if split_twin is None else Inexact(f"{_culprit(error, split_twin)} fails ({reason})")


def _culprit(error: Exception, twin: nn.Module) -> str:
    """The innermost module that was running."""
    names = {id(module): name for name, module in twin.named_modules()}
    running = [names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, reversed(running)), "the step")


def _random_state(batch: Batch) -> int:
    device = batch["input_ids"].device
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return checksum([torch.get_rng_state(), on_device])
