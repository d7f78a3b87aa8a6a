"""Token weighting: making the update that of one process on the whole batch, however unevenly the labels fall.

Micro-batch ``i`` has the mean loss ``L_i`` over ``n_i`` labels, and the whole batch has ``sum(n_i L_i) / sum(n_i)``. So
each loss is multiplied by ``n_i``, and the gradients are divided once by the sum, which needs no look-ahead.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_safety.compat.torch_autograd import cross_entropy_count
from lightning_safety.control.mesh import Mesh
from lightning_safety.parallel.structure import find_models
from lightning_safety.parallel.wrapping import Forward, Signature, around

IGNORED = -100
_TYPICAL_COUNT = 1024.0  # stands in for the sum until that is known, so that fp16 gradients stay in range


class LabelCounter:
    """Counts the labels over which Hugging Face models average their loss."""

    def __init__(self, module: nn.Module) -> None:
        self._counts: list[Tensor | None] = []
        for model in find_models(module):
            self._watch(model)

    def take(self) -> Tensor | None:
        """The count, if exactly one forward since the last call got labels and took their mean."""
        counts, self._counts = self._counts, []
        return counts[0] if len(counts) == 1 else None

    def _watch(self, model: Any) -> None:
        signature = Signature(model)

        @around(model)
        def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            output, given = inner(*args, **kwargs), signature.named(args, kwargs)
            if given.get("labels") is None:
                return output
            loss = output[0] if isinstance(output, tuple) else output.get("loss")
            count = None
            if given.get("num_items_in_batch") is None and isinstance(loss, Tensor) and loss.ndim == 0:
                count = _count(model, loss, given)
                loss = torch.where(count > 0, loss, 0)  # the mean of nothing would be NaN
                if isinstance(output, tuple):
                    output = (loss, *output[1:])
                else:
                    output["loss"] = loss
            self._counts = [*self._counts[-1:], count]
            return output


def _count(model: Any, loss: Tensor, given: dict[str, Any]) -> Tensor:
    if (count := cross_entropy_count(loss)) is not None and count.dtype.itemsize >= 4:
        return count
    labels = given["labels"]
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not (model.can_generate() or count is not None):
        return torch.full_like(loss, len(labels), dtype=torch.float32)  # a mean over samples
    if given.get("shift_labels") is not None:
        labels = given["shift_labels"]
    elif model.can_generate() and not model.config.is_encoder_decoder:
        labels = labels[..., 1:]  # nothing predicts the first token
    return (labels != given.get("ignore_index", IGNORED)).sum().to(loss.device)


class Window:
    """The weights of the micro-batches of one optimizer step."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._counts: list[Tensor] = []
        self._unweighted = False

    def weigh_alone(self, count: Tensor) -> Tensor:
        """The factor for a loss that is not accumulated. It leaves nothing to correct."""
        return count * self._reciprocal_of_mean(count)

    def weigh(self, count: Tensor | None, size: int) -> Tensor | None:
        """The factor for a loss that was divided by the window's ``size``. The first one decides for the window."""
        self._unweighted |= count is None and not self._counts
        if self._unweighted:
            return None
        self._counts.append(torch.stack(self._counts).mean() if count is None else count.float())
        return self._counts[-1] * (size / _TYPICAL_COUNT)

    def clear(self) -> None:
        self._counts, self._unweighted = [], False

    def close(self) -> Tensor | None:
        """The factor that the accumulated gradients still need, if any."""
        counts = self._counts
        self.clear()
        return _TYPICAL_COUNT * self._reciprocal_of_mean(torch.stack(counts).sum()) if counts else None

    def _reciprocal_of_mean(self, count: Tensor) -> Tensor:
        total, ranks = count.to(torch.float32, copy=True), self._mesh.topology.world_size
        if ranks > 1:
            dist.all_reduce(total)
        return torch.where(total > 0, ranks / total, 0)
