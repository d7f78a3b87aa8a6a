"""Splitting the sequence inside the model, for context and sequence parallelism alike.

The model builds its masks and rotary tables for the whole sequence. The hidden states are padded and cut on entering
the first block, and joined on leaving the last, so neither the batch nor the loss sees a difference. At both ends they
may be deferred (``long_context/ends.py``), and are then never whole unless something needs them to be.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_safety.distributed.collectives import all_gather, all_reduce, local_chunk, pad
from lightning_safety.distributed.mesh import Group, Mesh
from lightning_safety.parallel.deferred import Chunks, Lookup, built, defer, recipe_of
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.block import BlockPlan, PerToken
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.cache import without_cache
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around, main_output, with_main_output, wrap

ALONE = Group(name="", size=1, rank=0)


@dataclass(frozen=True)
class SequenceSplit:
    """A sequence is divided over the context-parallel ranks, and each one's chunk over the tensor-parallel ones."""

    context: Group
    tensor: Group

    @classmethod
    def of(cls, mesh: Mesh, options: Options) -> "SequenceSplit":
        return cls(mesh.context, mesh.tensor if options.sequence_parallel else ALONE)

    @property
    def size(self) -> int:
        return self.context.size * self.tensor.size

    @property
    def rank(self) -> int:
        return self.context.rank * self.tensor.size + self.tensor.rank

    def context_chunk(self, whole: Tensor, dim: int) -> Tensor:
        """What this context-parallel rank's attention modules see."""
        return local_chunk(pad(whole, dim, self.size), dim, self.context)

    def local_chunk(self, whole: Tensor, dim: int = 1) -> Tensor:
        """What this rank holds between blocks."""
        return local_chunk(self.context_chunk(whole, dim), dim, self.tensor)

    def all_gather(self, chunk: Tensor, length: int, dim: int = 1) -> Tensor:
        """Never a view, on which FSDP would lose its hook to an edit in place."""
        whole = all_gather(all_gather(chunk, dim, self.tensor), dim, self.context)
        if whole.shape[dim] == length:
            return whole
        return whole.narrow(dim, 0, length).clone(memory_format=torch.contiguous_format)

    def defer_gather(self, chunk: Tensor, length: int) -> Tensor:
        rows, width, _ = chunk.shape
        held = rows * width
        places = torch.arange(1, self.size * held + 1, device=chunk.device).view(self.size, rows, width)
        own = range(1 + self.rank * held, 1 + (self.rank + 1) * held)
        join = partial(self.all_gather, length=length)
        return defer(Chunks(chunk, places.movedim(0, 1).flatten(1)[:, :length], own, join))

    def all_agree(self, vote: bool, device: torch.device) -> bool:
        """This waits for the device, so ask early in a forward, when it has little to do."""
        against = torch.full((1,), float(not vote), device=device)
        return not all_reduce(all_reduce(against, self.tensor), self.context).tolist()[0]


def split_sequence(
    plan: BlockPlan, state: ForwardState, split: SequenceSplit, is_first: bool, is_last: bool
) -> Wrapper:
    """The first block cuts the hidden states, and the last joins them. Each cuts its other per-token inputs."""
    signature = Signature(plan.block)

    def cut_positions(value: Any, length: int) -> Any:
        """A context-parallel rank's chunk of position ids, rotary tables and scales, which the blocks share."""
        if isinstance(value, tuple | list):
            return type(value)(cut_positions(item, length) for item in value)
        if isinstance(value, Mapping):
            return {key: cut_positions(item, length) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        dim = -2 if value.is_floating_point() or value.is_complex() else -1
        if value.ndim < -dim or value.shape[dim] != length:
            return value
        if value not in state.cuts:
            state.cuts[value] = split.context_chunk(value, dim)
        return state.cuts[value]

    def cut(length: int, name: str, value: Any) -> Any:
        kind = plan.per_token(name)
        if kind is PerToken.HIDDEN and isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == length:
            return split.local_chunk(value)
        return cut_positions(value, length) if kind is PerToken.POSITIONS else without_cache(state, name, value)

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        hidden = signature.first(args, kwargs)
        if is_first and state.shapes and not state.keeps_cache and hidden.shape[1] >= split.size:
            state.shapes[-1], state.length = hidden.shape[:2], hidden.shape[1]
            state.defers = split.all_agree(state.defers, hidden.device)  # one rank alone may have a hook
            if isinstance(lookup := recipe_of(hidden), Lookup):
                hidden = replace(lookup, tokens=split.local_chunk(lookup.tokens)).build()
            else:
                hidden = split.local_chunk(hidden)
        if is_first:
            args, kwargs = signature.with_first(built(hidden), args, kwargs)
        if (length := state.length) is None:
            return inner(*args, **kwargs)
        args, kwargs = signature.map(partial(cut, length), args, kwargs)
        output = inner(*args, **kwargs)
        if not is_last:
            return output
        state.length, chunk = None, main_output(output)
        join = split.defer_gather if state.defers and chunk.ndim == 3 else split.all_gather
        return with_main_output(output, join(chunk, length))

    return forward


def join_model_outputs(stack: Stack, state: ForwardState, split: SequenceSplit) -> None:
    """Around the blocks: the model's final norm runs on chunks too, and all that it returns is whole."""

    def normalise_chunk(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        """The last norm would otherwise keep several copies of the whole sequence for backward."""
        if len(args) == 1 and not kwargs and isinstance(chunks := recipe_of(args[0]), Chunks):
            return defer(chunks.mapped(inner))
        args = tuple(map(built, args))
        is_hidden = len(args) == 1 and not kwargs and [args[0].shape[:-1]] == state.shapes[-1:]
        if not is_hidden or state.length is not None:
            return inner(*args, **kwargs)
        return split.all_gather(inner(split.local_chunk(args[0])), args[0].shape[1])

    for child in stack.owner.children():
        if type(child).__name__.endswith(traits.FINAL_NORMS):
            wrap(child, normalise_chunk)

    @around(stack.base)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        state.shapes.append(None)
        try:
            output = inner(*args, **kwargs)
            if state.length is not None:
                raise ValueError(f"{stack.title} did not run its last layer, where the split sequence is joined.")
        finally:
            shape, state.length = state.shapes.pop(), None
            state.cuts.clear()
        return output if shape is None else _join_other_outputs(output, *shape, split)


def _join_other_outputs(output: Any, rows: int, length: int, split: SequenceSplit) -> Any:
    """Join what the model collected from its blocks on the way: hidden states and router logits."""
    chunk = -(-length // split.size) * split.tensor.size

    def join(value: Any) -> Any:
        if not isinstance(value, Tensor) or not torch.is_floating_point(value) or value.ndim not in (2, 3):
            return value
        flat = value.ndim == 2  # routers see the rows one after another
        tokens = value.shape[0] // rows if flat else value.shape[1]
        is_padded_batch = not flat and len(value) != rows  # as before and after blocks that drop their padding
        if is_padded_batch or tokens == length or tokens not in (chunk, chunk // split.tensor.size):
            return value
        part = value.unflatten(0, (rows, tokens)) if flat else value
        whole = (SequenceSplit(split.context, ALONE) if tokens == chunk else split).all_gather(part, length)
        return whole.flatten(0, 1) if flat else whole

    def join_all(collected: Any) -> Any:
        return tuple(map(join, collected)) if isinstance(collected, tuple) else collected

    if isinstance(output, tuple):
        return tuple(map(join_all, output))
    for key in list(output):
        output[key] = join_all(output[key])
    return output
