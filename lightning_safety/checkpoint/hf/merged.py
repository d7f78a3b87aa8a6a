"""A checkpoint's base weights with its adapter merged in. PEFT does the arithmetic, on one layer at a time."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_safety.checkpoint.hf.models import tied_copies
from lightning_safety.checkpoint.hf.pretrained import parameters_on_meta
from lightning_safety.checkpoint.hf.weight_files import Tensors, Weights
from lightning_safety.compat.peft import is_wrapper, merged
from lightning_safety.compat.transformers.weights import without_adapters


class MergedWeights:
    """``model`` is the base on the meta device. ``stored`` has the weights under their names in the adapted model.

    ``metas`` have the dtypes of the stored base. ``read`` merges in fp32, and leaves it to the caller to round once.
    """

    def __init__(
        self, model: Any, stored: Weights, keys: Mapping[str, str], adapter: str, settings: Mapping[str, Any]
    ) -> None:
        names, copies = list(model.state_dict()), tied_copies(model)
        _adapt(model, adapter, settings)
        self._stored, self._latest = stored, ("", dict[str, torch.Tensor]())
        self._wrappers = {path: part for path, part in model.named_modules(remove_duplicate=False) if is_wrapper(part)}
        own = {without_adapters(name): name for name in model.state_dict() if name in stored.metas}
        if lost := [name for name in names if name not in own]:
            raise ValueError(f"The checkpoint has no {lost[0]}, which its model's config calls for.")
        # An adapter on one of two tied weights makes them differ, as does a copy in modules_to_save.
        self._is_tied = all(
            keys[own[name]] == keys[own[first]] and not (self._wrapper_of(name) or self._wrapper_of(first))
            for name, first in copies.items()
        )
        self.metas = {name: stored.metas[own[name]] for name in names if not (self._is_tied and name in copies)}

    def config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        if self._is_tied:
            return dict(config)
        text = {"text_config": self.config(config["text_config"])} if config.get("text_config") else {}
        return {**config, **text, "tie_word_embeddings": False}

    def read(self, name: str) -> torch.Tensor:
        if (path := self._wrapper_of(name)) is None:
            return self._stored.read(name)
        if self._latest[0] != path:
            self._latest = path, self._merge(path)
        return self._latest[1].pop(name.removeprefix(f"{path}."))

    def _wrapper_of(self, name: str) -> str | None:
        """The outermost one."""
        return next((path for path in self._wrappers if name.startswith(f"{path}.")), None)

    @torch.no_grad()
    def _merge(self, path: str) -> Tensors:
        wrapper = copy.deepcopy(self._wrappers[path])
        for prefix, part in wrapper.named_modules(prefix=path, remove_duplicate=False):
            for name, _ in list(part.named_parameters(recurse=False)):
                if (key := f"{prefix}.{name}") not in self._stored.metas:
                    raise ValueError(f"The checkpoint has no {key}, which its adapter's config calls for.")
                setattr(part, name, nn.Parameter(self._stored.read(key).float(), requires_grad=False))
            for name, buffer in part.named_buffers(recurse=False):
                if (key := f"{prefix}.{name}") in self._stored.metas:
                    setattr(part, name, self._stored.read(key).to(buffer.dtype))
        return merged(wrapper).state_dict()


def _adapt(model: Any, adapter: str, settings: Mapping[str, Any]) -> None:
    try:
        import peft
    except ImportError:
        raise ImportError("--merge needs PEFT. Install it with: pip install peft") from None

    # The values come from the checkpoint. Initialisations such as PiSSA's would want those of the base.
    start = {"init_lora_weights": True} if isinstance(settings.get("init_lora_weights"), str) else {}
    with parameters_on_meta(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice for training, which the run has had
        peft.get_peft_model(model, peft.get_peft_config({**settings, **start, "inference_mode": False}), adapter)
