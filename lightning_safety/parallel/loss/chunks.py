"""The head and its cross-entropy, a chunk of tokens at a time.

The gradient of a summed cross-entropy needs nothing from later in the step but one factor. So each chunk's gradients
are taken while its logits are at hand: three matrix products, as without chunks, and nothing is recomputed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_safety.compat.torch.kernels.matmul import add_product

# So many that one chunk, in all its copies, stays well below the whole logits. Compiled, it has no fp32 copies.
_FEWEST_CHUNKS, _FEWEST_COMPILED_CHUNKS = 8, 4
_MOST_TOKENS = 4096  # in a chunk; the matrix products get no faster beyond


class Curve(NamedTuple):
    """What a model does to the output ``z`` of its head: ``scale * z``, or ``cap * tanh(scale * z)``."""

    scale: float = 1.0
    cap: float | None = None


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, curve: Curve, compiled: bool = False
) -> Tensor:
    """The cross-entropy of ``curve(linear(hidden, weight, bias))``, summed over the tokens, in fp32 or wider."""
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    score, fewest = (_compiled_score(), _FEWEST_COMPILED_CHUNKS) if compiled else (_score, _FEWEST_CHUNKS)
    size = min(len(hidden) // fewest + 1, _MOST_TOKENS)
    with torch.autocast(hidden.device.type, enabled=False):
        return _Chunks.apply(hidden, weight, bias, targets, curve, score, size, wanted)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        curve: Curve,
        score: Callable[..., tuple[Tensor, Tensor, Tensor]],
        size: int,
        wanted: list[bool],
    ) -> Tensor:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        loss = hidden.new_zeros((), dtype=wide)
        of_hidden = torch.empty_like(hidden) if wanted[0] else None
        of_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None

        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            columns = targets[rows].unsqueeze(1)
            part, of_logits, of_targets = score(torch.nn.functional.linear(hidden[rows], weight, bias), columns, curve)
            loss += part
            of_logits.scatter_(1, columns, of_targets)
            if of_hidden is not None:
                torch.mm(of_logits, weight, out=of_hidden[rows])
            if of_weight is not None:
                add_product(of_weight, of_logits.T, hidden[rows])
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=wide)
            del of_logits  # before the next chunk's are made

        ctx.save_for_backward(of_hidden, of_weight, of_bias)
        ctx.dtype, ctx.slope = hidden.dtype, curve.scale * (1 if curve.cap is None else curve.cap)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        factor = (gradient * ctx.slope).reshape(1)  # a 0-dim factor would be rounded to the other operand's dtype
        scaled = (
            None if saved is None else torch.mul(saved, factor, out=torch.empty_like(saved, dtype=ctx.dtype))
            for saved in ctx.saved_tensors
        )
        return *scaled, None, None, None, None, None


def _score(outputs: Tensor, columns: Tensor, curve: Curve) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk's loss; its gradient, but for the curve's constant factors; and what replaces that at the targets.

    At a target the gradient is ``p - 1``. Taking it before rounding keeps its digits when the model is nearly right.
    """
    logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if curve.scale != 1:
        logits = logits * curve.scale
    if curve.cap is not None:
        bent = logits.tanh()
        logits = bent * curve.cap
    logits = logits.log_softmax(1)
    picked = logits.gather(1, columns)
    everywhere, at_targets = logits.exp_(), picked.expm1()
    if curve.cap is not None:
        flattening = bent.square_().neg_().add_(1)
        everywhere, at_targets = everywhere.mul_(flattening), at_targets * flattening.gather(1, columns)
    return -picked.sum(), everywhere.to(outputs.dtype), at_targets.to(outputs.dtype)


@cache
def _compiled_score() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The same in one kernel, which never writes the fp32 copy."""
    return torch.compile(_score)
