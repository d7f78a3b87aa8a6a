"""A small twin of a model: the user's own instance, module for module, at the sizes of a shrunken config.

A model that was merely built from the config would miss what was done to the instance since: adapters, replaced
modules, patched forwards, hooks. So everything but sizes is copied from the instance, and the stock model, the
*guide*, lends only those. Modules that the guide lacks are resized as their neighbours were.
"""

import copy
import re
from collections import OrderedDict, defaultdict
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.memory import set_children
from lightning_safety.compat.transformers.config import attention_of, is_config, use_eager_attention
from lightning_safety.parallel.plan import traits
from lightning_safety.preflight.shrink import shrink

_SMALL, _TOO_LARGE = 4_000_000, 200_000_000  # weights
_HALF_PRECISION_KERNELS = re.compile("flash|flex")


def build_guide(model: Any, parts: int, holders: int = 1) -> nn.Module:
    """A stock model of the same class at toy size. A model that is small already guides itself."""
    if _weights(model) <= _SMALL and not any(buffer.is_meta for buffer in model.buffers()):
        return model
    config = copy.deepcopy(model.config) if _weights(model) <= _SMALL else shrink(model.config, parts, holders)
    _make_comparable(config)
    with torch.device("meta"):
        if (count := _weights(type(model)(copy.deepcopy(config)))) > _TOO_LARGE:
            raise ValueError(f"its config shrinks to no fewer than {count:,} weights")
    with torch.device("cpu"):
        return type(model)(config)


def needs_other_attention(config: Any) -> bool:
    """Whether the twin, which computes in fp32, must use eager attention in place of the model's."""
    return _HALF_PRECISION_KERNELS.search(attention_of(config)) is not None


class Twin:
    """``twin.model`` has random fp32 weights, all trained, and no dropout. The real model is only read."""

    def __init__(self, real: nn.Module, guide: nn.Module, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(seed)
        self._copies: dict[int, Any] = {}
        self._sizes: dict[int, int] = {}  # the latest that each real size became
        self._shells: list[nn.Module] = []
        self.patched = False  # whether any function came along: a hook, or a forward of an instance
        self.model: Any = self._shell(real, guide)
        for module in self._shells:
            vars(module).update({name: self._translate(value) for name, value in vars(module).items()})
            _stop_dropout(module)
        self.model.train()

    def of(self, module: nn.Module) -> nn.Module | None:
        """The module's counterpart. Surplus experts have none."""
        return self._copies.get(id(module))

    def _shell(self, real: nn.Module, guide: nn.Module | None, path: str = "") -> nn.Module:
        """Make the copy of each module and tensor. Their references still lead to the real ones."""
        if id(real) in self._copies:
            return self._copies[id(real)]
        twin = self._copies[id(real)] = object.__new__(type(real))
        vars(twin).update(vars(real))
        self._shells.append(twin)

        children = dict(real.named_children())
        guides: dict[str, nn.Module | None] = {} if guide is None else dict(guide.named_children())
        is_experts = path.endswith(traits.EXPERT_LIST) and isinstance(real, nn.ModuleList | nn.ModuleDict)
        if inner := _wrapped(real, guide):
            guides, guide = {inner: guide}, None
        elif guide is not None and is_experts:
            children = {name: child for name, child in children.items() if name in guides}
            set_children(twin, children)
        self._resize(real, twin, guide, only_configs=True)
        for name in sorted(children, key=lambda name: name not in guides):
            self._shell(children[name], guides.get(name), name)
        self._resize(real, twin, guide)
        return twin

    def _resize(self, real: nn.Module, twin: nn.Module, guide: nn.Module | None, only_configs: bool = False) -> None:
        own = [*real.named_parameters(recurse=False), *real.named_buffers(recurse=False), *vars(real).items()]
        for name, value in own:
            small = None if guide is None else vars(guide).get(name, getattr(guide, name, None))
            if id(value) in self._copies or is_config(value) != only_configs:
                continue
            if is_config(value):
                self._copies[id(value)] = _make_comparable(copy.deepcopy(small if is_config(small) else value))
            elif isinstance(value, Tensor):
                self._copies[id(value)] = self._tensor(name, value, small)
            elif _is_size(value):
                vars(twin)[name] = small if _is_size(small) else self._resized(value)

    def _tensor(self, name: str, real: Tensor, small: Any) -> Tensor:
        if isinstance(small, Tensor) and small.ndim == real.ndim:
            self._sizes.update(zip(real.shape, small.shape, strict=True))
        else:
            small = real[tuple(map(slice, self._resized(real.shape)))]
        if not isinstance(real, nn.Parameter) or not real.is_floating_point():
            values = small.detach().to(self._device, torch.float32 if real.is_floating_point() else None, copy=True)
            return nn.Parameter(values, requires_grad=False) if isinstance(real, nn.Parameter) else values
        # No norm is all ones and no bias or adapter all zeros, which would hide mistakes. Matrices are weak
        # enough for rounding not to grow from layer to layer.
        noise = torch.randn(small.shape, generator=self._generator, dtype=torch.float32, device="cpu")
        values = noise / (2 * small.shape[-1] ** 0.5) if small.ndim > 1 else noise / 10 + ("bias" not in name)
        return nn.Parameter(values.to(self._device))

    def _resized(self, size: Any) -> Any:
        return self._sizes.get(size, size) if isinstance(size, int) else type(size)([*map(self._resized, size)])

    def _translate(self, value: Any) -> Any:
        """The value, leading to the twin wherever it led to the model. Other objects are shared, not copied."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) in (list, tuple, set):
            return type(value)(map(self._translate, value))
        if type(value) in (dict, OrderedDict, defaultdict):
            table = self._copies[id(value)] = copy.copy(value)
            table.update({key: self._translate(item) for key, item in value.items()})
            return table
        if isinstance(value, MethodType):
            return MethodType(self._translate(value.__func__), self._translate(value.__self__))
        if isinstance(value, partial):
            function, args, keywords = map(self._translate, (value.func, value.args, value.keywords))
            bound = partial(function, *args, **keywords)
            vars(bound).update(vars(value))
            return bound
        return self._function(value) if isinstance(value, FunctionType) else value

    def _function(self, real: FunctionType) -> FunctionType:
        self.patched = True
        named = {name: real.__globals__.get(name) for name in real.__code__.co_names}
        ours = {name: value for name, value in named.items() if id(getattr(value, "__self__", value)) in self._copies}
        if not (ours or real.__closure__ or real.__defaults__ or real.__kwdefaults__):
            return real  # it leads nowhere, and may be a default that is recognised by its identity
        scope = real.__globals__ | {name: self._translate(ours[name]) for name in ours} if ours else real.__globals__
        cells = tuple(CellType() for _ in real.__closure__ or ())
        twin = self._copies[id(real)] = FunctionType(real.__code__, scope, real.__name__, closure=cells)
        for cell, original in zip(cells, real.__closure__ or (), strict=True):
            if original != CellType():  # which is empty
                cell.cell_contents = self._translate(original.cell_contents)
        twin.__defaults__, twin.__kwdefaults__ = map(self._translate, (real.__defaults__, real.__kwdefaults__))
        vars(twin).update(vars(real))
        return twin


def _wrapped(real: nn.Module, guide: nn.Module | None) -> str | None:
    """If the module was put around the one that the guide has here, the child that leads to that one."""
    if guide is None or isinstance(real, type(guide)):
        return None
    leads = (name for name, child in real.named_children() if any(isinstance(m, type(guide)) for m in child.modules()))
    return next(leads, None)


def _make_comparable(config: Any) -> Any:
    _stop_dropout(config)
    if needs_other_attention(config):
        use_eager_attention(config)
    for name, value in vars(config).items():
        if is_config(value):
            _make_comparable(value)
        elif isinstance(value, torch.dtype):
            vars(config)[name] = torch.float32
    return config


def _stop_dropout(holder: object) -> None:
    for name, value in vars(holder).items():
        meaning = type(holder).__name__.lower() if name == "p" else name
        if isinstance(value, float) and traits.RANDOM_RATES.search(meaning):
            vars(holder)[name] = 0.0


def _is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and {*map(type, value)} == {int})


def _weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
