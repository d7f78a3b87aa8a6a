"""Reading autograd's graph, and being told when its engine runs."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

Number = float | Tensor

_COUNT = "lightning_safety.count"
_MEAN, _SUM = 1, 2  # the reductions of torch's losses
_SAME_VALUE = ("ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Alias", "NanToNum")
_STEPS_AFTER_THE_MEAN = 4  # a model may still cast its cross-entropy, scale it and add an auxiliary loss


@dataclass(frozen=True)
class Term:
    """One summand of a loss: a sum over elements, times the factors and over the divisors."""

    node: Any
    factors: tuple[Number, ...] = ()
    divisors: tuple[Number, ...] = ()
    count: Tensor | None = None  # if ``node`` is a mean over labels: their number, which is not among the divisors


def note_count(mean: Tensor, count: Tensor | None) -> Tensor:
    """Mark a loss as a mean over ``count`` labels, or with None as one that is not to be looked into."""
    if mean.grad_fn is not None:
        mean.grad_fn.metadata[_COUNT] = count  # type: ignore[index]
    return mean


def is_noted(node: Any) -> bool:
    return _COUNT in node.metadata


def cross_entropy_count(loss: Tensor) -> Tensor | None:
    """The number that torch's cross-entropy divided by on the way to ``loss``, if it was involved."""
    for node in _near(loss.grad_fn):
        if is_noted(node):
            return node.metadata[_COUNT]
        if _is_cross_entropy(node) and node._saved_reduction == _MEAN:
            return _saved(node, "total_weight")
    return None


def cross_entropy_labels(term: Term) -> Tensor | None:
    """Which of its targets count, if the term sums a cross-entropy."""
    node = next(filter(_is_cross_entropy, _near(term.node)), None)
    if node is None or (targets := _saved(node, "target")) is None:
        return None
    ignored = node._saved_ignore_index
    return targets != (ignored - 2**64 if ignored >= 2**63 else ignored)  # torch reports it unsigned


def terms(loss: Tensor, is_left_out: Callable[[Any], bool] = lambda _: False) -> list[Term] | None:
    """A loss of one element as a weighted sum of reductions. None if it is anything else, such as their product."""
    found, pending = list[Term](), [Term(loss.grad_fn)]
    while pending:
        term = pending.pop()
        if term.node is None:
            return None
        if (inner := _unfold(term)) is None and not is_left_out(term.node):
            return None
        for part, is_final in inner or ():
            (found if is_final else pending).append(part)
    return found


def _unfold(term: Term) -> list[tuple[Term, bool]] | None:
    """The summands of one node, and for each whether it is a reduction."""
    node, factors, divisors = term.node, term.factors, term.divisors
    kind = type(node).__name__.partition("Backward")[0]
    first, second, *_ = [earlier for earlier, _ in node.next_functions] + [None, None]
    if is_noted(node):
        return None if (count := node.metadata[_COUNT]) is None else [(replace(term, count=count), True)]
    if _is_cross_entropy(node) and node._saved_reduction == _MEAN:
        return None if (count := _saved(node, "total_weight")) is None else [(replace(term, count=count), True)]
    if _is_cross_entropy(node) and node._saved_reduction == _SUM:
        return [(term, True)]
    if kind in ("Sum", "Mean") and (shape := node._saved_self_sym_sizes):  # a mean over one row is one over rows
        return [(replace(term, divisors=(*divisors, math.prod(shape)) if kind == "Mean" else divisors), True)]
    if kind in ("Sum", "Mean", *_SAME_VALUE):
        inner = [Term(first, factors, divisors)]
    elif kind in ("Add", "Sub"):
        weight = getattr(node, "_saved_alpha", 1) * (1 if kind == "Add" else -1)
        inner = [Term(first, factors, divisors), Term(second, (*factors, weight), divisors)]
    elif kind in ("Neg", "Rsub") and second is None:
        inner = [Term(first, (*factors, -1), divisors)]
    elif (constant := _constant(node, kind, first, second)) is None:
        return None
    elif kind == "Mul":
        inner = [Term(first or second, (*factors, constant), divisors)]
    else:
        inner = [Term(first, factors, (*divisors, constant))]
    return [(part, False) for part in inner if part.node is not None]


def _constant(node: Any, kind: str, first: Any, second: Any) -> Number | None:
    """The operand without a gradient of a product, or such a divisor."""
    if kind in ("Mul", "Div") and second is None:
        return _saved(node, "other")
    return _saved(node, "self") if kind == "Mul" and first is None else None


def _saved(node: Any, name: str) -> Any:
    """What the node keeps for backward. None under checkpointing, where reading it would run the user's code again."""
    # Recomputation begins by installing hooks of its own, so it fails here before it has run anything.
    with suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks("The graph is only being read."):
        return getattr(node, f"_saved_{name}")
    return None


def _is_cross_entropy(node: Any) -> bool:
    return type(node).__name__.startswith("NllLoss")


def _near(start: Any) -> Iterator[Any]:
    nodes = [start] if start is not None else []
    for _ in range(_STEPS_AFTER_THE_MEAN):
        yield from nodes
        nodes = [earlier for node in nodes for earlier, _ in node.next_functions if earlier is not None]


def leaves(outputs: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors in which a backward from ``outputs`` would leave a gradient."""
    pending: list[Any] = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


class BackwardPass(NamedTuple):
    """One call of ``Tensor.backward``, ``autograd.backward`` or ``autograd.grad``."""

    outputs: tuple[Any, ...]
    gradients: tuple[Any, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unreachable: bool
    accumulate_grad: bool  # False for ``autograd.grad``


@contextmanager
def engine_intercepted(around: Callable[[Callable[[BackwardPass], Any], BackwardPass], Any]) -> Iterator[None]:
    """Within the block, every backward pass is a call of ``around(run, its_arguments)``."""
    engine = torch.autograd._engine_run_backward  # all public ways lead here, however they were imported

    def run(given: BackwardPass) -> Any:
        return engine(*given[:5], allow_unreachable=given.allow_unreachable, accumulate_grad=given.accumulate_grad)

    def intercept(*args: Any, **kwargs: Any) -> Any:
        given = BackwardPass(*args, **kwargs)
        is_traced = any(isinstance(output, Tensor) and is_fake(output) for output in given.outputs)  # by the compiler
        return run(given) if is_traced else around(run, given)

    torch.autograd._engine_run_backward = intercept
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = engine
