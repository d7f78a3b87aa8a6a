"""Parameters whose values are still in their files, and how they get from there into shards."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.load import some
from lightning_safety.compat.torch.checkpoint import SHALLOW_COPY_TEST, as_plain_tensors, local_region
from lightning_safety.compat.torch.regions import Read, Region
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.parallel.four_bit.adoption import adopt
from lightning_safety.parallel.four_bit.marks import mark_of, set_mark

CPU = torch.device("cpu")
_AT_ONCE = 2**26  # bytes of a file that are mapped into memory to fill a shard

_CASTS = {"to", "float", "double", "half", "bfloat16", "cpu"}
_VIEWS = {"data", "detach"}
_DESCRIPTIVE = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "stride", "is_contiguous", "layout", "__hash__"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "is_sparse", "is_quantized"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_meta", "is_cuda", "__dir__"),
    SHALLOW_COPY_TEST,
}


class StoredParameter(nn.Parameter):
    """A meta parameter that knows how to read its values, and turns into an ordinary one when they are needed.

    Freezing, casting, copying and wrapping a model need no values. Resizing the embeddings, or starting DoRA, needs
    those of a few parameters, and gets them; on a bare meta tensor such work would be lost without a word. Its
    ``device`` is the CPU, where the values would appear, so that adapters and heads made beside it are real.
    """

    read: Read
    base: "StoredParameter | None"  # of a view, which has to share the values once there are any

    @classmethod
    def like(cls, tensor: torch.Tensor, read: Read, base: "StoredParameter | None" = None) -> "StoredParameter":
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        stored = cls(meta, requires_grad=tensor.requires_grad and base is None)
        stored.read, stored.base = read, base
        return stored

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__")
        name, kwargs = (func.__self__ if is_property else func).__name__, kwargs or {}
        self = args[0] if args else None
        if name in _DESCRIPTIVE:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if isinstance(self, cls) and self._is_unread() and (answer := self._answer(name, func, args[1:], kwargs)):
            return answer[0]
        for argument in (*args, *kwargs.values()):
            for tensor in argument if isinstance(argument, list | tuple) else [argument]:
                _load(tensor)
        return func(*args, **kwargs)

    def _answer(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """The result of a call that can do without the values."""
        if name == "device":
            return (CPU,)
        if name in _VIEWS and not args:
            return (self.like(self, self.read, base=self),)
        if name in _CASTS and (cast := func(torch.empty(0, dtype=self.dtype, device=CPU), *args, **kwargs)).is_cpu:
            meta = torch.empty(self.shape, dtype=cast.dtype, device="meta")
            return (self if cast.dtype == self.dtype else self.like(meta, partial(read_as, self.read, cast.dtype)),)
        if name == "data" and isinstance(new := args[0], StoredParameter) and new._is_unread():  # Module.to() does this
            with as_plain_tensors():
                self.data, self.read = new, new.read
            return (None,)
        return None

    def _is_unread(self) -> bool:
        return self.base is None or (isinstance(self.base, StoredParameter) and self.base._is_unread())

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredParameter":
        twin = memo.setdefault(id(self), self.like(self, self.read))
        if mark := mark_of(self):
            set_mark(twin, mark)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        _load(self)
        return self.__reduce_ex__(protocol)


def read_as(read: Read, dtype: torch.dtype, region: Region = ()) -> torch.Tensor:
    return read(region).to(dtype)


def _load(tensor: Any) -> None:
    if not isinstance(tensor, StoredParameter):
        return
    _load(tensor.base)
    values = tensor.read().clone(memory_format=torch.contiguous_format) if tensor.base is None else tensor.base.detach()
    _become(tensor, values)


def _become(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """Give ``parameter`` new contents, for all who hold it."""
    new = nn.Parameter(values, parameter.requires_grad)
    vars(new).update({key: value for key, value in vars(parameter).items() if key not in ("read", "base")})
    torch.utils.swap_tensors(parameter, new)


def set_aside(module: nn.Module) -> dict[str, Read]:
    """How to read each stored parameter, by name. They are left as plain meta parameters, ready to be sharded.

    So are the weights that bitsandbytes has quantized. Sharding fills all 4-bit weights by itself.
    """
    adopt(module)
    reads = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, StoredParameter) and not parameter._is_unread():
            _load(parameter)
        if isinstance(parameter, StoredParameter):
            reads[name] = parameter.read
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if empty := [name for name, tensor in tensors if tensor.is_meta and name not in reads and not _is_4_bit(tensor)]:
        raise ValueError(
            f"These tensors are on the meta device, so they have no values to train from: {some(empty)}. Load the "
            "model with lightning_safety.from_pretrained in configure_model, or build it on the CPU."
        )
    for parameter in map(module.get_parameter, reads):
        _become(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    return reads


def _is_4_bit(tensor: torch.Tensor) -> bool:
    return (mark := mark_of(tensor)) is not None and mark.has_source


def stream_in(module: nn.Module, reads: Mapping[str, Read], device: torch.device) -> None:
    """Give each of the now sharded parameters memory on ``device``, and this rank's part of its values."""
    # Nothing brings a weight that is not sharded from the host, so it lives where the model computes.
    computing = next((p.device_mesh.device_type for p in module.parameters() if isinstance(p, DTensor)), device)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in reads:  # which a packed weight's new names are not
            home = device if isinstance(parameter, DTensor) else computing
            _become(parameter, _filled(torch.empty_like(parameter.detach(), device=home), reads[name]))


def _filled(shard: torch.Tensor, read: Read) -> torch.Tensor:
    """Only the shard's region is read, and of that a few rows or experts at a time."""
    if not (shard.ndim and local(shard).numel()):
        return shard if shard.ndim else shard.copy_(read())
    first, *others = local_region(shard)
    start, step = first.start or 0, max(1, _AT_ONCE * len(shard) // (shard.numel() * shard.itemsize))
    for piece in local(shard).split(step):
        piece.copy_(read((slice(start, start + len(piece)), *others)))
        start += step
    return shard
