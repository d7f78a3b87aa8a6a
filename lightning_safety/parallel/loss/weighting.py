"""Token weighting: making the update that of one process on the whole batch, however unevenly the labels fall.

Micro-batch ``i`` has the mean loss ``L_i`` over ``n_i`` labels, and the whole batch has ``sum(n_i L_i) / sum(n_i)``.
Lightning's gradients after ``j`` of ``k`` micro-batches are ``j / k`` of their mean. Ours are ``j / k`` of their
weighted mean, so hooks find them at the usual size. That needs no look-ahead: before each backward, what has
accumulated is rescaled for the labels that have come since.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_safety.compat.torch.autograd import scale_all
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.mesh import Mesh


@dataclass
class _Accumulated:
    scale: float  # of the losses; see ``TokenMean``
    labels: Tensor  # the mean over the ranks
    micro_batches: int
    share: float  # the gradients are so much of the weighted mean


class Window:
    """The weights of the micro-batches of one optimizer step."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._so_far: _Accumulated | None = None
        self._unweighted = False
        self.last_factor: Tensor | None = None  # of a loss that was weighed alone

    def accepts(self, scale: float | None) -> bool:
        """Whether a token mean of this scale is weighted. After any other loss, the rest of the window is not."""
        self._unweighted |= scale is None or (self._so_far is not None and scale != self._so_far.scale)
        return not self._unweighted

    def weigh(self, count: Tensor, scale: float, size: int, is_last: bool) -> tuple[Tensor, Tensor | None]:
        """The factor for a loss that was divided by the window's ``size``, and the one for the gradients so far."""
        before, labels = self._so_far, self._mean_over_ranks(count)
        done = 1 if before is None else before.micro_batches + 1
        labels = labels if before is None else labels + before.labels
        self._so_far = now = _Accumulated(scale, labels, done, 1.0 if is_last else done / size)
        per_label = torch.where(labels > 0, now.share / labels, 0)
        return count * per_label * size, None if before is None else per_label * before.labels / before.share

    def weigh_alone(self, count: Tensor) -> Tensor:
        """The factor for a loss that is no part of a window."""
        labels = self._mean_over_ranks(count)
        self.last_factor = torch.where(labels > 0, count / labels, 0)
        return self.last_factor

    def clear(self) -> None:
        self._so_far, self._unweighted = None, False

    def close(self) -> float:
        """The factor that the gradients still need, which is 1 unless the step left out the last micro-batch."""
        share = 1.0 if self._so_far is None or self._unweighted else self._so_far.share
        self.clear()
        return 1 / share

    def _mean_over_ranks(self, count: Tensor) -> Tensor:
        total, ranks = count.to(torch.float32, copy=True), self._mesh.topology.world_size
        if ranks > 1:
            dist.all_reduce(total)
        return total / ranks


@torch.no_grad()  # or each ``to_local`` is a call into autograd
def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def scale_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    gradients = local_gradients(parameters)
    for device in {gradient.device for gradient in gradients}:  # two, with offload
        scale_all([gradient for gradient in gradients if gradient.device == device], factor)
