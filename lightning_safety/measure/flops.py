"""The FLOPs that training a Hugging Face model on a batch needs: matrix products only, and no recomputation.

A product with a weight of ``n`` elements costs ``2 n`` per token. Backward repeats that once for the input's gradient,
if anything before it is trained, and once for the weight's own, if it is trained. Attention costs ``2 w`` for each pair
of a token and one that it sees, ``w`` being the width of the queries plus that of the values, and twice that backward.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.sharding.gradients import unflattened_shapes
from lightning_safety.compat.transformers import config as transformers_config
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.measure.tokens import Rows


@dataclass(frozen=True)
class FlopModel:
    """``per_pair`` maps each attention window (None for no limit) to what a pair costs in all layers that have it."""

    per_token: float
    per_pair: Mapping[int | None, int]
    causal: bool = True

    def of(self, rows: Rows) -> Tensor:
        """The FLOPs for the real tokens of these rows, as a tensor on their device."""
        real = rows.real
        if not self.causal:
            seen = real.sum(-1, keepdim=True) * real
        elif rows.positions is None:
            seen = real.cumsum(-1) * real
        else:
            seen = (rows.positions + 1) * real
        flops = real.sum().float() * self.per_token
        for window, cost in self.per_pair.items():
            flops += (seen if window is None else seen.clamp(max=window)).sum().float() * cost
        return flops


def flop_model(module: nn.Module) -> FlopModel:
    """The costs of the one Hugging Face text model in ``module``. A ``LookupError`` says why they cannot be known."""
    models = find_models(module)
    if not models:
        raise LookupError("the module holds no Hugging Face model")
    if len(models) > 1:
        raise LookupError(f"the module holds {len(models)} Hugging Face models, and only it knows how it runs them")
    model, config = models[0], models[0].config
    if config.is_encoder_decoder or config.get_text_config() is not config or model.main_input_name != "input_ids":
        raise LookupError(f"{type(model).__name__} does not run one stack of layers over the batch's tokens")
    if not hasattr(config, "num_hidden_layers") or hasattr(config, "num_hidden_groups"):
        raise LookupError(f"the config of {type(model).__name__} does not give its layers one by one")
    if (shapes := unflattened_shapes(module)) is None:
        raise LookupError("FSDP hides the weights' shapes under use_orig_params=False")

    per_token, trained_before, first_trained_layer = 0.0, False, config.num_hidden_layers
    for path, owner, weight in _weights_in_order(model):
        shape = shapes.get(weight, weight.shape)
        if len(shape) > 1 and not isinstance(owner, nn.Embedding):
            passes = 1 + trained_before + weight.requires_grad
            per_token += 2 * passes * _size(owner, weight, shape) * _share_of_tokens(config, path, shape)
        if weight.requires_grad and not trained_before:
            trained_before, first_trained_layer = True, _layer(path, after=config.num_hidden_layers if per_token else 0)

    per_pair: Counter[int | None] = Counter()
    for layer, window in enumerate(transformers_config.attention_windows(config)):
        if window != 0:
            passes = 3 if layer >= first_trained_layer else 1
            per_pair[window] += 2 * passes * transformers_config.attention_width(config)
    causal = model.can_generate() or any(getattr(part, "is_causal", False) for part in model.modules())
    return FlopModel(per_token, per_pair, causal)


def _weights_in_order(model: Any) -> Iterator[tuple[list[str], nn.Module, Tensor]]:
    """Each use of a parameter, tied ones included. Models register their parts about as they run them."""
    head = model.get_output_embeddings()
    for name, owner in sorted(model.named_modules(), key=lambda item: item[1] is head):
        for weight in owner.parameters(recurse=False):
            yield name.split("."), owner, weight


def _layer(path: list[str], after: int) -> int:
    return next((int(part) for part in path if part.isdigit()), after)


def _size(owner: nn.Module, weight: Tensor, shape: torch.Size) -> int:
    if (weights := getattr(owner, "packed_weights", {})) and not weight.is_floating_point():  # codes, or their scales
        shapes = (packed.shape for name, packed in weights.items() if owner.get_parameter(f"{name}_codes") is weight)
        return sum(map(math.prod, shapes))
    if isinstance(owner, nn.Linear) and not weight.is_floating_point():  # quantized, with several values to a byte
        return owner.in_features * owner.out_features
    return math.prod(shape)


def _share_of_tokens(config: Any, path: list[str], shape: torch.Size) -> float:
    experts, active = transformers_config.experts(config)
    if "experts" not in path and not (len(shape) == 3 and shape[0] == experts):
        return 1.0
    if not experts or not active:
        raise LookupError("the model has experts, and its config does not say how many each token goes through")
    return active / experts
