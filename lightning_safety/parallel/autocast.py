"""Half precision without autocast, as Lightning's ``bf16-true`` has it, for a module that has some tensors in fp32.

Lightning would round the buffers. Here they keep their dtype, so an operation that gets both kinds is autocast, and no
other: a product that the code makes in fp32 on purpose, as routers do, stays in fp32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class AutocastWhereMixed(TorchFunctionMode):
    def __init__(self, device: torch.device, half: torch.dtype) -> None:
        super().__init__()
        self._device, self._half = device.type, half

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = [value.dtype for value in args if isinstance(value, Tensor)]
        if self._half not in dtypes or torch.float32 not in dtypes:
            return function(*args, **kwargs or {})
        with torch.autocast(self._device, self._half, cache_enabled=False):
            return function(*args, **kwargs or {})
