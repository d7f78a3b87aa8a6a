"""Splitting the sequence inside the model, for context and sequence parallelism alike.

The model builds its embeddings, masks and rotary tables for the whole sequence. The hidden states are padded and cut
on entering the first block, and joined on leaving the last, so neither the batch nor the loss sees a difference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.transformers_models import mask_inputs
from lightning_safety.control.mesh import Group, Mesh
from lightning_safety.parallel.cache import without_cache
from lightning_safety.parallel.collectives import gather, pad, piece
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.wrapping import Forward, Signature, around, main_output, with_main_output

ALONE = Group(name="", size=1, rank=0)


@dataclass(frozen=True)
class Cut:
    """How a sequence is divided: over the context-parallel ranks, and each share over the tensor-parallel ones."""

    context: Group
    tensor: Group

    @classmethod
    def of(cls, mesh: Mesh, options: Options) -> "Cut":
        return cls(mesh.context, mesh.tensor if options.sequence_parallel else ALONE)

    @property
    def pieces(self) -> int:
        return self.context.size * self.tensor.size

    @property
    def index(self) -> int:
        return self.context.rank * self.tensor.size + self.tensor.rank

    def share(self, whole: Tensor, dim: int) -> Tensor:
        """What this context-parallel rank's attention modules see."""
        return piece(pad(whole, dim, self.pieces), dim, self.context)

    def piece(self, whole: Tensor, dim: int = 1) -> Tensor:
        """What this rank holds between blocks."""
        return piece(self.share(whole, dim), dim, self.tensor)

    def join(self, part: Tensor, length: int, dim: int = 1) -> Tensor:
        return gather(gather(part, dim, self.tensor), dim, self.context).narrow(dim, 0, length).contiguous()


def check_splittable(stack: Stack, stacks: list[Stack], options: Options) -> None:
    option = "context_parallel_size" if options.context_parallel_size > 1 else "sequence_parallel"
    if stack.model is None:
        problem = "is not a Hugging Face model, so we do not know where it mixes tokens"
    elif sum(other.model is stack.model for other in stacks) > 1:
        problem = "has more than one stack of layers, as encoder-decoder and vision-language models do"
    elif stack.drops_layers:
        problem = "skips layers at random (layerdrop)"
    else:
        return
    raise ValueError(f"{option} cannot split the sequence: {stack.title} {problem}. Train it without {option}.")


def split_sequence(stack: Stack, cut: Cut, positioned: set[nn.Module]) -> None:
    """Cut and join the hidden states. Blocks in ``positioned`` also get their own share of the positions."""
    blocks = list(stack.blocks.values())
    running: list[tuple[int, int] | None] = []  # per forward under way: rows and length, once it has been cut

    def cut_inputs(block: nn.Module) -> None:
        signature, whole = Signature(block), mask_inputs(block)

        @around(block)
        def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            hidden = signature.first(args, kwargs)
            if block is blocks[0] and running and not stack.keeps_cache and hidden.shape[1] >= cut.pieces:
                running[-1], stack.length = hidden.shape[:2], hidden.shape[1]
                args, kwargs = signature.with_first(cut.piece(hidden), args, kwargs)
            if (length := stack.length) is not None:
                args, kwargs = signature.map(without_cache, args, kwargs)
                args, kwargs = signature.map(lambda name, value: _side_input(name, value, length, cut), args, kwargs)
                if block in positioned:
                    args, kwargs = signature.map(
                        lambda name, value: value if name in whole else _positions(name, value, length, cut),
                        args,
                        kwargs,
                    )
            return inner(*args, **kwargs)

    def join(_: nn.Module, __: Any, output: Any) -> Any:
        length, stack.length = stack.length, None
        return output if length is None else with_main_output(output, cut.join(main_output(output), length))

    def normalise_piece(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        """The last norm would otherwise keep several copies of the whole sequence for backward."""
        if not running or len(args) != 1 or kwargs or args[0].shape[:-1] != running[-1] or stack.length is not None:
            return inner(*args, **kwargs)
        return cut.join(inner(cut.piece(args[0])), args[0].shape[1])

    for block in blocks:
        cut_inputs(block)
    for child in stack.owner.children():
        if type(child).__name__.endswith(("RMSNorm", "LayerNorm")):
            around(child)(normalise_piece)
    blocks[-1].register_forward_hook(join)

    @around(stack.base)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        running.append(None)
        try:
            output = inner(*args, **kwargs)
            if stack.length is not None:
                raise ValueError(f"{stack.title} did not run its last layer, where the split sequence is joined.")
        finally:
            shape, stack.length = running.pop(), None
        return output if shape is None else _join_other_outputs(output, *shape, cut)


def _side_input(name: str, value: Any, length: int, cut: Cut) -> Any:
    """A rank's piece of the embeddings that some models hand to every block, beside the hidden states."""
    per_token = isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == length
    return cut.piece(value) if per_token and name.endswith(("_input", "original_hidden_states")) else value


def _positions(name: str, value: Any, length: int, cut: Cut) -> Any:
    """A context-parallel rank's share of position ids, rotary tables and scales by position. Masks stay whole."""
    if not any(word in name for word in ("position", "rotary", "freqs", "scaling")) or "bias" in name:
        return value
    if isinstance(value, tuple | list):
        return type(value)(_positions(name, item, length, cut) for item in value)
    if isinstance(value, Mapping):
        return {key: _positions(name, item, length, cut) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    dim = -2 if value.is_floating_point() or value.is_complex() else -1
    return cut.share(value, dim) if value.ndim >= -dim and value.shape[dim] == length else value


def _join_other_outputs(output: Any, rows: int, length: int, cut: Cut) -> Any:
    """Join what the model collected from its blocks on the way: hidden states and router logits."""
    share = -(-length // cut.pieces) * cut.tensor.size

    def join(value: Any) -> Any:
        if not isinstance(value, Tensor) or not torch.is_floating_point(value) or value.ndim not in (2, 3):
            return value
        flat = value.ndim == 2  # routers see the rows one after another
        tokens = value.shape[0] // rows if flat else value.shape[1]
        if tokens == length or tokens not in (share, share // cut.tensor.size):
            return value
        part = value.unflatten(0, (rows, tokens)) if flat else value
        whole = (Cut(cut.context, ALONE) if tokens == share else cut).join(part, length)
        return whole.flatten(0, 1) if flat else whole

    def join_all(collected: Any) -> Any:
        return tuple(map(join, collected)) if isinstance(collected, tuple) else collected

    if isinstance(output, tuple):
        return tuple(map(join_all, output))
    for key in list(output):
        output[key] = join_all(output[key])
    return output
