"""Running a model on tensors that have a shape and no data.

Fake tensors alone stop at the first ``if`` or ``nonzero``, and make transformers build masks that a real run would not.
So what steers a model stays real here: token ids, positions, masks and the choice of experts. Where such values follow
from weights, they are made up, in a way that spreads the tokens evenly over the experts.
"""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch import memory
from lightning_safety.compat.torch.memory import FakeTensor, tree_map_only
from lightning_safety.preflight.memory.allocation_trace import AllocationTracer
from lightning_safety.preflight.memory.shapes import Shapes, tensors

aten = torch.ops.aten

_LARGEST_REAL = 2**22  # elements
_RANKINGS = {aten.topk, aten.sort, aten.max, aten.min, aten.argmax, aten.argmin}
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class FakeTensors(memory.TorchDispatchMode):
    """While this is entered, no large tensor is allocated or computed, and the tracer hears of each that would be."""

    def __init__(self, tracer: AllocationTracer) -> None:
        super().__init__()
        self._tracer, self._shapes = tracer, Shapes()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back with its local part
        kwargs = kwargs or {}
        if operator.namespace == "prim" or memory.active_fake_mode():  # DTensor is working out a global shape
            return operator(*args, **kwargs)
        output = self._run(operator, args, kwargs)
        self._tracer.note(operator, tensors(*args, *kwargs.values()), tensors(output))
        return output

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        if operator is aten.embedding.default:
            _check_lookup(*args[:2])
        inputs = tensors(*args, *kwargs.values())
        fakes = [tensor for tensor in inputs if isinstance(tensor, FakeTensor) or tensor.is_meta]
        reads_values = operator is not aten.index.Tensor and not _READ_VALUES.isdisjoint(operator.tags)
        if not fakes and (operator.is_view or reads_values or memory.only_writes(operator) or operator is memory.WAIT):
            return operator(*args, **kwargs)
        if operator is memory.ALL_TO_ALL and not fakes and args[1] == args[2]:
            return args[0].clone()  # the other ranks route their tokens as this one does
        if operator is aten.scatter_add_.default and not isinstance(args[0], FakeTensor) and args[0].ndim == 1:
            return args[0].add_(args[2].numel() // len(args[0]))  # a count of too many choices to be real
        if memory.only_writes(operator) or operator is memory.WAIT:
            return args[0] if operator.namespace != "fsdp" and isinstance(args[0], Tensor) else None
        if operator is memory.READ_NUMBER:
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten.nonzero.default:
            return self._nonzero(args[0])

        output = self._shapes(operator, args, kwargs)
        if operator.is_view or (fakes and isinstance(output, Tensor) and output.is_floating_point()):
            return output
        small = all(tensor.numel() <= _LARGEST_REAL for tensor in tensors(output))
        if not fakes and small and "empty" not in operator.name():
            return operator(*args, **kwargs)
        return tree_map_only(Tensor, lambda tensor: _made_up(tensor, operator, args, fakes), output)

    def _as_positions(self, index: Tensor | None) -> Any:
        if index is None or index.dtype != torch.bool:
            return [index]
        return self._run(aten.nonzero.default, (index,), {}).unbind(1)

    def _nonzero(self, mask: Tensor) -> Tensor:
        """A mask too large to be real is all true, or, if it is one of ``n`` slices of a table, true once in ``n``."""
        count = mask.numel() ** 2 // max(mask.numel(), mask.untyped_storage().nbytes() // mask.itemsize, 1)
        return self._run(aten.zeros.default, ([count, mask.ndim],), {"dtype": torch.int64})


def _check_lookup(table: Tensor, positions: Tensor) -> None:
    """A row that is longer than a model's learned positions would end the real job too."""
    if not isinstance(positions, FakeTensor) and (positions >= len(table)).any():
        raise IndexError(f"position {int(positions.max()):,} is beyond an embedding table of {len(table):,} entries")


def _made_up(tensor: Tensor, operator: Any, args: Any, sources: list[Tensor]) -> Tensor:
    """Real values for a small tensor of integers or truths that was computed from fake ones."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.numel() > _LARGEST_REAL:
        return tensor
    if tensor.dtype == torch.int64 and operator.overloadpacket in _RANKINGS and args[0].ndim:
        # The ranked dimension is the one whose size changed, if any did.
        changed = (before for before, after in zip_longest(args[0].shape, tensor.shape) if before != after)
        return (torch.arange(tensor.numel()) % next(changed, args[0].shape[-1])).view(tensor.shape)
    # No test of a number comes true (is it NaN?), but every slice of a large mask has an entry.
    return torch.full(tensor.shape, not any(source.is_floating_point() for source in sources), dtype=tensor.dtype)
