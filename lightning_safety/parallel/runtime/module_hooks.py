"""The user's hooks in blocks that are split, where they see one rank's part of a tensor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import backward_hooks, forward_hooks, global_hooks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import StackPlan

_LIBRARIES = {"lightning_safety", "lightning", "pytorch_lightning", "torch", "transformers", "peft", "accelerate"}
_REMEDY = (
    "Take hidden states from the model's output, with output_hidden_states=True, where they are whole. Or train "
    "without tensor_parallel_size and context_parallel_size."
)
_SPLIT = (
    "is split over ranks, so it may see only this rank's part of the tokens, heads or gradients. A loss or a figure "
    f"that is built from them is wrong. {_REMEDY}"
)
_UNPADDED = (
    "padding_free=True gives one row of the real tokens, and not the batch's shape. Take hidden states from the "
    "model's output, with output_hidden_states=True."
)


class SplitViews:
    """Warns of such hooks, and makes sure that no loss is built from parts, be it through a hook or in another way."""

    def __init__(self, mesh: Mesh, options: Options) -> None:
        self._mesh, self._tolerance = mesh, 1e-5 if options.compute_dtype.itemsize > 2 else 2e-2
        self._hook: str | None = None
        self._is_due = mesh.topology.model_parallel_size > 1

    def check(self, loss: Tensor) -> None:
        """A model-parallel group must have one loss. All ranks compare their first, which waits for the device."""
        if not self._is_due or loss.numel() != 1:
            return
        self._is_due, size = False, self._mesh.topology.model_parallel_size
        losses = torch.from_numpy(self._mesh.hosts.table([float(loss.detach())])).view(-1, size)
        for low, high in zip(losses.amin(1).tolist(), losses.amax(1).tolist(), strict=True):
            if high - low > self._tolerance * max(1, abs(high)):
                cause = self._hook or "a hook or an attribute inside a block, or from a random generator of your own"
                raise ValueError(
                    f"Ranks that work on the same batch computed different losses, from {low:.6g} to {high:.6g}, so "
                    f"the update would be wrong. The loss uses something that differs by rank, such as from {cause}. "
                    f"{_REMEDY}"
                )

    def look(self, plans: StackPlan, *_: Any) -> None:
        """A pre-hook of the stack's first block."""
        for name, module, sees_parts in _split_modules(plans) if self._hook is None else ():
            if any(map(_is_the_users, backward_hooks(module) + (forward_hooks(module) if sees_parts else []))):
                self._hook = f"the hook on {name}"
                rank_zero_warn(f"The hook on {name} is in a block that {_SPLIT if plans.is_split else _UNPADDED}")
                return


def has_users_hook(module: nn.Module) -> bool:
    return any(map(_is_the_users, global_hooks() + forward_hooks(module) + backward_hooks(module)))


def _split_modules(plans: StackPlan) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules in split blocks, and whether their inputs or outputs may be parts."""
    for plan in plans.blocks:
        for path, module in plan.block.named_modules():
            sees_parts = plans.drops_padding or plan.splits_sequence or "." in path or path in plan.styles
            yield f"{plan.name}.{path}".rstrip("."), module, sees_parts


def _is_the_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0] not in _LIBRARIES
