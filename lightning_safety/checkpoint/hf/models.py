"""What a checkpoint records about its Hugging Face models, so that an export needs nothing but the checkpoint."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_safety.compat.peft import is_adapted_layer, is_peft_model, is_unloaded
from lightning_safety.compat.transformers.models import is_model, named_models
from lightning_safety.compat.transformers.quantization import without_settings
from lightning_safety.compat.transformers.weights import dtype_argument, loaded_revision

MODELS, ADAPTER_CONFIG = "models.json", "adapter_config.json"


def describe_models(module: nn.Module) -> list[dict[str, Any]]:
    """One entry for each model or adapter, in the form that docs/checkpoints.md gives for ``models.json``."""
    canonical = canonical_names(module)
    descriptions, models = [], list(named_models(module, with_peft=True))
    inside = {id(parameter) for _, model in models for parameter in model.parameters()}
    outside = [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in inside]
    for name, model in models:
        prefix = f"{name}." if name else ""
        adapters = _adapters(name, model)
        if is_peft_model(model) and not adapters:
            prefix, model = f"{prefix}base_model.model.", model.get_base_model()
        parts = [_adapter(model, adapter) for adapter in adapters.values()] if adapters else [_whole(model)]
        source = {"source": origin} if (origin := loaded_from(model)) else {}
        for label, part in zip(adapters or [name], parts, strict=True):
            for entry in filter(None, (part, part.get("base"))):
                entry["tensors"] = {k: canonical.get(prefix + own, prefix + own) for k, own in entry["tensors"].items()}
            is_trained = any(parameter.requires_grad for parameter in model.parameters())
            descriptions.append(part | {"name": label, "trained": is_trained, "outside": outside} | source)
    return descriptions


def adapter_configs(module: nn.Module) -> dict[str, dict[str, Any]]:
    """What ``describe_models`` would give as each adapter's config, by the name of its entry."""
    return {
        label: _as_json(model.peft_config[adapter])
        for name, model in named_models(module, with_peft=True)
        for label, adapter in _adapters(name, model).items()
    }


def _adapters(name: str, model: Any) -> dict[str, str]:
    """The model's adapters, by the names of their entries."""
    adapters = {} if is_unloaded(model) else getattr(model, "peft_config", None) or {}
    return {f"{name}.{adapter}".lstrip(".") if len(adapters) > 1 else name: adapter for adapter in adapters}


def _as_json(settings: Any) -> dict[str, Any]:
    return json.loads(json.dumps(settings.to_dict(), default=sorted))


def canonical_names(module: nn.Module) -> dict[str, str]:
    """For each name of each parameter its first one. They differ where weights are tied."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(p), name) for name, p in module.named_parameters(remove_duplicate=False)}


def tied_copies(model: Any) -> dict[str, str]:
    """The names that the model's files leave out, each with the name that has its values.

    Ties that the config declares are made again on loading. Others would be lost, so each of their names is stored.
    """
    if not getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", False):
        return {}
    return {name: first for name, first in canonical_names(model).items() if name != first}


def loaded_from(model: Any) -> dict[str, Any] | None:
    """Where the model says that it came from, which is where its tokenizer and its first weights lie."""
    if not (name := getattr(getattr(model, "config", None), "name_or_path", "")):
        return None
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    return {"name": name, "revision": loaded_revision(model.config)}


def _unsharded_class(model: Any) -> type:
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))


def config_files(model: Any) -> dict[str, Any]:
    """The contents of the JSON files that go with a model's weights, by name."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in filter(torch.is_floating_point, model.parameters()):
        sizes[parameter.dtype] += parameter.numel()
    # Master weights are exported as they are, and transformers would round them to the type that the config names.
    trained = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    dtype = max(trained or sizes, key=sizes.__getitem__)
    config = with_dtype(without_settings(json.loads(model.config.to_json_string())), str(dtype).removeprefix("torch."))
    files = {"config.json": config | {"architectures": [_unsharded_class(model).__name__]}}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    return files


def _whole(model: Any) -> dict[str, Any]:
    copies = tied_copies(model)
    names = [name for name, value in model.state_dict().items() if torch.is_tensor(value) and name not in copies]
    return {"kind": "model", "files": config_files(model), "tensors": {name: name for name in names}}


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict) and "model_type" in part
    }
    return {**config, **parts, dtype_argument(): dtype}


def _adapter(model: Any, adapter: str) -> dict[str, Any]:
    from peft import PeftModel, get_peft_model_state_dict

    settings = model.peft_config[adapter]
    # PEFT picks and renames the tensors. Stand-ins keep it from gathering shards, and show which name became which.
    stand_ins = {name: torch.empty(value.shape, device="meta") for name, value in model.state_dict().items()}
    names = {id(value): name for name, value in stand_ins.items()}
    picked = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=_embeddings_changed(model))
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."  # transformers' add_adapter wraps nothing
    config = _as_json(settings) | {"inference_mode": True}
    if settings.task_type is None:  # AutoPeftModel then goes by the class
        base = _unsharded_class(model.get_base_model() if isinstance(model, PeftModel) else model)
        config["auto_mapping"] = {"base_model_class": base.__name__, "parent_library": base.__module__}
    if any(id(value) not in names for value in picked.values()):  # as in prompt tuning, where they are computed
        return {"kind": "unsupported", "files": {ADAPTER_CONFIG: config}, "tensors": {}}
    tensors = {prefix + key: names[id(value)] for key, value in picked.items()}
    if len(model.peft_config) == 1:  # PEFT leaves out base weights that the user has unfrozen, but it does load them
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        tensors |= {prefix + name: name for name in sorted(trained.difference(tensors.values()))}
    files = {ADAPTER_CONFIG: config}
    return {"kind": "adapter", "files": files, "tensors": tensors, "base": _base(model, adapter, stand_ins)}


def _base(model: Any, adapter: str, names: Iterable[str]) -> dict[str, Any] | None:
    """What ``export --merge`` needs: the model under the adapter, and its weights with the adapter's among them."""
    base, prefix = (model.get_base_model(), "base_model.model.") if is_peft_model(model) else (model, "")
    if not is_model(base) or any(is_adapted_layer(part) and part.merged for part in base.modules()):
        return None
    tensors = {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
    return {"adapter": adapter, "files": config_files(base), "tensors": tensors}


def _embeddings_changed(model: Any) -> bool:
    """Whether the vocabulary was resized. PEFT would ask the Hub, for which a save must not wait."""
    with suppress(OSError, ValueError, AttributeError):
        original = type(model.config).from_pretrained(model.config.name_or_path, local_files_only=True)
        return original.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return False
