"""The layouts that a search goes through, and the rule that ranks them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Any

from lightning_safety.parallel.options import Options
from lightning_safety.preflight.memory.prediction import PlannedJob

RULE = "least offloading, then fewest GPUs for one row (tensor before context parallelism), then no recomputation"
_CHECKPOINTING = (False, True, "offload")  # each needs less memory than the one before


def cost(options: Options) -> tuple[int, ...]:
    """``RULE`` as a key. It follows from what each option sends and computes again, and from no measured speed."""
    return (
        options.cpu_offload,
        options.activation_checkpointing == "offload",
        options.tensor_parallel_size * options.context_parallel_size,
        options.context_parallel_size,
        bool(options.activation_checkpointing),
    )


def thrift(options: Options) -> int:
    """How much of a block's activations is given up."""
    return _CHECKPOINTING.index(options.activation_checkpointing)


def adds_to(options: Options, other: Options) -> bool:
    """Whether the layout has all that the other has."""
    names = ("tensor_parallel_size", "context_parallel_size", "cpu_offload")
    return thrift(options) >= thrift(other) and all(getattr(options, name) >= getattr(other, name) for name in names)


def splits(job: PlannedJob, held: Mapping[str, Any], heads: int) -> Iterator[dict[str, int]]:
    """The sizes worth trying, whether or not the model allows them. None is below the job's own."""

    def sizes(name: str, among: int, most: int) -> list[int]:
        if name in held:
            return [held[name]]
        least = getattr(job.options, name)
        return [least, *(size for size in range(least + 1, most + 1) if among % size == 0)]

    node = gcd(job.devices, job.ranks_per_node)
    for tensor in sizes("tensor_parallel_size", node, node):  # too much traffic to leave a node
        # Context parallelism shares out the heads, and a rank gains little once it is down to one.
        for context in sizes("context_parallel_size", job.devices // tensor, (2 * heads - 1) // tensor):
            yield {"tensor_parallel_size": tensor, "context_parallel_size": context}


def with_savings(options: Options, held: Mapping[str, Any]) -> Iterator[Options]:
    """One split of the ranks, with each way of saving memory that is not held."""
    for checkpointing, cpu_offload in product(_CHECKPOINTING, (False, True)):
        layout = replace(options, activation_checkpointing=checkpointing, cpu_offload=cpu_offload)
        if adds_to(layout, options) and all(getattr(layout, name) == value for name, value in held.items()):
            yield layout
