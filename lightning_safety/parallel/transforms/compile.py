"""``compile``: each block as one graph, with its collectives and its recomputation inside.

The graph sits inside FSDP's hooks and tensor parallelism's local weights, so it sees plain tensors only, and the blocks
of a stack share it. The first new length makes it general, after which no length compiles again.
"""

import warnings
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_safety.compat.torch.compile import GRAPH_BREAKS, block_settings
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.cache import without_cache
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.recompute import is_recomputed, keep_attention
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper

_IN_PARTS = (
    "Only the parts between its graph breaks are compiled, which is as exact but slower. "
    "TORCH_LOGS=graph_breaks lists them."
)
_UNCOMPILED = "It runs uncompiled from here on, which is as exact but slower."

_copies: list[CodeType] = []  # kept for good: the compiler trips over code that has been freed


def check_compiler(mesh: Mesh) -> None:
    """Compile a trifle, and refuse on every rank if any cannot."""

    def refusal(error: Exception) -> ValueError:  # each missing tool fails in its own way
        return ValueError(
            f"compile=True cannot work: {_gist(error)}. torch.compile needs a C++ compiler, which CXX can name, and "
            "on a GPU Triton and a C compiler. Or train without compile."
        )

    with mesh.hosts.fail_together(refusal):
        if not _compiled(_is_compiled, fullgraph=False)(torch.zeros(2, device=mesh.device)).all():
            raise ValueError(
                "torch.compile runs its function uncompiled, as under TORCH_COMPILE_DISABLE or suppress_errors"
            )


class Compiler:
    """Compiles one stack. ``compile`` goes inside a block's other wrappers, and ``fall_back`` around them."""

    def __init__(self, stack: Stack, state: ForwardState, options: Options, in_parts: bool = False) -> None:
        """``in_parts`` is for blocks that are known not to be one graph, as those that send tokens to experts."""
        self._stack, self._state, self._options = stack, state, options
        self._run = _compiled(_run, fullgraph=not in_parts)
        state.whole_graphs = not in_parts

    def compile(self, block: nn.Module) -> Wrapper:
        signature, stack, state, options = Signature(block), self._stack, self._state, self._options

        def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            if state.keeps_cache:  # generation: a graph for each layer of the cache would not pay
                return inner(*args, **kwargs)
            args, kwargs = signature.map(partial(without_cache, state), args, kwargs)
            recomputed = state.whole_graphs and is_recomputed(block, stack, state, options)
            if isinstance(inner, MethodType):  # the compiler may tell bound methods apart, and so the blocks
                args = (inner.__self__, *args)
                inner = inner.__func__
            with block_settings():
                return self._run(inner, recomputed and (options.activation_checkpointing or True), args, kwargs)

        return forward

    def fall_back(self, block: nn.Module) -> Wrapper:
        def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            try:
                return inner(*args, **kwargs)
            except (*GRAPH_BREAKS, _NotTraced) as error:
                if not self._state.whole_graphs:
                    raise
                cause, is_traced = _gist(error), not isinstance(error, _NotTraced)
            name, outcome = type(block).__name__.removeprefix("FSDP"), _IN_PARTS if is_traced else _UNCOMPILED
            warnings.warn(f"compile=True cannot make one graph of {name}: {cause}. {outcome}", stacklevel=1)
            # Backward may be outside the dispatch mode, and must not recompute compiled what forward ran uncompiled.
            self._run, self._state.whole_graphs = _compiled(_run, fullgraph=False) if is_traced else _run, False
            return inner(*args, **kwargs)

        return forward


class _NotTraced(Exception):
    pass


def _run(forward: Forward, checkpointing: bool | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def call() -> Any:
        return forward(*args, **kwargs)

    if checkpointing and not torch.compiler.is_compiling():  # backward would redo it without its local weights
        raise _NotTraced("torch.compile did not trace it, as happens inside a dispatch mode")
    if checkpointing == "selective":
        return checkpoint(call, use_reentrant=False, context_fn=keep_attention)
    return checkpoint(call, use_reentrant=False) if checkpointing else call()


def _is_compiled(zeros: Tensor) -> Tensor:
    return zeros + int(torch.compiler.is_compiling())


def _compiled(function: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    """Compile a copy. The compiler files graphs and changing sizes under the code, where other models' would count."""
    _copies.append(function.__code__.replace(co_name=f"{function.__name__}_{len(_copies)}"))
    return torch.compile(FunctionType(_copies[-1], function.__globals__), fullgraph=fullgraph)


def _gist(error: Exception) -> str:
    """The first lines of one of the compiler's long errors."""
    return " ".join(" ".join(str(error).strip().split("\n\n")[0].splitlines()[:2]).split()).rstrip(".")
