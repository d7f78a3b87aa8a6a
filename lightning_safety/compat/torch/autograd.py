"""What autograd and modules know and have no public word for: edits, hooks and modes."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn, overrides

Hooks = tuple[dict[int, Any] | None, dict[int, Any] | None]

VIEW_BASE = "_base"  # the attribute of a view that holds the tensor which it is a view of

# By name, since a package registers its operators only when it is imported.
_ATTENTION = re.compile(
    r"aten::_scaled_dot_product_(flash_attention(_for_cpu)?|efficient_attention|cudnn_attention)"
    r"|\w*flash_attn\w*::_flash_attn(_varlen)?_forward"
    r"|flex_attention"
)


def is_attention(operator: Any) -> bool:
    """Whether it is the forward kernel of SDPA, of the flash-attn packages or of FlexAttention."""
    is_named = isinstance(operator, torch._ops.OpOverload | torch._ops.HigherOrderOperator)
    return is_named and bool(_ATTENTION.fullmatch(operator.name()))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def edits(tensor: Tensor) -> tuple[int, int]:
    """How often the tensor was changed in place, and how often its local part, if it is a DTensor."""
    return tensor._version, getattr(tensor, "_local_tensor", tensor)._version


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply tensors of one device in place, in few kernels."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))


def gradient_hooks(tensor: Tensor) -> Hooks:
    """Those of ``register_hook``, and those of ``register_post_accumulate_grad_hook``."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Tensor, hooks: Hooks) -> None:
    """Take over the very dictionaries of another tensor, so that the hooks' handles still remove them."""
    for name, kept in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if kept:
            setattr(tensor, name, kept)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def global_hooks() -> list[Callable[..., Any]]:
    """Those that are called for every module."""
    tables = (f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("pre_hooks", "hooks"))
    return [hook for table in tables for hook in getattr(nn.modules.module, table).values()]


def without_mode(kind: type) -> AbstractContextManager[object]:
    """Step out of the innermost ``TorchFunctionMode`` if it is of this kind, so that it costs nothing."""
    is_active = isinstance(overrides._get_current_function_mode(), kind)
    return overrides._pop_mode_temporarily() if is_active else nullcontext()


def was_unscaled(scaler: torch.amp.GradScaler, optimizer: Any) -> bool:
    """Whether somebody has called ``scaler.unscale_(optimizer)`` in this step."""
    state = scaler._per_optimizer_states.get(id(optimizer)) if scaler.is_enabled() else None
    return state is not None and state["stage"].name == "UNSCALED"
