"""Finding NaN and infinity in many tensors, with one wait for each device."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from lightning_safety.compat.torch.sharding.dtensor import local

K = TypeVar("K")


def find_non_finite(values: Mapping[K, object]) -> dict[K, str]:
    """``"NaN"`` or else ``"infinity"``, in the given order, for each tensor whose part on this rank holds one."""
    by_device: dict[torch.device, dict[K, Tensor]] = defaultdict(dict)
    for key, value in values.items():
        if (numbers := _real_numbers(value)) is not None and numbers.numel():
            # One pass that cannot overflow, and no mask as large as the tensor.
            by_device[numbers.device][key] = torch.stack(numbers.aminmax())
    kinds = {}
    for extremes in by_device.values():
        for key, ends in zip(extremes, torch.stack(list(extremes.values())).tolist(), strict=True):
            if not all(map(math.isfinite, ends)):
                kinds[key] = "NaN" if any(map(math.isnan, ends)) else "infinity"
    return {key: kinds[key] for key in values if key in kinds}


def _real_numbers(value: object) -> Tensor | None:
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    part = value.detach().coalesce().values() if value.is_sparse else local(value)
    if part.is_meta or part.layout != torch.strided:
        return None
    return (
        torch.view_as_real(part.resolve_conj()) if part.is_complex() else part.float() if part.itemsize == 1 else part
    )
