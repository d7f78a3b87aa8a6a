"""Computing with sharded weights in a step, as a penalty over ``parameters()`` does.

Arithmetic element by element stays on the shards. A sum or a norm is taken of each shard, and then of the ranks'
results. What mixes the elements in another way gets the whole tensor. So all that leaves is plain, and can be added
to a loss, whatever mesh it came from.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.whole_tensors.gathering import (
    REDUCTIONS,
    Number,
    Recorder,
    Step,
    gather,
    holds_values,
    is_ours,
    of_each_shard,
    reduced,
    spread,
)
from lightning_safety.compat.torch.whole_tensors.methods import whole_view

_DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_MIXING = (
    "sum mean norm linalg_norm linalg_vector_norm linalg_matrix_norm dist var std max min amax amin prod view reshape "
    "flatten ravel cat concat stack matmul __matmul__ mm linear einsum cosine_similarity"
)
_NEED_THE_WHOLE = {*_MIXING.split(), *_DISTANCES}
_REARRANGING = "t transpose permute select slice squeeze unsqueeze expand alias clone to_copy unsafe_view reshape_alias"


def is_arithmetic_on_weights(node: Any) -> bool:
    """Whether a node of autograd's graph is one that penalties have.

    A batch gets into a model through another kind, such as a lookup, or through a product of matrices of which one has
    no gradient.
    """
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", type(node).__name__.partition("Backward")[0]).lower()
    if name == "mm":
        return all(earlier is not None for earlier, _ in node.next_functions)
    return name in _NEED_THE_WHOLE or name in _REARRANGING.split() or _is_pointwise(name)


@contextmanager
def computing_with_shards(recorder: Recorder | None) -> Iterator[None]:
    """Turn all this on within the block, or with None off. It would slow down every operator of an optimizer."""
    before = Step.recorder
    _switch(recorder)
    try:
        yield
    finally:
        _switch(before)


def _switch(recorder: Recorder | None) -> None:
    handler = torch._C._disabled_torch_function_impl if recorder is None else staticmethod(_intercept)
    Step.recorder, DTensor.__torch_function__ = recorder, handler  # type: ignore[method-assign,assignment]


def _intercept(function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, name = kwargs or {}, getattr(function, "__name__", "")
    with torch._C.DisableTorchFunctionSubclass():
        if name in ("__get__", "__set__") or in_backward():
            return function(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sharded = [x for x in tensors if is_ours(x)]
        if sharded and (number := _reduced(function, name, args, kwargs)) is not None:
            return number.as_subclass(Number)
        if not any(x.requires_grad for x in sharded) and not (sharded and name in _DISTANCES):
            return function(*args, **kwargs)
        meets_others = _is_pointwise(name) and torch.is_grad_enabled() and not _can_meet(sharded[0], tensors)
        if name in _NEED_THE_WHOLE or meets_others:
            args, kwargs = tree_map_only(DTensor, whole_view, (args, kwargs))
        else:
            if _is_pointwise(name):
                args, kwargs = _laid_out_like(sharded[0], (args, kwargs))
            result = function(*args, **kwargs)
            is_number = is_ours(result) and not result.ndim and result.grad_fn is not None
            return gather(result).as_subclass(Number) if is_number else result
    return function(*args, **kwargs)


def _reduced(function: Callable[..., Tensor], name: str, args: Any, kwargs: Any) -> Tensor | None:
    """The result of a reduction of all elements, if it follows from those of the shards."""
    if name in _DISTANCES and kwargs.get("reduction") in ("sum", "mean") and kwargs.get("weight") is None:
        like: Any = next(filter(is_ours, args), None)
        if not holds_values(like) or not _can_meet(like, args) or args[0].shape != args[1].shape:
            return None
        mine = function(*(x.to_local() for x in _laid_out_like(like, args)), **kwargs | {"reduction": "sum"})
        return of_each_shard(like, mine).sum() / (like.numel() if kwargs["reduction"] == "mean" else 1)
    if name == "dist" and len(args) > 1 and holds_values(args[0]) and _can_meet(args[0], args[:2]):
        one, other = _laid_out_like(args[0], args[:2])
        return reduced(torch.norm, one - other, *args[2:], **kwargs)
    return reduced(function, *args, **kwargs) if name in REDUCTIONS and args else None


@cache
def _is_pointwise(name: str) -> bool:
    """Whether it makes a new tensor, element by element."""
    operator = getattr(torch.ops.aten, re.sub(r"^__r?(?:true)?(\w+)__$", r"\1", name), None)
    overloads = [getattr(operator, each) for each in getattr(operator, "overloads", list)()]
    return any(torch.Tag.pointwise in each.tags and not each._schema.is_mutable for each in overloads)


def _can_meet(like: Any, operands: Any) -> bool:
    """Whether each rank can work on its own part. A plain tensor that needs a gradient needs all of it."""
    return holds_values(like) and all(
        (x.device_mesh, x.placements) == (like.device_mesh, like.placements) or not x.ndim
        if isinstance(x, DTensor)
        else x.shape in (like.shape, ()) and not (x.requires_grad and torch.is_grad_enabled())
        for x in operands
    )


def _laid_out_like(like: Any, operands: Any) -> Any:
    def lay_out(x: Any) -> Any:
        if not isinstance(x, Tensor) or isinstance(x, DTensor) or not holds_values(like):
            return x
        return spread(x, like)

    return tree_map(lay_out, operands)
