"""The user's hooks in blocks that are split, where they see one rank's part of a tensor."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_safety.compat.torch_hooks import backward_hooks, forward_hooks
from lightning_safety.control.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.structure import Stack

_LIBRARIES = {"lightning_safety", "torch", "transformers", "peft", "accelerate"}
_REMEDY = (
    "Take hidden states from the model's output, with output_hidden_states=True, where they are whole. Or train "
    "without tensor_parallel_size and context_parallel_size."
)


class SplitViews:
    """Warns of such hooks, and makes sure that no loss is built from parts, be it through a hook or in another way."""

    def __init__(self, stacks: Sequence[Stack], mesh: Mesh, options: Options) -> None:
        self._mesh, self._tolerance = mesh, 1e-5 if options.compute_dtype.itemsize > 2 else 2e-2
        self._hook: str | None = None
        self._is_due = mesh.topology.peers > 1
        for stack in stacks if self._is_due else ():
            inside = list(_split_modules(stack, options.splits_sequence and stack.model is not None))
            next(iter(stack.blocks.values())).register_forward_pre_hook(partial(self._look, inside))

    def check(self, loss: Tensor) -> None:
        """Peers must have one loss. They compare the first, which waits for the device. A collective call."""
        if not self._is_due or loss.numel() != 1:
            return
        self._is_due, peers = False, self._mesh.topology.peers
        losses = torch.tensor(self._mesh.channel.exchange([float(loss.detach())])).view(-1, peers)
        for low, high in zip(losses.amin(1).tolist(), losses.amax(1).tolist(), strict=True):
            if high - low > self._tolerance * max(1, abs(high)):
                cause = self._hook or "a hook or an attribute inside a block, or from a random generator of your own"
                raise ValueError(
                    f"Ranks that work on the same batch computed different losses, from {low:.6g} to {high:.6g}, so "
                    f"the update would be wrong. The loss uses something that differs by rank, such as from {cause}. "
                    f"{_REMEDY}"
                )

    def _look(self, inside: list[tuple[str, nn.Module, bool]], *_: Any) -> None:
        for name, module, sees_parts in inside if self._hook is None else ():
            if any(map(_is_the_users, backward_hooks(module) + (forward_hooks(module) if sees_parts else []))):
                self._hook = f"the hook on {name}"
                rank_zero_warn(
                    f"The hook on {name} is in a block that is split over ranks, so it may see only this rank's part "
                    f"of the tokens, heads or gradients. A loss or a figure that is built from them is wrong. {_REMEDY}"
                )
                return


def _split_modules(stack: Stack, splits_sequence: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules in split blocks, and whether their inputs or outputs may be parts."""
    for prefix, block in stack.blocks.items():
        if splits_sequence or any(map(_has_split_weight, block.modules())):
            whole = () if splits_sequence else (block, *block.children())
            for name, module in block.named_modules(prefix=prefix):
                yield name, module, module not in whole or _has_split_weight(module)


def _has_split_weight(module: nn.Module) -> bool:
    layouts = ((p.device_mesh, p.placements) for p in module.parameters(recurse=False) if hasattr(p, "placements"))  # type: ignore[attr-defined]
    return any(mesh.mesh_dim_names[-1] == "tensor" and placements[-1].is_shard() for mesh, placements in layouts)


def _is_the_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0] not in _LIBRARIES
