"""Giving each branch of a block as much of a split sequence as it needs.

Norms and unsplit MLPs treat each token by itself, and work on the rank's piece. Attention, and an MLP whose width is
split, need the pieces of all tensor-parallel peers. Whatever else mixes tokens gets the whole sequence.
"""

import re
from functools import partial
from typing import Any

from torch import nn

from lightning_safety.compat.transformers_attention import uses_attention_interface
from lightning_safety.parallel.collectives import gather, piece
from lightning_safety.parallel.plan import Plan
from lightning_safety.parallel.sequence import Cut
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.wrapping import Arguments, Signature, main_output, with_main_output

_MIXER_NAMES = re.compile("Attention|Attn|Mixer|Mamba|Recurrent")


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """The modules whose attention function can be reached, and so be split."""
    return list(filter(uses_attention_interface, module.modules()))


def feed_branches(block: nn.Module, plan: Plan, stack: Stack, cut: Cut) -> set[nn.Module]:
    """Returns the row-wise projections that must leave each peer just its piece of their sum."""
    scattering = set()
    for branch in block.children():
        signature, attends = Signature(branch), bool(attention_modules(branch))
        if not attends and _mixes_tokens(branch):
            branch.register_forward_pre_hook(partial(_join_input, signature, stack, cut), with_kwargs=True)
            branch.register_forward_hook(partial(_cut_output, stack, cut))
            continue
        if cut.tensor.size == 1:
            continue
        opening = [module for module in branch.modules() if module in plan and plan[module].dim == 0]
        closing = [module for module in branch.modules() if module in plan and plan[module].dim == 1]
        if opening or attends:
            branch.register_forward_pre_hook(partial(_gather_input, signature, stack, cut), with_kwargs=True)
        # Where the sum is the branch's result, summing and cutting are one collective, at half the traffic.
        if len(closing) == 1 and closing[0] in (branch, *branch.children()):
            scattering.update(closing)
        elif closing or attends:
            branch.register_forward_hook(partial(_take_piece, stack, cut))
    return scattering


def _mixes_tokens(branch: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) or _MIXER_NAMES.search(type(part).__name__) for part in branch.modules())


def _join_input(signature: Signature, stack: Stack, cut: Cut, _: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
    if stack.length is None:
        return None
    return signature.with_first(cut.join(signature.first(args, kwargs), stack.length), args, kwargs)


def _cut_output(stack: Stack, cut: Cut, _: nn.Module, __: Any, output: Any) -> Any:
    return output if stack.length is None else with_main_output(output, cut.piece(main_output(output)))


def _gather_input(
    signature: Signature, stack: Stack, cut: Cut, _: nn.Module, args: Any, kwargs: Any
) -> Arguments | None:
    if stack.length is None:
        return None
    return signature.with_first(gather(signature.first(args, kwargs), -2, cut.tensor), args, kwargs)


def _take_piece(stack: Stack, cut: Cut, _: nn.Module, __: Any, output: Any) -> Any:
    return output if stack.length is None else with_main_output(output, piece(main_output(output), -2, cut.tensor))
