"""Giving each branch of a block as much of a split sequence as the plan says."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_safety.compat.torch.compile import after_forward, before_forward
from lightning_safety.distributed.collectives import all_gather, local_chunk
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.branches import Branch
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.sequence import SequenceSplit
from lightning_safety.parallel.wrapping import Arguments, Signature


def feed_branches(plan: BlockPlan, state: ForwardState, split: SequenceSplit) -> None:
    """A reduce-scatter is left to the row-wise projection that makes it."""
    for path, kind in plan.branches.items():
        branch = plan.block.get_submodule(path)
        if Branch.WHOLE_SEQUENCE in kind:
            _change_input(branch, state, lambda chunk: split.all_gather(chunk, state.length or 0))
            _change_output(branch, state, split.local_chunk)
        if Branch.ALL_GATHER in kind:
            residuals = Branch.REDUCE_SCATTER not in kind
            _change_input(branch, state, lambda chunk: all_gather(chunk, _tokens(chunk), split.tensor), residuals)
        if Branch.LOCAL_CHUNK in kind:
            _change_output(branch, state, lambda output: local_chunk(output, _tokens(output), split.tensor))


def _tokens(hidden: Tensor) -> int:
    """The dimension of the tokens. Some blocks put the rows one after another."""
    return int(hidden.ndim > 2)


def _change_input(
    branch: nn.Module, state: ForwardState, change: Callable[[Tensor], Tensor], residuals: bool = True
) -> None:
    """Change the hidden states, as often as they are passed, and with ``residuals`` what the branch adds to them."""
    signature = Signature(branch)

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        if state.length is None:
            return None
        hidden = signature.first(args, kwargs)
        changed = change(hidden)

        def convert(name: str, value: Any) -> Any:
            if traits.RESIDUAL in name and _alike(value, hidden):
                return change(value) if residuals else value
            return changed if value is hidden else value

        return signature.map(convert, args, kwargs)

    before_forward(branch, hook)


def _change_output(branch: nn.Module, state: ForwardState, change: Callable[[Tensor], Tensor]) -> None:
    """Change the hidden states, and a residual that is returned beside them."""
    signature = Signature(branch)

    def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if state.length is None:
            return output
        hidden = signature.first(args, kwargs)

        def convert(value: Tensor) -> Tensor:
            flattened = value.ndim < hidden.ndim
            return change(value.unflatten(0, hidden.shape[:2])).flatten(0, 1) if flattened else change(value)

        if isinstance(output, Tensor):
            return convert(output)
        return type(output)(convert(value) if _alike(value, output[0]) else value for value in output)

    after_forward(branch, hook)


def _alike(value: Any, hidden: Tensor) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == hidden.shape
