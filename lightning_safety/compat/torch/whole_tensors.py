"""Making the DTensors on our meshes act as the whole tensors that they stand for.

Left alone, a DTensor gives this rank's part as its value, slices a copy so that writes to the slice are lost, and
refuses plain operands. So these methods run on the gathered tensor, and each rank keeps its part of what they wrote.
A ``__torch_function__`` would catch more, but slow down every operator of the optimizer.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import clip_grad
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_safety.compat.torch.dtensor import full, own_part, spread_like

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
_before_gather: dict[DeviceMesh, Callable[[], None]] = {}


def act_as_whole(parameters: Iterable[Tensor], before_gather: Callable[[], None]) -> None:
    """From now on, for all tensors on the meshes of these. ``before_gather`` precedes each collective that it takes."""
    _before_gather.update({p.device_mesh: before_gather for p in parameters if isinstance(p, DTensor)})
    _install()


@cache
def _install() -> None:
    for names, applies, instead in (
        (_READS, _is_ours, _read),
        (_SCALAR_READS, lambda x, *_: not x.ndim and _is_ours(x), _read),
        ("norm", _is_ours, _norm),
        ("mean", _holds_values, _mean),
        (_VIEWS, _holds_values, _on_whole),
        (_WRITES, _holds_values, _on_whole),
        (_DRAWS, lambda x, *_: x.is_cpu and _holds_values(x), _on_whole),
        (_ELEMENTWISE, _meets_plain, _on_shards),
        # torch 2.7 has no rule for these two on shards.
        ("masked_fill_", _meets_plain, _on_whole),
        ("__rsub__", _meets_plain, lambda _, x, other: -x + other),
    ):
        for name in names.split():
            setattr(DTensor, name, _method(getattr(DTensor, name), applies, partial(instead, getattr(Tensor, name))))
    dispatcher: Any = DTensor._op_dispatcher
    dispatcher.redistribute_local_args = partial(_redistribute, dispatcher.redistribute_local_args)
    for name, around in (("get_total_norm", _total_norm), ("clip_grads_with_norm_", _clip)):
        setattr(clip_grad, f"_{name}", function := partial(around, getattr(clip_grad, f"_{name}")))
        setattr(torch.nn.utils, name, function)


def _method(stock: Any, applies: Callable[..., bool], instead: Callable[..., Any]) -> Any:
    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (instead if applies(*args) else stock)(*args, **kwargs)

    return method


def _is_ours(tensor: Any, *_: Any) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh in _before_gather and not tensor.is_meta


def _holds_values(tensor: Any, *_: Any) -> bool:
    """Whether each rank has one block of it: not a term of a sum, nor the stripes that flattening can leave."""
    if not _is_ours(tensor) or hasattr(tensor.placements[-1], "split_factor"):
        return False
    return not any(placement.is_partial() for placement in tensor.placements)


def _meets_plain(tensor: Any, *operands: Any) -> bool:
    return any(map(_is_plain, operands)) and _holds_values(tensor)


def _is_plain(operand: Any) -> bool:
    """One that is being differentiated is an activation, and so not the same on all ranks."""
    is_plain = isinstance(operand, Tensor) and not isinstance(operand, DTensor) and operand.ndim > 0
    return is_plain and not (operand.requires_grad and torch.is_grad_enabled())


def _gather(tensor: DTensor) -> Tensor:
    if _is_ours(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
        _before_gather[tensor.device_mesh]()
    with torch.inference_mode(False), torch.no_grad():  # torch 2.7 cannot gather a parameter in inference mode
        whole = full(tensor).to(tensor.device).detach()
    if tensor.requires_grad and torch.is_grad_enabled():
        whole.requires_grad_().register_hook(_refuse_gradient)
    return whole


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "The loss was computed from a part of a sharded weight, which no gradient can reach. Use the weight inside "
        "its module's forward, or add the term's gradient to parameter.grad in on_before_optimizer_step."
    )


def _redistribute(stock: Any, operator: Any, wanted: Any, *args: Any) -> None:
    """DTensor's own collectives, as for ``gradient.norm() > 1``."""
    kept = [getattr(spec, "placements", None) for spec in tree_leaves(wanted.args_schema)]
    for spec in operator.flat_args_schema:
        ours = getattr(spec, "mesh", None) in _before_gather
        if ours and not spec.is_replicated() and spec.placements not in kept:
            _before_gather[spec.mesh]()
            if wanted.op.is_view and not any(placement.is_partial() for placement in spec.placements):
                warnings.warn(_COPIED.format(wanted.op.overloadpacket.__name__), stacklevel=2)
            break
    stock(operator, wanted, *args)


def _read(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    return method(_gather(tensor), *args, **kwargs)


def _norm(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """A plain number, since norms are put together across meshes, and by Lightning with ``torch.tensor``."""
    norm = method(tensor, *args, **kwargs)
    return norm if norm.ndim or norm.requires_grad else _gather(norm)


def _mean(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Older releases of torch take the mean of the ranks' means, though their shards may differ in size."""
    return method(tensor, *args, **kwargs) if args or kwargs else _gather(tensor.sum()) / tensor.numel()


def _on_shards(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    def spread(operand: Tensor) -> Tensor:
        like: Any = torch.empty_like(tensor, dtype=operand.dtype)
        return spread_like(operand.expand(tensor.shape), like)

    return method(tensor, *(spread(x) if _is_plain(x) else x for x in args), **kwargs)


def _on_whole(method: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    source = _Source(tensor)
    args, kwargs = tree_map_only(DTensor, _gather, (args, kwargs))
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
        self.sharded, self.whole = sharded, _gather(sharded)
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
            self.whole.data.copy_(_gather(self.sharded))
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
                args, kwargs = tree_map_only(DTensor, _gather, (args, kwargs))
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
        groups.setdefault((x.device_mesh, x.placements) if _holds_values(x) else None, []).append(x)
    return groups


@torch.no_grad()
def _total_norm(stock: Any, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
    groups = _by_layout(tensors)
    parts = groups.pop(None, [])
    for (mesh, placements), group in groups.items():
        mine = stock([x._local_tensor for x in group if x._local_tensor.numel()], norm_type)
        by_rank = [placement if placement.is_replicate() else Shard(0) for placement in placements]
        norms = _gather(DTensor.from_local(mine.double().view(1), mesh, by_rank))
        parts.append(norms.to(group[0].device, group[0].dtype))
    return stock(parts, norm_type, *args, **kwargs)


def _clip(stock: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    for group in _by_layout(parameters).values():
        stock(group, *args, **kwargs)
