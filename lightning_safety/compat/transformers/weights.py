"""How transformers maps the tensors in a model's files to its parameters, and back.

Version 4 renames keys. Version 5 also fuses, splits and transposes tensors.
"""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from lightning_safety.compat.torch.regions import Read, Region, RegionTracer

Source = tuple[torch.Tensor, Read]  # a meta tensor of the right shape and type, and how to get its values
# Arguments of from_pretrained that mean nothing to a model that is built from its config.
LOADER_OPTIONS = ("low_cpu_mem_usage", "name_or_path", "use_safetensors", "weights_only", "_commit_hash", "_from_auto")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def converts_weights() -> bool:
    return find_spec("transformers.core_model_loading") is not None


def dtype_argument() -> str:
    """The name of the argument, and of the config's field."""
    return "dtype" if tuple(map(int, version("transformers").split(".")[:2])) >= (4, 56) else "torch_dtype"


def sources_by_name(model: Any, stored: Mapping[str, Source], key_mapping: dict[str, str] | None) -> dict[str, Source]:
    """Where each entry of the model's state dict comes from, given what is ``stored`` under the files' own keys."""
    names = model.state_dict()
    if converts_weights():
        return _converted(model, names, stored, key_mapping)
    key_mapping = key_mapping or getattr(model, "_checkpoint_conversion_mapping", None) or None
    prefix, sources = f"{model.base_model_prefix}.", {}
    for key, new in model._get_key_renaming_mapping(list(stored), key_mapping).items():
        name = next((name for name in (new, prefix + new, new.removeprefix(prefix)) if name in names), new)
        sources[name] = stored[key]
    return sources


def _converted(
    model: Any, names: dict[str, Any], stored: Mapping[str, Source], key_mapping: dict[str, str] | None
) -> dict[str, Source]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules: list[Any] = get_model_conversion_mapping(model, key_mapping)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    sources: dict[str, Source] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            sources[name] = stored[key]
        else:
            parts.setdefault(name, []).append((key, pattern))
    # Converters look at the model's shapes, and by the time they run the user may have wrapped it.
    untouched = copy.deepcopy(model) if parts else None

    def convert(name: str, tracer: RegionTracer | None = None) -> dict[str, torch.Tensor]:
        converter: Any = copy.deepcopy(next(rule for rule in converters if parts[name][0][1] in rule.source_patterns))
        for key, pattern in parts[name]:
            meta, read = stored[key]
            converter.add_tensor(name, key, pattern, partial(tracer.follow, meta.clone(), read) if tracer else read)
        made = converter.convert(name, model=untouched, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    latest = lru_cache(maxsize=1)(convert)  # a weight is read in pieces

    def read_converted(name: str, target: str, region: Region = ()) -> torch.Tensor:
        return latest(name)[target][region]

    for name in parts:
        with RegionTracer() as tracer:
            metas = convert(name, tracer)
        for target, meta in metas.items():
            sources[target] = (meta, tracer.read_of(meta) or partial(read_converted, name, target))
    return sources


def as_stored(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors under the keys, and in the shapes, that ``save_pretrained`` would write."""
    if not converts_weights():
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def initialise_again(model: Any) -> None:
    """Run the model's own initialisation, which does nothing to the parameters on the meta device."""
    for module in model.modules():
        module._is_hf_initialized = False
    getattr(model, "initialize_weights", partial(model.apply, model._initialize_weights))()


def kept_in_float32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns of the parameters that are not loaded in ``dtype``."""
    always = getattr(model, "_keep_in_fp32_modules_strict", None) or []
    if dtype == torch.float16:
        return [*always, *(model._keep_in_fp32_modules or [])]
    return list(always) if dtype == torch.bfloat16 else []


def float32_names(model: Any, names: Iterable[str], dtype: torch.dtype) -> list[str]:
    """Those of the model's tensors that are not loaded in ``dtype``, with whatever PEFT has put around them."""
    if not (patterns := kept_in_float32(model, dtype)):
        return []
    either = "|".join(pattern.replace("*", ".*") for pattern in patterns)
    rule = re.compile(either if converts_weights() else rf"(^|\.)({either})($|\.)")
    return [name for name in names if rule.search(without_adapters(name))]


def without_adapters(name: str) -> str:
    """What a weight is called once PEFT's wrappers are gone."""
    return _PEFT_WRAPPERS.sub("", name)


def never_saved(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_save or [])


def saves_an_adapter(model: Any) -> bool:
    """Whether ``add_adapter`` or ``load_adapter`` has made ``save_pretrained`` write the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


def loaded_revision(config: Any) -> str | None:
    """The commit on the Hub that the model came from, in the releases that keep it."""
    return getattr(config, "_commit_hash", None)


def note_revision(model: Any, revision: str | None) -> Any:
    """For ``loaded_revision``, in every release. No config.json gets this field."""
    model.config._commit_hash = revision or loaded_revision(model.config)
    return model


def save_parameters() -> dict[str, inspect.Parameter]:
    """Those of ``save_pretrained``, whose order and defaults change between releases."""
    from transformers import PreTrainedModel

    return dict(list(inspect.signature(PreTrainedModel.save_pretrained).parameters.items())[1:])


def may_be_missing(model: Any) -> list[str]:
    """Patterns of the weights that the model's files need not hold."""
    return list(model._keys_to_ignore_on_load_missing or [])


def from_config(auto_class: Any, config: Any, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    """Build a model from an ``AutoModel`` class or a concrete one, leaving the caller's config as it is."""
    config, options = copy.deepcopy(config), options | {dtype_argument(): dtype}
    setattr(config, dtype_argument(), dtype)
    if hasattr(auto_class, "from_config"):
        return auto_class.from_config(config, **options)
    options.pop("trust_remote_code", None)
    return auto_class._from_config(config, **options)
