"""How much of a split sequence each branch of a block needs. A branch is a child of the block, such as its MLP."""

from collections.abc import Iterator
from enum import Flag, auto

from torch import nn

from lightning_safety.compat.experts import has_experts_interface
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import attention_modules, needs_whole_sequence
from lightning_safety.parallel.plan.structure import has_forward
from lightning_safety.parallel.plan.tensor_parallel.styles import COLWISE, ROWWISE, Styles


class Branch(Flag):
    """What happens at a branch's two ends. All but the first two are for sequence parallelism."""

    LOCAL = 0  # it treats each token by itself, as norms and unsplit MLPs do
    WHOLE_SEQUENCE = auto()  # it mixes tokens outside an attention function, so every rank runs it on all of them
    ALL_GATHER = auto()  # its input comes from all tensor-parallel ranks
    REDUCE_SCATTER = auto()  # its row-wise projection leaves each of them its own chunk of the sum
    LOCAL_CHUNK = auto()  # each of them keeps its own chunk of the output


def plan_branches(block: nn.Module, styles: Styles, sequence_parallel: bool) -> dict[nn.Module, Branch]:
    return {branch: _kind(name, branch, styles, sequence_parallel) for name, branch in _branches(block)}


def closing_modules(branch: nn.Module, styles: Styles) -> list[nn.Module]:
    """Those whose output is summed over the tensor-parallel ranks."""
    return [part for part in branch.modules() if part in styles and (styles[part].dim == 1 or styles[part].routed)]


def _kind(name: str, branch: nn.Module, styles: Styles, sequence_parallel: bool) -> Branch:
    if needs_whole_sequence(branch) or traits.CROSS_ATTENTION.search(name):
        return Branch.WHOLE_SEQUENCE
    used = {styles[part] for part in branch.modules() if part in styles}
    if not sequence_parallel or not (used or attention_modules(branch)):
        return Branch.LOCAL
    # A branch that is only one half of a column-wise and row-wise pair has gathered tokens at its inner end.
    start = Branch.LOCAL if used == {ROWWISE} else Branch.ALL_GATHER
    # Where the sum is the branch's result, summing and cutting are one collective, at half the traffic.
    closing = closing_modules(branch, styles)
    is_last = len(closing) == 1 and closing[0] in (branch, *branch.children()) and styles[closing[0]].dim == 1
    if is_last and not any(map(has_experts_interface, branch.modules())):
        return start | Branch.REDUCE_SCATTER
    return start if used == {COLWISE} else start | Branch.LOCAL_CHUNK


def _branches(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from [(name, child)] if has_forward(child) else _branches(child)
