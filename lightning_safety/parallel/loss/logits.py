"""Logits that are never computed.

The head returns this stand-in, and the model's own forward and loss go on as usual. It follows what they do to it as
far as it can do the same in chunks: casts, scaling, a soft cap, picking and reshaping tokens, and at last torch's
cross-entropy. Anything else is refused, so there is no list of models to get wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_safety.compat.transformers.models import IGNORE_INDEX
from lightning_safety.parallel.loss.chunks import Curve


class Unfusable(ValueError):
    """The same on every rank, since it depends on the model's code alone."""


def refusal(title: str, problem: str) -> Unfusable:
    return Unfusable(
        f"fused_loss=True cannot reproduce the loss of {title} exactly: it {problem}. What works is a linear head, "
        "whose logits may be scaled or soft-capped, and a plain cross-entropy. Train this model without fused_loss."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Logits:
    """``curve(linear(hidden, weight, bias))``, in the eyes of the model that is named ``title``."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    title: str
    cross_entropy: Callable[["Logits", Tensor, int, str], Tensor]  # of the targets, ignored label and reduction
    curve: Curve = Curve()  # noqa: RUF009 (a tuple)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], len(self.weight)])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Logits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        return replace(self, dtype=torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs).dtype)

    def __mul__(self, factor: object) -> "Logits":
        if not isinstance(factor, int | float):
            self._refuse("multiplies its logits by something other than a number")
        scale, cap = self.curve
        return replace(self, curve=Curve(scale * factor) if cap is None else Curve(scale, cap * factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "Logits":
        return self * (1 / divisor if isinstance(divisor, int | float) else divisor)

    def tanh(self) -> "Logits":
        if self.curve.cap is not None:
            self._refuse("caps its logits twice")
        return replace(self, curve=Curve(self.curve.scale, 1.0))

    def reshape(self, *shape: Any) -> "Logits":
        return self._with_shape(self._meta_tensor().reshape(*shape).shape)

    view = reshape

    def flatten(self, *args: Any, **kwargs: Any) -> "Logits":
        return self._with_shape(self._meta_tensor().flatten(*args, **kwargs).shape)

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        used = sum(part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts)
        reaches_vocabulary = used >= self.ndim or any(part is Ellipsis for part in parts[:-1])
        if reaches_vocabulary and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
            self._refuse("picks among the vocabulary of its logits")
        return replace(self, hidden=self.hidden[index])

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self = next(_among([*args, *kwargs.values()]))
        if not (args and args[0] is self and function in (torch.tanh, F.cross_entropy)):
            self._refuse(f"passes its logits to {getattr(function, '__name__', function)}")
        return self.tanh() if function is torch.tanh else self._finish(*args[1:], **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # libraries look for their protocols on any object
            raise AttributeError(name)
        self._refuse(f"uses logits.{name}")

    def _other_arithmetic(self, *_: Any) -> NoReturn:
        self._refuse("adds to its logits, or changes them by more than a factor")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __matmul__ = __setitem__ = _other_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = __rtruediv__ = _other_arithmetic

    def _finish(
        self, target: Tensor, ignore_index: int = IGNORE_INDEX, reduction: str = "mean", **extras: Any
    ) -> Tensor:
        if unusual := [name for name, value in extras.items() if isinstance(value, Tensor) or value not in (None, 0)]:
            self._refuse(f"passes {unusual[0]} to its cross-entropy")
        if reduction not in ("mean", "sum") or target.is_floating_point() or self.ndim != 2:
            self._refuse("does not take the mean or sum of a cross-entropy with one label per token")
        if target.shape != self.shape[:1]:
            raise ValueError(f"{self.title} got {target.numel()} labels for {len(self.hidden)} tokens.")
        return self.cross_entropy(self, target, ignore_index, reduction)

    def _meta_tensor(self) -> Tensor:
        return torch.empty((), device="meta").expand(self.shape)

    def _with_shape(self, shape: torch.Size) -> "Logits":
        if shape[-1] != len(self.weight):
            self._refuse(f"reshapes its {len(self.weight)} logits per token to {shape[-1]}")
        return replace(self, hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    def _refuse(self, problem: str) -> NoReturn:
        raise refusal(self.title, problem)

    def float(self) -> "Logits":  # last, since it hides the built-in from the annotations that follow
        return self.to(torch.float32)


def _among(values: Any) -> Any:
    for value in values:
        if isinstance(value, Logits):
            yield value
        elif isinstance(value, list | tuple):
            yield from _among(value)
