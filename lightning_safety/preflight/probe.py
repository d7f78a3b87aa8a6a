"""A training step of a twin on padded or on packed rows, and where two such steps part ways."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.compat.transformers.models import IGNORE_INDEX, setting
from lightning_safety.distributed.collectives import local_chunk
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.transforms.sequence import SequenceSplit
from lightning_safety.parallel.wrapping import main_output
from lightning_safety.preflight.shrink import SPECIAL_TOKENS, VOCABULARY

TOLERANCE = 1e-3  # rounding in fp32 stays near 1e-6, and the faults of a split are near 1
ROWS = 3
_RATE = 0.01
Batch = dict[str, Any]


def batches(model: Any, chunks: int, device: torch.device, real_only: bool = False) -> list[Batch]:
    """One for each of two steps: rows that are full or padded on either side, and if it can be, packed documents."""
    accepted = inspect.signature(model.forward).parameters
    if "input_ids" not in accepted:
        raise ValueError("it takes no input_ids")
    config = model.config.get_text_config()
    length = min(3 * max(chunks, 2) + 7, setting(config, "max_position_embeddings") or VOCABULARY)
    top = min(VOCABULARY - SPECIAL_TOKENS, setting(config, "vocab_size") or VOCABULARY)
    indices, cuts = torch.arange(length, device=device), torch.tensor([[0], [3], [length // 2 + 1]], device=device)
    tokens = torch.randint(3, top, (ROWS, length), device=device)

    real = torch.stack([indices >= 0, indices < length - 4, indices >= 2])
    positions = torch.where(indices < cuts, indices, indices - cuts)
    follows_real = real & real.roll(1, 1) if real_only else real
    made: list[tuple[Batch, Tensor]] = [({"attention_mask": real.long()}, follows_real)]
    if "position_ids" in accepted:
        made.append(({"position_ids": positions}, positions > 0))
    padding: Any = setting(config, "pad_token_id") if real_only else None  # marks a row's end for a classifier
    for batch, counted in made:
        is_padded = padding is not None and "attention_mask" in batch
        batch["input_ids"] = tokens.masked_fill(~real, padding) if is_padded else tokens
        if "labels" in accepted and model.can_generate():
            batch["labels"] = tokens.masked_fill(~counted, IGNORE_INDEX)
    return [made[0][0], made[-1][0]]


@dataclass
class Probe:
    """What a model computed in a step. ``modules`` has each module's first result, in the order of their ends."""

    real_only: bool = False  # the outputs at the padding do not count
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    modules: dict[str, Tensor] = field(default_factory=dict)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns a loss: the model's own, or for want of one a fixed mix of its main output."""
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(self._note, name)))
            output = model(**{name: v.clone() if isinstance(v, Tensor) else v for name, v in batch.items()})
        named = output.items() if isinstance(output, Mapping) else enumerate(output)
        results = {name: value for name, value in named if isinstance(value, Tensor) and value.is_floating_point()}
        if self.real_only and (mask := batch.get("attention_mask")) is not None:
            results = {name: _of_real_tokens(value, mask) for name, value in results.items()}
        self.outputs = {str(name): value.detach() for name, value in results.items()}
        first = next(iter(results.values()))
        return (first.flatten() * torch.arange(first.numel(), device=first.device).cos()).mean()

    def descend(self, model: nn.Module) -> None:
        """Take the gradients from the model, and make a step of SGD with them."""
        for name, parameter in model.named_parameters():
            self.gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if parameter.grad is not None:
                local(parameter).sub_(local(parameter.grad), alpha=_RATE)
                parameter.grad = None

    def _note(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if isinstance(hidden := main_output(output or [None] if isinstance(output, tuple) else output), Tensor):
            self.modules.setdefault(name, hidden.detach().clone())


def _of_real_tokens(output: Tensor, mask: Tensor) -> Tensor:
    """A result per row may be that of its first token, so the row that is padded on the left does not count."""
    return (
        output[mask.bool()]
        if output.shape[:2] == mask.shape
        else output[:-1]
        if output.shape[:1] == mask.shape[:1]
        else output
    )


def differences(whole: Probe, split: Probe) -> Iterator[tuple[str, float]]:
    """The outputs, and then the gradients from the last to the first, that are off by more than rounding."""
    floor = max(float(gradient.norm()) for gradient in whole.gradients.values()) / 100
    errors = [(f"the {name}", _error(whole.outputs.get(name), got)) for name, got in split.outputs.items()]
    errors += [
        (f"the gradient of {name}", _error(whole.gradients[name], split.gradients[name], floor))
        for name in reversed(split.gradients)
    ]
    return ((what, error) for what, error in errors if not error <= TOLERANCE)


def first_stray(whole: Probe, split: Probe, sequence: SequenceSplit, mesh: Mesh) -> tuple[int, str, float] | None:
    """The index, name and error of the first module whose result is not this rank's part of the unsplit one."""
    for index, (name, want) in enumerate(whole.modules.items()):
        got = split.modules.get(name)
        if got is None or not want.is_floating_point() or not got.ndim == want.ndim == 3 or len(want) != ROWS:
            continue
        present = torch.ones_like(want)
        for part in (lambda x: x, partial(sequence.context_chunk, dim=1), sequence.local_chunk):
            for features in (lambda x: x, partial(local_chunk, dim=2, group=mesh.tensor)):
                mine = features(part(want))
                if mine.shape == got.shape and not (e := _error(mine, got * features(part(present)))) <= TOLERANCE:
                    return index, name, e
    return None


def _error(want: Tensor | None, got: Tensor, floor: float = 0.0) -> float:
    if want is None or want.shape != got.shape:
        return float("inf")
    scale = want.norm() + floor + 1e-12
    if isinstance(got, DTensor):  # each rank answers for its own shard
        want = distribute_tensor(want, got.device_mesh, got.placements, src_data_rank=None).to_local()
        got = got.to_local()
    return float((got - want).norm() / scale)
