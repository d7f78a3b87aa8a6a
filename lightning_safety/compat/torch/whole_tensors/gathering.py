"""From the shards to plain tensors: the whole, or one number for it."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves

from lightning_safety.compat.torch.sharding.dtensor import full, spread_like

# Those that can be applied to their own results, with the name of their order if they have one.
REDUCTIONS = {"sum": None, "mean": None, "norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}
before_gather: dict[DeviceMesh, Callable[[], None]] = {}  # for each of our meshes


class Recorder(Protocol):
    def connect(self, sharded: DTensor, whole: Tensor) -> Tensor:
        """The gathered tensor, as one from which a gradient reaches the sharded one."""

    def expect_equal(self, operand: Tensor) -> None:
        """Each rank takes its own part of this plain tensor, so it must be the same on all."""

    def expect_unrounded(self, operand: Tensor) -> None:
        """This plain tensor meets shards with no gradient, as a student's weight meets its teacher's."""


class Step:
    """The step that is under way, if there is one."""

    recorder: ClassVar[Recorder | None] = None


def is_ours(tensor: Any, *_: Any) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh in before_gather and not tensor.is_meta


def holds_values(tensor: Any, *_: Any) -> bool:
    """Whether each rank has one block of it: not a term of a sum, nor the stripes that flattening can leave."""
    if not is_ours(tensor) or hasattr(tensor.placements[-1], "split_factor"):
        return False
    return not any(placement.is_partial() for placement in tensor.placements)


def is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def gather(tensor: DTensor) -> Tensor:
    """The whole tensor, once all ranks have come here."""
    if is_ours(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
        before_gather[tensor.device_mesh]()
    # torch 2.7 cannot gather a parameter in inference mode.
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
        whole = full(tensor).detach()
    if Step.recorder is not None and is_differentiated(tensor):
        return Step.recorder.connect(tensor, whole)
    whole = whole.to(tensor.device)
    if is_differentiated(tensor):
        whole.requires_grad_().register_hook(_refuse_gradient)
    return whole


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "The loss has a term that was computed from a sharded weight outside the step, and no gradient can reach the "
        "weight from there. Compute the term in training_step."
    )


def spread(operand: Tensor, like: DTensor) -> Tensor:
    """A plain operand, as one that can meet a sharded tensor."""
    if Step.recorder is not None and is_differentiated(like):
        Step.recorder.expect_equal(operand)
    elif Step.recorder is not None:
        Step.recorder.expect_unrounded(operand)
    return spread_like(operand.expand(like.shape), like, operand.dtype) if operand.ndim else operand.to(like.device)


def reduced(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """One of the ``REDUCTIONS``, over all elements. None if it does not follow from the results for the shards.

    torch fails on the largest element of an empty shard, and older releases take the mean of uneven shards' means.
    """
    name, keyword = function.__name__, REDUCTIONS[function.__name__]
    order = args[0] if args else kwargs.get(keyword or "")
    is_of_matrix = name == "linalg_norm" and order is not None and tensor.ndim > 1
    is_total = len(args) <= bool(keyword) and all(kwargs.get(key) is None for key in ("dim", "axis", "out"))
    has_plain_order = order is None or order == "fro" or (isinstance(order, int | float) and order > 0)
    if not (holds_values(tensor) and is_total and has_plain_order) or is_of_matrix or kwargs.get("keepdim"):
        return None
    if name == "mean":
        return of_each_shard(tensor, tensor.to_local().sum(**kwargs)).sum() / tensor.numel()
    mine = tensor.to_local()
    mine = function(mine if mine.numel() else mine.sum(), *args, **kwargs)
    return function(of_each_shard(tensor, mine), *args, **kwargs)


def of_each_shard(tensor: Any, mine: Tensor) -> Tensor:
    """A vector of the numbers that the ranks have made of their shards of a tensor. Replicas count once."""
    mesh = tensor.device_mesh
    by_rank = [placement if placement.is_replicate() else Shard(dim) for dim, placement in enumerate(tensor.placements)]
    numbers = gather(DTensor.from_local(mine.to(mesh.device_type).view([1] * mesh.ndim), mesh, by_rank)).flatten()
    return numbers if is_differentiated(numbers) else numbers.to(tensor.device)


class Number(Tensor):
    """A plain number in the place of the DTensor that torch gives, on which a program may call ``full_tensor``."""

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            is_among_numbers = all(isinstance(x, cls) for x in tree_leaves(args) if isinstance(x, Tensor))
            is_number = is_among_numbers and type(result) is Tensor and result.numel() == 1
            return result.as_subclass(cls) if is_number and func.__name__ not in ("clone", "__get__") else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec)
