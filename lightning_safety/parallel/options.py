"""What the user asked for, checked as far as it can be without a model."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Literal

import torch
from torch import nn

from lightning_safety.distributed.topology import Topology
from lightning_safety.parallel.autocast import AutocastWhereMixed

# For each precision: the dtype in which trained weights are kept, and the dtype in which they are used.
PRECISIONS = {
    "32-true": (torch.float32, torch.float32),
    "64-true": (torch.float64, torch.float64),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "bf16-true": (torch.bfloat16, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
}
FLOAT8_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")  # torchao's; True stands for the first


@dataclass(frozen=True)
class Options:
    """The strategy's arguments that shape the model; see ``FSDP2SafeStrategy`` for their meaning."""

    tensor_parallel_size: int = 1
    context_parallel_size: int = 1
    replicate_size: int = 1
    sequence_parallel: bool = False
    activation_checkpointing: bool | Literal["selective", "offload"] = False
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    fused_loss: bool = False
    compile: bool = False
    padding_free: bool = False
    float8: bool | str = False
    wrap: tuple[type[nn.Module] | str, ...] | None = None
    tensor_parallel_plan: Mapping[str, str] = field(default_factory=dict)
    precision: str = "32-true"
    expert_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name in ("tensor_parallel_size", "context_parallel_size", "replicate_size", "expert_parallel_size"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {size!r}.")
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(switch := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {switch!r}.")
        if self.activation_checkpointing not in (False, True, "selective", "offload"):
            raise ValueError(
                "activation_checkpointing must be False, True, 'selective' or 'offload', not "
                f"{self.activation_checkpointing!r}."
            )
        if self.sequence_parallel and self.tensor_parallel_size == 1:
            raise ValueError(
                "sequence_parallel=True splits the sequence over the tensor-parallel ranks, but tensor_parallel_size "
                "is 1. Raise it, or split the sequence with context_parallel_size."
            )
        for kind in self.wrap or ():
            if not (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, nn.Module))):
                raise ValueError(f"wrap takes module classes or their names, not {kind!r}.")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision={self.precision!r} is not supported. Use one of {', '.join(PRECISIONS)}.")
        if not (isinstance(self.float8, bool) or self.float8 in FLOAT8_RECIPES):
            raise ValueError(f"float8 must be True, False or one of {', '.join(FLOAT8_RECIPES)}, not {self.float8!r}.")
        if self.float8 and self.precision == "64-true":
            raise ValueError("float8 has no kernels for precision='64-true'. Use 'bf16-mixed', or train without it.")

    @property
    def float8_recipe(self) -> str:
        return self.float8 if isinstance(self.float8, str) else FLOAT8_RECIPES[0]

    @property
    def master_dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision][0]

    @property
    def compute_dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision][1]

    @property
    def is_mixed(self) -> bool:
        return self.master_dtype != self.compute_dtype

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel or self.context_parallel_size > 1

    @property
    def needs_proof(self) -> bool:
        """Whether a block computes anything in another way than in one process."""
        return (
            self.padding_free or self.tensor_parallel_size * self.context_parallel_size * self.expert_parallel_size > 1
        )

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """Lets fp32 inputs and buffers meet the half-precision weights."""
        if self.master_dtype.itemsize == 2:
            return AutocastWhereMixed(device, self.compute_dtype)
        mixed = self.is_mixed
        return torch.autocast(device.type, self.compute_dtype if mixed else None, enabled=mixed, cache_enabled=False)

    def topology(self, rank: int, world_size: int) -> Topology:
        tensor, context, replicas = self.tensor_parallel_size, self.context_parallel_size, self.replicate_size
        if world_size % (needed := tensor * context * replicas):
            raise ValueError(
                f"tensor_parallel_size={tensor} x context_parallel_size={context} x replicate_size={replicas} is "
                f"{needed}, which does not divide the number of ranks, {world_size}. Use a multiple of {needed} "
                f"ranks, or sizes whose product divides {world_size}."
            )
        if (available := world_size // (tensor * replicas)) % (experts := self.expert_parallel_size):
            sizes = " or ".join(str(fit) for fit in range(1, available + 1) if available % fit == 0)
            raise ValueError(
                f"expert_parallel_size={experts} does not divide the number of data- and context-parallel ranks in a "
                f"replica, {available}, from which it takes its own. Set it to {sizes}, or start a multiple of "
                f"{tensor * replicas * math.lcm(context, experts)} ranks."
            )
        return Topology(rank, world_size, tensor, context, replicas, experts)
