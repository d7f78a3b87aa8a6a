"""Half precision: having different dtypes meet as they do in one process, and losing no update to rounding."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import edits, without_mode
from lightning_safety.compat.transformers.models import find_models, is_model
from lightning_safety.parallel.autocast import AutocastWhereMixed
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.module import Plan
from lightning_safety.parallel.plan.structure import has_forward
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around, standing_in, wrap

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NEEDS_MASTER = "_fsdp2_safe_needs_master"
_REFERENCE_MODEL = re.compile(r"(\b|_)ref(erence)?(\b|_)")  # as DPO and PPO name the copy that never changes


def match_dtypes(module: nn.Module, plan: Plan, device: torch.device, options: Options) -> None:
    if options.compute_dtype.itemsize > 2:
        return
    _keep_norm_dtypes(module)
    if options.is_mixed:
        keep_master_weights(_possible_averages(module))
        _spare_from_autocast(module, plan.float32, device)
    else:
        _autocast_where_mixed(module, plan, device, options)


def keep_master_weights(parameters: Iterable[nn.Parameter]) -> None:
    """Have these frozen weights kept as the trained ones are, since they will change. Call before sharding."""
    for parameter in parameters:
        vars(parameter)[_NEEDS_MASTER] = True


def needs_master_weight(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad or _NEEDS_MASTER in vars(parameter)


class RoundedWrites:
    """Warns if a frozen weight that is kept in half precision changes from one training step to the next."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        weights = module.named_parameters() if options.is_mixed else ()
        self._weights = {name: weight for name, weight in weights if weight.dtype == options.compute_dtype}
        self._edits: dict[str, tuple[int, int]] = {}

    def look(self, is_training: bool) -> None:
        """Call before each step. Weight averaging swaps all weights around a validation, and loses nothing by that."""
        before, self._edits = self._edits, {name: edits(w) for name, w in self._weights.items() if is_training}
        if name := next((name for name, count in self._edits.items() if before.get(name, count) != count), None):
            rank_zero_warn(
                f"{name} is written to during training, but is kept in {self._weights[name].dtype} because it was "
                "frozen in that dtype, so small changes are rounded away. If it is a moving average, call .float() on "
                "its model before the module is sharded."
            )
            self._weights = {}


def cast_input(block: nn.Module, dtype: torch.dtype) -> Wrapper:
    """Cast the hidden states, whatever the embeddings, the caller or a hook made."""
    signature = Signature(block)

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        hidden = signature.first(args, kwargs)
        if isinstance(hidden, Tensor) and hidden.is_floating_point():
            args, kwargs = signature.with_first(hidden.to(dtype).contiguous(), args, kwargs)
        return inner(*args, **kwargs)

    return forward


def _possible_averages(module: nn.Module) -> Iterator[nn.Parameter]:
    """The weights of a frozen part that is built like a trained one, as a teacher is like its student."""
    alike = defaultdict(list)
    for name, part in _outer_parts(module):
        if not _REFERENCE_MODEL.search(name):
            weights = dict(part.named_parameters())
            alike[tuple((key, weight.shape) for key, weight in weights.items())].append(list(weights.values()))
    for parts in alike.values():
        frozen = [weights for weights in parts if not any(weight.requires_grad for weight in weights)]
        for index, counterparts in enumerate(zip(*parts, strict=True)):
            if any(weight.requires_grad for weight in counterparts):
                yield from (weights[index] for weights in frozen)


def _outer_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Not the layers of a model, which are built alike too, and of which the first may be frozen."""
    for name, child in module.named_children():
        if not name.isdigit():
            yield prefix + name, child
            if not is_model(child):
                yield from _outer_parts(child, f"{prefix}{name}.")


def _autocast_where_mixed(module: nn.Module, plan: Plan, device: torch.device, options: Options) -> None:
    """A step does that throughout, but a Hugging Face model needs it only where it holds a buffer in fp32."""

    def with_it(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with options.autocast(device):
            return inner(*args, **kwargs)

    def without_it(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with without_mode(AutocastWhereMixed):
            return inner(*args, **kwargs)

    for model in find_models(module):
        for part in model.modules():
            buffers = (b for name, b in part.named_buffers(recurse=False) if traits.ROTARY_TABLE not in name)
            if any(buffer.dtype == torch.float32 for buffer in buffers):
                wrap(part, with_it)
        wrap(model, without_it)
    for block in (each.block for stack in plan.stacks if stack.stack.model is None for each in stack.blocks):
        wrap(block, with_it)  # for its recomputation, which is outside the step


def _spare_from_autocast(module: nn.Module, kept: Set[nn.Parameter], device: torch.device) -> None:
    """Turn autocast off in the modules that have only weights in fp32, or it would round them after all."""
    if kept.isdisjoint(module.parameters()):
        return
    if not (has_forward(module) and kept >= set(module.parameters())):
        for child in module.children():
            _spare_from_autocast(child, kept, device)
        return

    @around(module)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return inner(*args, **kwargs)


def _keep_norm_dtypes(module: nn.Module) -> None:
    """Have torch's norms take half-precision weights, and return the dtype that they were given."""
    for norm in module.modules():
        if isinstance(norm, nn.LayerNorm):  # CUDA's autocast would hand fp32 to the modules that follow
            norm.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype) if inputs else output)
        elif isinstance(norm, _BATCH_NORMS) and norm.affine and norm.track_running_stats:
            _match_running_statistics(norm)


def _match_running_statistics(norm: Any) -> None:
    @around(norm)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with standing_in(
            {(norm, name): getattr(norm, name).to(norm.running_mean.dtype) for name in ("weight", "bias")}
        ):
            return inner(*args, **kwargs)
