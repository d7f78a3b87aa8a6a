"""FSDP2's private state: its hooks, driven by hand, its records of parameters, and its mean over ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """FSDP keeps the tensors that it first gathered into. Made in inference mode, they could never be trained."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def enter(unit: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Do what FSDP does before ``unit.forward``: gather its weights, and have backward reduce their gradients."""
    # On a GPU, torch 2.7 to 2.11 fail on a root that has no arguments at all.
    return enter_with(unit, inputs, {"unused": None})[0]


def enter_with(unit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """``enter``, for any arguments. Go on with those that it returns."""
    with outside_inference_mode():
        return unit._get_fsdp_state()._pre_forward(unit, args, kwargs)


def leave(unit: Any, output: Any) -> Any:
    """Do what FSDP does after ``unit.forward``: free its weights, and have backward gather them again."""
    return unit._get_fsdp_state()._post_forward(unit, (), output)


def remove_hooks(unit: Any) -> None:
    """From now on, only ``enter`` and ``leave`` gather and free the unit, and no call of it."""
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()


def gather_local_parts(unit: Any) -> None:
    """Have weights that were DTensors before FSDP cut them be gathered as their plain local parts."""
    for weight in records(unit):
        weight.is_dtensor, weight._unsharded_dtensor_spec = False, None


def units_in(block: nn.Module) -> list[Any]:
    """The block, and the units inside it."""
    return [part for part in block.modules() if isinstance(part, FSDPModule)]


def wait_for_edits(root: Any) -> None:
    """Have FSDP's streams wait for the work so far, which may have edited shards. They do on entering a root only."""
    state = root._get_fsdp_state()
    for stream in (state._comm_ctx.all_gather_copy_in_stream, state._comm_ctx.all_gather_stream):
        stream.wait_stream(state._device_handle.current_stream())


def _group(unit: Any) -> Any:
    """None for a unit without parameters of its own."""
    return unit._get_fsdp_state()._fsdp_param_group


def records(unit: Any) -> list[Any]:
    """What FSDP keeps for each of the unit's parameters."""
    return group.fsdp_params if (group := _group(unit)) else []


def copies(unit: Any) -> dict[nn.Parameter, nn.Parameter]:
    """The gathered copy of each shard, once there has been one. It has values only while the unit is gathered."""
    return {w.sharded_param: w._unsharded_param for w in records(unit) if hasattr(w, "_unsharded_param")}


def replacements(unit: Any) -> Iterator[nn.Parameter]:
    """Parameters that somebody has put in the place of the unit's."""
    for weight in records(unit):
        found = weight._module_info.module._parameters.get(weight._module_info.param_name)
        if not (found is None or found is weight.sharded_param or found is vars(weight).get("_unsharded_param")):
            yield found


def is_gathered(unit: Any) -> bool:
    return (group := _group(unit)) is not None and group.is_unsharded


def trained_dtypes(unit: Any) -> set[torch.dtype]:
    return {weight.sharded_param.dtype for weight in records(unit) if weight.sharded_param.requires_grad}


def before_backward(unit: Any, notify: Callable[[], None]) -> None:
    """Call ``notify`` whenever a backward pass reaches the unit, before FSDP gathers anything for it."""
    if (group := _group(unit)) is None:
        return
    gather = group.pre_backward

    def pre_backward(*arguments: Any) -> None:
        notify()
        gather(*arguments)

    group.pre_backward = pre_backward


def expect_gradients(unit: Any) -> None:
    """FSDP fixes the dtypes of gradients at a unit's first use, and has none for one that was frozen then."""
    if (group := _group(unit)) is not None and group._orig_dtype is None and trained_dtypes(unit):
        group._init_mp_dtypes()


def reduce_missing_gradients(unit: Any, note_used: Callable[[nn.Parameter], None]) -> None:
    """Give the unit's unused weights a gradient of zero just before the reduction, and report the used ones.

    FSDP packs only the gradients that exist, so ranks that used different weights would add up unrelated numbers.
    """
    if (group := _group(unit)) is None:
        return
    reduce = group.post_backward

    def post_backward(*arguments: Any) -> None:
        took_part = group._training_state.name == "PRE_BACKWARD"
        for weight in group.fsdp_params:
            gathered = getattr(weight, "_unsharded_param", None)
            if gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is not None or weight.unsharded_accumulated_grad is not None:
                note_used(weight.sharded_param)
            elif took_part:
                gathered.grad = torch.zeros_like(gathered)
        reduce(*arguments)

    group.post_backward = post_backward


@contextmanager
def explaining_uneven_splits() -> Iterator[None]:
    """Goes around ``fully_shard``. torch 2.7 cuts rows that are split already only if all ranks get equally many."""
    try:
        yield
    except NotImplementedError as error:
        if not str(error).startswith("FSDP+TP sharding does not support uneven sharding"):
            raise
        raise ValueError(
            f"torch {torch.__version__} cannot shard a weight that tensor parallelism splits unless the ranks divide "
            f"its output features: {str(error).partition(': ')[2].rstrip('.')}. Run `pip install --upgrade torch`, "
            "use a number of ranks that divides them, or use context_parallel_size instead of tensor_parallel_size."
        ) from error


_summing: set[dist.ProcessGroup] = set()


def ensure_mean(mesh: DeviceMesh) -> None:
    """Where the backend cannot be trusted to average, have FSDP sum over this mesh, and then divide.

    torch 2.7 asks gloo to average. Its reduce-scatter ignores the request and sums, and its all-reduce refuses.
    """
    if torch.__version__ < "2.8":
        _summing.update(mesh.get_all_groups())
        _patch_fsdp()


@cache
def _patch_fsdp() -> None:
    """These names are looked up only here, since later releases need not have them."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    factors = _fsdp_collectives._get_gradient_divide_factors
    _fsdp_collectives._get_gradient_divide_factors = partial(_divide_afterwards, factors)
    _fsdp_param_group.foreach_reduce = partial(_reduce_without_events, _fsdp_collectives.foreach_reduce)
    _fsdp_param_group.FSDPParamGroup._init_mp_dtypes = _dtypes_of_trained_weights  # type: ignore[method-assign,assignment]


def _dtypes_of_trained_weights(group: Any) -> None:
    """torch 2.7 wants one dtype in a unit, also of frozen weights, which have no gradients that would need it."""
    for weight in group.fsdp_params:
        weight.init_dtype_attrs(group.mp_policy)
    trained = ((w.orig_dtype, w.reduce_dtype) for w in group.fsdp_params if w.sharded_param.requires_grad)
    group._orig_dtype, group._reduce_dtype = next(trained, (None, None))


def _divide_afterwards(
    stock: Callable, shards: dist.ProcessGroup, replicas: dist.ProcessGroup | None, *others: Any
) -> Any:
    if shards not in _summing:
        return stock(shards, replicas, *others)
    return 1, shards.size() * (1 if replicas is None else replicas.size())


def _reduce_without_events(stock: Callable, *arguments: Any) -> Any:
    """FSDP keeps the buffer that replicas reduce until its event has passed, and insists on one. A CPU has none."""
    *head, buffer, event, partial_sum = stock(*arguments)
    return *head, None if event is None else buffer, event, partial_sum
