"""The methods of DTensor, and torch's functions for clipping.

Left alone, a DTensor gives this rank's part as its value, slices a copy so that writes to the slice are lost, and
refuses plain operands. So these methods run on the gathered tensor, and each rank keeps its part of what they wrote.
A ``__torch_function__`` catches more, but would slow down the optimizer, so only a step has one (``in_step.py``).
"""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_safety.compat.torch.decorators import replace_body
from lightning_safety.compat.torch.sharding.dtensor import own_part
from lightning_safety.compat.torch.whole_tensors.gathering import (
    Number,
    Step,
    before_gather,
    gather,
    holds_values,
    is_differentiated,
    is_ours,
    of_each_shard,
    reduced,
    spread,
)
from lightning_safety.compat.torch.whole_tensors.stripes import keep_stripes

_READS = "item tolist numpy __bool__ __float__ __int__ __index__"
_SCALAR_READS = "__format__ clone"  # self.log clones its value on every rank, and a progress bar reads it on one
_VIEWS = "__getitem__ narrow select chunk split split_with_sizes tensor_split unbind diagonal"
_WRITES = "__setitem__ index_fill_ index_copy_ index_add_ index_put_ scatter_ masked_scatter_ fill_diagonal_"
_DRAWS = "normal_ uniform_ bernoulli_"  # torch gives each shard its own random numbers, but not on the CPU
_ELEMENTWISE = (
    "copy_ masked_fill add add_ sub sub_ mul mul_ div div_ __add__ __radd__ __iadd__ __sub__ "
    "__isub__ __mul__ __rmul__ __imul__ __truediv__ __itruediv__"
)
_COPIED = (
    "{} of a sharded tensor gave a copy instead of a view, so a write to it would be lost. To write to a part, index "
    "the tensor itself, as in weight.data[:4], or call its own narrow, select or chunk method."
)


def act_as_whole(parameters: Iterable[Tensor], prepare: Callable[[], None]) -> None:
    """From now on, for all tensors on the meshes of these. ``prepare`` precedes each collective that it takes."""
    before_gather.update({p.device_mesh: prepare for p in parameters if isinstance(p, DTensor)})
    _install()


@cache
def _install() -> None:
    for names, applies, instead in (
        (_READS, is_ours, _read),
        (_SCALAR_READS, lambda x, *_: not x.ndim and is_ours(x), _read),
        ("norm mean", is_ours, _reduce),
        ("full_tensor", _is_trained_through, lambda _, x, **__: gather(x)),
        (_VIEWS, holds_values, _on_whole),
        (_WRITES, holds_values, _on_whole),
        (_DRAWS, lambda x, *_: x.is_cpu and holds_values(x), _on_whole),
        (_ELEMENTWISE, _meets_plain, _on_shards),
        # torch 2.7 has no rule for these two on shards.
        ("masked_fill_", _meets_plain, _on_whole),
        ("__rsub__", _meets_plain, lambda _, x, other: -x + other),
    ):
        for name in names.split():
            setattr(
                DTensor, name, _method(getattr(DTensor, name), applies, partial(instead, getattr(Tensor, name, None)))
            )
    keep_stripes()
    dispatcher: Any = DTensor._op_dispatcher
    dispatcher.redistribute_local_args = partial(_redistribute, dispatcher.redistribute_local_args)
    replace_body(clip_grad._get_total_norm, _total_norm)
    replace_body(clip_grad._clip_grads_with_norm_, _clip)
    replace_body(clip_grad.clip_grad_value_, _clip)


def _method(stock: Any, applies: Callable[..., bool], instead: Callable[..., Any]) -> Any:
    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (instead if applies(*args) else stock)(*args, **kwargs)

    return method


def _meets_plain(tensor: Any, *operands: Any) -> bool:
    shapes = [operand.shape for operand in operands if _is_plain(operand)]
    return bool(shapes) and holds_values(tensor) and torch.broadcast_shapes(tensor.shape, *shapes) == tensor.shape


def _is_trained_through(tensor: Any, *_: Any) -> bool:
    return Step.recorder is not None and is_differentiated(tensor) and is_ours(tensor)


def _is_plain(operand: Any) -> bool:
    """One that is being differentiated is an activation, and so not the same on all ranks."""
    is_plain = isinstance(operand, Tensor) and not isinstance(operand, DTensor) and operand.ndim > 0
    return is_plain and not is_differentiated(operand)


def _redistribute(stock: Any, operator: Any, wanted: Any, *args: Any) -> None:
    """DTensor's own collectives, as for ``gradient.norm() > 1``."""
    kept = [getattr(spec, "placements", None) for spec in tree_leaves(wanted.args_schema)]
    for spec in operator.flat_args_schema:
        ours = getattr(spec, "mesh", None) in before_gather
        if ours and not spec.is_replicated() and spec.placements not in kept:
            before_gather[spec.mesh]()
            if wanted.op.is_view and not any(placement.is_partial() for placement in spec.placements):
                warnings.warn(_COPIED.format(wanted.op.overloadpacket.__name__), stacklevel=2)
            break
    stock(operator, wanted, *args)


def _read(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    return method(gather(tensor), *args, **kwargs)


def _reduce(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """A plain number, since norms are put together across meshes, and by Lightning with ``torch.tensor``."""
    with torch._C.DisableTorchFunctionSubclass():
        number = reduced(method, tensor, *args, **kwargs)
    if number is not None:
        return number.as_subclass(Number)
    result = method(tensor, *args, **kwargs)
    return gather(result).as_subclass(Number) if isinstance(result, DTensor) and not result.ndim else result


def whole_view(tensor: DTensor) -> Tensor:
    """The whole tensor, to be differentiated or else written to."""
    if is_differentiated(tensor) or not holds_values(tensor):
        return gather(tensor)
    source = _Source(tensor)
    return source.view(source.whole)


def _on_shards(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    return method(tensor, *(spread(x, tensor) if _is_plain(x) else x for x in args), **kwargs)


def _on_whole(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    source = _Source(tensor)
    args, kwargs = tree_map_only(DTensor, gather, (args, kwargs))
    result = method(source.whole, *args, **kwargs)
    if not _writes(method):
        return tree_map_only(Tensor, source.view, result)
    source.write_back()
    return tensor


def _writes(function: Any) -> bool:
    name = function.__name__
    return name in ("__setitem__", "__iand__", "__ior__") or (name.endswith("_") and not name.endswith("__"))


class _Source:
    """A sharded tensor and its gathered copy."""

    def __init__(self, sharded: DTensor) -> None:
        self.sharded, self.whole = sharded, gather(sharded)
        self.version = self._version()

    def view(self, tensor: Tensor) -> Tensor:
        """The tensor as one that writes through, if it is a view of the copy."""
        if isinstance(tensor, DTensor | _View) or tensor.untyped_storage() is not self.whole.untyped_storage():
            return tensor
        view = tensor.as_subclass(_View)
        view.source = self
        return view

    @torch.no_grad()
    def refresh(self, always: bool) -> None:
        if always or self.version != self._version():
            self.whole.data.copy_(gather(self.sharded))
            self.version = self._version()

    @torch.no_grad()
    def write_back(self) -> None:
        self.sharded._local_tensor.copy_(own_part(self.whole, self.sharded))
        torch.autograd.graph.increment_version(self.sharded)
        self.version = self._version()

    def _version(self) -> int:
        return 0 if self.sharded.is_inference() else self.sharded._version


class _View(Tensor):
    """Some of a gathered tensor. What is written to it reaches the shards."""

    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = (args[0] if args else kwargs.get("tensor")) if _writes(func) else kwargs.get("out")
        written = {x.source for x in tree_leaves(target) if isinstance(x, cls)}
        sources = dict.fromkeys(x.source for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        for source in sources:
            # Not every write counts a version, and a stale copy must never be written back.
            source.refresh(always=source in written)
        with torch._C.DisableTorchFunctionSubclass():
            if not any(isinstance(x, DTensor) for x in tree_leaves(target)):
                args, kwargs = tree_map_only(DTensor, gather, (args, kwargs))
            result = func(*args, **kwargs)
            for source in sources:
                result = tree_map_only(Tensor, source.view, result)
        for source in written:
            source.write_back()
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.detach().clone()


def _by_layout(tensors: Any) -> dict[Any, list[Any]]:
    """torch's functions for lists cannot mix meshes, nor take plain tensors as well. Those go under ``None``."""
    groups: dict[Any, list[Any]] = {}
    for x in tree_leaves(tensors) if isinstance(tensors, Tensor) else tensors:
        groups.setdefault((x.device_mesh, x.placements) if holds_values(x) else None, []).append(x)
    return groups


def _total_norm(stock: Any, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
    groups = _by_layout(tensors)
    parts = groups.pop(None, [])
    for group in groups.values():
        mine = stock([x._local_tensor for x in group if x._local_tensor.numel()], norm_type)
        parts.append(of_each_shard(group[0], mine.double()).to(group[0].dtype))
    return stock(parts, norm_type, *args, **kwargs)


def _clip(stock: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    for group in _by_layout(parameters).values():
        stock(group, *args, **kwargs)
