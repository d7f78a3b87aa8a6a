"""Hidden states of a whole sequence that are not built unless somebody needs them.

Before its first block and after its last, a model handles the whole sequence, though it mostly just passes it on. It
gets this stand-in, which follows casts, scaling, and picking and reshaping tokens. Anything else builds the real tensor
and runs on that, so there is no list of models to get wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_safety.compat.torch.autograd import VIEW_BASE

Change = Callable[[Tensor], Tensor]

_FACTS = {"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "is_floating_point", "__len__"}
_PER_ELEMENT = {"to", "float", "mul", "__mul__", "__rmul__", "div", "__truediv__"}
_RESHAPES = {"view", "reshape", "flatten", "unsqueeze"}


@dataclass(frozen=True, eq=False)
class Lookup:
    """Embeddings that have not been looked up. Any rank can build any of them by itself."""

    source: Tensor  # to which the gradient flows: the table
    tokens: Tensor  # their ids
    read: Callable[[Tensor, Tensor], Tensor]  # of the two

    def sample(self) -> Tensor:
        return self.read(self.source.detach(), self.tokens.new_zeros(0))

    def build(self) -> Tensor:
        return self.read(self.source, self.tokens)

    def mapped(self, change: Change) -> "Lookup":
        return replace(self, read=lambda source, tokens: change(self.read(source, tokens)))

    def rearranged(self, tokens: Tensor, _change: Change) -> "Lookup":
        return replace(self, tokens=tokens)

    def needing_gradient(self) -> "Lookup":
        """Of a frozen table, so that backward runs through all blocks."""
        zero = self.sample().new_zeros((), requires_grad=True)
        return Lookup(zero, self.tokens, lambda source, tokens: self.read(self.source, tokens) + source)


@dataclass(frozen=True, eq=False)
class Chunks:
    """Hidden states of which each rank has a chunk. To build them is a collective."""

    source: Tensor  # this rank's chunk
    tokens: Tensor  # their places in all chunks end to end, from 1 up; 0 is padding that no rank has
    own: range  # the places in this rank's chunk
    join: Change

    def sample(self) -> Tensor:
        return self.source

    def build(self) -> Tensor:
        return self.join(self.source)

    def mapped(self, change: Change) -> "Chunks":
        return replace(self, source=change(self.source))

    def rearranged(self, tokens: Tensor, change: Change) -> "Chunks":
        join = self.join
        return replace(self, tokens=tokens, join=lambda source: change(join(source)))


Recipe = Lookup | Chunks


class Deferred(Tensor):
    """Has the shape, dtype and device of what its recipe builds, and no memory."""

    _recipe: Recipe
    _built: Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if args and (recipe := recipe_of(self := args[0])):
            if name == "requires_grad_" and args[1:] == (True,) and isinstance(recipe, Lookup):
                self._recipe = recipe if recipe.source.requires_grad else recipe.needing_gradient()
                name = "requires_grad"
            if name == VIEW_BASE:  # FSDP asks
                return None
            if name in _FACTS or name == "register_hook":  # by which FSDP learns that backward has reached a block
                return super().__torch_function__(function, types, args, kwargs)
            if (result := _follow(self, recipe, name, function, args[1:], kwargs)) is not None:
                return result
        args, kwargs = apply_to_collection((args, kwargs), cls, built, allow_frozen=True)
        return function(*args, **kwargs)


def defer(recipe: Recipe) -> Tensor:
    stand_in, source = _StandIn.apply(recipe.source, recipe.tokens.shape, recipe.sample().detach())
    stand_in._recipe = replace(recipe, source=source)
    return stand_in


def recipe_of(value: Any) -> Recipe | None:
    """None once the real tensor has been built, which may since have been edited."""
    return value._recipe if isinstance(value, Deferred) and value._built is None else None


def built(value: Any) -> Any:
    """The real tensor for a deferred one, and any other value as it is."""
    if not isinstance(value, Deferred):
        return value
    if value._built is None:
        with torch.set_grad_enabled(value.requires_grad):
            value._built = value._recipe.build()
    return value._built


def rearrange(hidden: Tensor, change: Change) -> Tensor:
    """``change(hidden)``, for a function that moves the tokens about, whatever their width."""
    if (recipe := recipe_of(hidden)) is None:
        return change(built(hidden))
    return defer(recipe.rearranged(change(recipe.tokens[..., None])[..., 0], change))


def _follow(self: Tensor, recipe: Recipe, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The function's result, if that needs no real tensor to be kept."""

    def change(tensor: Tensor) -> Tensor:
        return function(tensor, *args, **kwargs)

    if name == "contiguous" or (function is F.dropout and not (kwargs["p"] and kwargs["training"])):
        return self
    if name == "detach":
        return recipe.build().detach()
    if name in _PER_ELEMENT and all(map(_is_constant, (*args, *kwargs.values()))):
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if change(empty) is empty else defer(recipe.mapped(change))
    if name in _RESHAPES:
        result = change(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        if result.shape[-1] == self.shape[-1] and result.dtype == self.dtype:
            return defer(recipe.rearranged(recipe.tokens.reshape(result.shape[:-1]), change))
    picks_tokens = name == "index_select" and len(args) == 2 and 0 <= args[0] < self.ndim - 1
    if picks_tokens or (name == "__getitem__" and _slices_tokens(args[0], self.ndim)):
        return rearrange(self, change)
    return None


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Tensor) or not (value.ndim or value.requires_grad)


def _slices_tokens(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(isinstance(part, slice) or part is Ellipsis for part in parts):
        return False
    return parts[-1] == slice(None) or (len(parts) < ndim and Ellipsis not in parts)


class _StandIn(torch.autograd.Function):
    """The source passes through too, so that its gradient sets off the hooks on the stand-in."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, tokens: torch.Size, sample: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        nothing = torch.full((), torch.nan, dtype=sample.dtype, device=sample.device)
        return nothing.expand(*tokens, sample.shape[-1]).detach().as_subclass(Deferred), source.detach()

    @staticmethod
    def backward(ctx: Any, stray: Tensor | None, gradient: Tensor | None) -> Any:
        if stray is not None:  # Function.apply is the one call that does not come through __torch_function__
            raise ValueError(
                "The model hands its embeddings or its last hidden states straight to a torch.autograd.Function, but "
                "under a split sequence they are only built on demand. Pass it hidden_states.clone()."
            )
        return gradient, None, None
