"""Fake tensors and ranks, a view of every operator, and torch's statistics of pinned memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # teaches fake tensors the collectives
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor, debug
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "active_fake_mode", "tree_map_only"]

READ_NUMBER = torch.ops.aten._local_scalar_dense.default
WAIT = torch.ops._c10d_functional.wait_tensor.default
ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default
FSDP_NAMESPACES = ("fsdp", "c10d")  # our own collectives are the functional ones


@contextmanager
def fake_ranks(world_size: int) -> Iterator[None]:
    """Make this process rank 0 of a job whose collectives return at once."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        _forget_meshes()


def _forget_meshes() -> None:
    """DTensor's caches would hand a later job an equal mesh of this one, whose groups are gone."""
    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # older torch has one cache, in Python
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


@cache
def only_writes(operator: Any) -> bool:
    """Whether the operator only changes values in place, and returns its first argument or nothing."""
    schema = operator._schema
    if not schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return False
    return not schema.returns or (operator.namespace == "aten" and schema.name.endswith("_"))


def shape_rule(operator: Any) -> Callable[..., Any]:
    """What to call on fake tensors. torch's rule for the experts' product takes only bf16, unlike its kernels."""
    return _grouped_product if operator.name() == "aten::_grouped_mm" else operator


def _grouped_product(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    groups = () if left.ndim != right.ndim else (len(left if offs is None else offs),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def replace_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Put each parameter and buffer through ``change``, in the way that FSDP follows."""
    module._apply(change)


def set_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    """Give a shallow copy of a module a table of children that it does not share with the original."""
    vars(module)["_modules"] = children


def unfused_attention(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


@contextmanager
def cpu_autocast_rules(rules: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    """Under the CPU's autocast, run these functions in place of the operators that they are named for."""
    library = torch.library.Library("aten", "IMPL")
    for name, rule in rules.items():
        library.impl(name, rule, "AutocastCPU")
    try:
        yield
    finally:
        library._destroy()


def pinned_bytes() -> int | None:
    """What the pinned allocator holds, in use or cached. None where torch does not say."""
    statistics = torch.cuda.host_memory_stats()
    # Older releases call the whole pool "reserved" and the part in use "allocated". Newer ones say "allocated" and
    # "active".
    return statistics.get("reserved_bytes.current", statistics.get("allocated_bytes.current"))
