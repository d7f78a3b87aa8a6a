"""What autograd knows and has no public word for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ATTENTION_OPERATORS = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
}
_COUNT = "lightning_safety.count"
_STEPS_AFTER_THE_MEAN = 4  # a model may still cast its cross-entropy, scale it and add an auxiliary loss


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def edits(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply tensors of one device in place, in few kernels."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))


def note_count(mean: Tensor, count: Tensor) -> Tensor:
    """Let ``cross_entropy_count`` find the count behind a mean that torch's cross-entropy did not take."""
    if mean.grad_fn is not None:
        mean.grad_fn.metadata[_COUNT] = count  # type: ignore[index]
    return mean


def cross_entropy_count(loss: Tensor) -> Tensor | None:
    """The number that torch's cross-entropy divided by on the way to ``loss``, if it was involved."""
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_STEPS_AFTER_THE_MEAN):
        for node in nodes:
            if node is not None and _COUNT in node.metadata:
                return node.metadata[_COUNT]
            if type(node).__name__.startswith("NllLoss") and node._saved_reduction == 1:
                return node._saved_total_weight
        nodes = [earlier for node in nodes if node is not None for earlier, _ in node.next_functions]
    return None
