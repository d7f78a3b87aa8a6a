"""The fake results of operators. A step repeats few calls many times, so the shapes of each are worked out once."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_safety.compat.torch import memory
from lightning_safety.compat.torch.memory import FakeTensor, tree_map_only


class _Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    base: int | None  # the input whose storage it shares


class Shapes:
    """Runs operators as torch's fake mode does. That has a cache too, but one in which a hit takes far longer."""

    def __init__(self) -> None:
        self._mode = memory.FakeTensorMode()
        self._mode.cache_enabled = False

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, call = tensors(*args, *kwargs.values()), (operator, _key(args), _key([*kwargs.items()]))
        if call in _known:
            kind, forms = _known[call]
            outputs = [self._make(form, inputs) for form in forms]
            return outputs[0] if kind is FakeTensor else kind(outputs)

        with self._mode:
            args, kwargs = tree_map_only(Tensor, _faked, (args, kwargs))
            output = memory.shape_rule(operator)(*args, **kwargs)
        results, inputs = output if isinstance(output, tuple | list) else [output], tensors(*args, *kwargs.values())
        # An operator that returns its very input, as `out=` does, has an effect that no new tensor repeats.
        if all(isinstance(result, FakeTensor) and all(result is not x for x in inputs) for result in results):
            _known[call] = type(output), [_form(result, inputs) for result in results]
        return output

    def _make(self, form: _Form, inputs: list[Tensor]) -> Tensor:
        meta = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="meta")
        if form.base is not None and isinstance(base := inputs[form.base], FakeTensor):
            meta.set_(base.untyped_storage(), form.offset, form.shape, form.stride)
        return FakeTensor(self._mode, meta, form.device)


_known: dict[Hashable, tuple[type, list[_Form]]] = {}


def tensors(*values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors(*value)
    return found


def _key(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, getattr(value, "fake_device", None)
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, torch.ScriptObject):  # a process group, which has no hash
        return None
    return type(value), value  # 1, 1.0 and True are equal, but promote differently


def _form(result: Tensor, inputs: list[Tensor]) -> _Form:
    base = next((i for i, tensor in enumerate(inputs) if tensor.untyped_storage() is result.untyped_storage()), None)
    return _Form(result.shape, result.stride(), int(result.storage_offset()), result.dtype, result.device, base)


def _faked(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FakeTensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
