"""The two ends of a split sequence, where it is deferred: from the embeddings to the first block, and after the last.

Only the code of libraries ever sees a deferred tensor. If the user has a hook or a forward of their own in its way, or
asks for the hidden states, it is built as in one process. Their code may read it on one rank alone, or keep it.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_safety.compat.torch.autograd import global_hooks
from lightning_safety.parallel.deferred import Lookup, built, defer, recipe_of
from lightning_safety.parallel.plan.anatomy import has_users_forward
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.module_hooks import has_users_hook
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Arguments, Forward, Signature, around

_SOURCE = "_source_of_the_embeddings"


def defer_ends(stack: Stack, state: ForwardState, fused_loss: bool) -> None:
    """Goes around ``join_model_outputs``. Only for a fused loss do the last hidden states leave it deferred."""
    first, *_ = blocks = list(stack.blocks.values())
    inside = {module for block in blocks for module in block.modules()}
    on_the_way = [module for module in stack.model.modules() if module not in inside] + [first, blocks[-1]]
    base_signature, signature, fusing = Signature(stack.base), Signature(stack.model), list[bool]()

    def is_seen(given: Mapping[str, Any]) -> bool:
        asked = given.get("output_hidden_states")
        if (asked is not None and asked is not False) or stack.base.config.output_hidden_states:
            return True
        hooked = (has_users_hook(module) for module in on_the_way if module is not stack.model)
        return bool(global_hooks()) or any(hooked) or any(map(has_users_forward, on_the_way))

    with suppress(NotImplementedError):
        _defer_lookups(stack.base.get_input_embeddings(), state)
    for block in blocks:
        _pass_through_fsdp(block, block is first)

    @around(stack.base)
    def base(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        state.defers = not (torch.compiler.is_compiling() or is_seen(base_signature.named(args, kwargs)))
        try:
            output = inner(*args, **kwargs)
        finally:
            state.defers = False
        return output if fusing and fusing[-1] else _all_built(output)

    if not fused_loss or stack.model is stack.base:
        return

    @around(stack.model)
    def model(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        fusing.append(signature.named(args, kwargs).get("labels") is not None)
        try:
            return _all_built(inner(*args, **kwargs))
        finally:
            fusing.pop()


def _defer_lookups(embeddings: nn.Module, state: ForwardState) -> None:
    @around(embeddings)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if not state.defers or state.keeps_cache:
            return inner(*args, **kwargs)
        with _DeferLookups():
            return inner(*args, **kwargs)


class _DeferLookups(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.embedding or kwargs["max_norm"] or kwargs["scale_grad_by_freq"]:  # both look at all ids
            return function(*args, **kwargs)
        tokens, table = args
        return defer(Lookup(table, tokens, lambda table, tokens: function(tokens, table, **kwargs)))


def _pass_through_fsdp(block: nn.Module, is_first: bool) -> None:
    """FSDP puts a block's inputs through an autograd function, to learn when its backward ends. It gets the source."""
    signature = Signature(block)

    def take_apart(_: nn.Module, args: Any, kwargs: Any) -> Arguments:
        recipe = recipe_of(signature.first(args, kwargs)) if is_first else None
        if recipe is None:
            return signature.map(lambda _, value: built(value), args, kwargs)
        args, kwargs = signature.map(lambda _, value: built(value), *signature.with_first(None, args, kwargs))
        hidden = defer(replace(recipe, source=recipe.source.detach()))
        return signature.with_first(hidden, args, {**kwargs, _SOURCE: recipe.source})

    def put_together(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if (source := kwargs.pop(_SOURCE, None)) is not None:
            recipe = recipe_of(signature.first(args, kwargs))
            assert recipe is not None, "a hook has built the embeddings without their gradient"
            args, kwargs = signature.with_first(defer(replace(recipe, source=source)), args, kwargs)
        return inner(*args, **kwargs)

    block.register_forward_pre_hook(take_apart, prepend=True, with_kwargs=True)
    if is_first:
        around(block)(put_together)


def _all_built(output: Any) -> Any:
    if isinstance(output, Mapping):
        for key in list(output):
            output[key] = _all_built(output[key])  # type: ignore[index]
    return tuple(map(_all_built, output)) if type(output) is tuple else built(output)
