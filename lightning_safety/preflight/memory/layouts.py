"""The layouts that a search goes through, and the rule that ranks them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Any

from lightning_safety.parallel.options import Options
from lightning_safety.preflight.memory.prediction import PlannedJob

RULE = (
    "least offloading, then fewest GPUs for one row (tensor before context parallelism), then any experts shared out "
    "(within a node first), then no recomputation"
)
_TENSOR, _CONTEXT, _EXPERTS = "tensor_parallel_size", "context_parallel_size", "expert_parallel_size"
_CHECKPOINTING: tuple[Any, ...] = (False, True, "offload")  # each needs less memory than the one before


def cost(job: PlannedJob) -> tuple[int, ...]:
    """``RULE`` as a key. It follows from what each option sends and computes again, and from no measured speed."""
    options = job.options
    return (
        options.cpu_offload,
        options.activation_checkpointing == "offload",
        options.tensor_parallel_size * options.context_parallel_size,
        options.context_parallel_size,
        options.expert_parallel_size == 1,
        options.expert_parallel_size * options.tensor_parallel_size > job.ranks_per_node,
        bool(options.activation_checkpointing),
    )


def thrift(options: Options) -> int:
    """How much of a block's activations is given up."""
    return _CHECKPOINTING.index(options.activation_checkpointing)


def adds_to(options: Options, other: Options) -> bool:
    """Whether the layout has all that the other has."""
    names = (_TENSOR, _CONTEXT, _EXPERTS, "cpu_offload")
    return thrift(options) >= thrift(other) and all(getattr(options, name) >= getattr(other, name) for name in names)


def splits(
    job: PlannedJob, held: Mapping[str, Any], heads: int, allowed: Callable[[dict[str, int]], Options | None]
) -> Iterator[Options]:
    """The splits of the ranks that are worth trying, of those that are ``allowed``. No size is below the job's own."""
    least = {name: held.get(name, getattr(job.options, name)) for name in (_TENSOR, _CONTEXT, _EXPERTS)}

    def sizes(name: str, among: int, most: int, others: dict[str, int]) -> list[int]:
        larger = [] if name in held else [size for size in range(least[name] + 1, most + 1) if among % size == 0]
        return [size for size in (least[name], *larger) if allowed(least | others | {name: size})]

    node = gcd(job.devices, job.ranks_per_node)
    tensors = sizes(_TENSOR, node, node, {})  # too much traffic to leave a node
    for tensor in tensors:
        rest = job.devices // tensor
        # Context parallelism shares out the heads, and a rank gains little once it is down to one.
        contexts = sizes(_CONTEXT, rest, (2 * heads - 1) // tensor, {_TENSOR: tensor})
        experts = sizes(_EXPERTS, rest, rest, {_TENSOR: tensor})
        within_node = max((size for size in experts if node % (size * tensor) == 0), default=experts[0])
        is_extreme = tensor in (tensors[0], tensors[-1])  # the two are mixed only once the first is used up
        for context, expert in product(
            contexts if is_extreme else contexts[:1], {experts[0], within_node, experts[-1]}
        ):
            if options := allowed({_TENSOR: tensor, _CONTEXT: context, _EXPERTS: expert}):
                yield options


def with_savings(options: Options, held: Mapping[str, Any]) -> Iterator[Options]:
    """One split of the ranks, with each way of saving memory that is not held."""
    for checkpointing, cpu_offload in product(_CHECKPOINTING, (False, True)):
        layout = replace(options, activation_checkpointing=checkpointing, cpu_offload=cpu_offload)
        if adds_to(layout, options) and all(getattr(layout, name) == value for name, value in held.items()):
            yield layout
