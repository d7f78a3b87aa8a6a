"""Loading a Hugging Face model without any rank holding all of it."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from lightning_safety.checkpoint.hf import quantized
from lightning_safety.checkpoint.hf.hub import HUB_OPTIONS, at_one_commit, fill_cache, weight_files
from lightning_safety.checkpoint.hf.stored import StoredParameter, read_as
from lightning_safety.checkpoint.load import some
from lightning_safety.compat.torch.regions import Region
from lightning_safety.compat.transformers import quantization
from lightning_safety.compat.transformers import weights as hf
from lightning_safety.parallel.transforms.quantize import SUPPORTED

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

PLACEMENT_OPTIONS = ("device_map", "max_memory", "offload_buffers", "offload_folder", "offload_state_dict")
OWN_FOLDER = "_fsdp2_safe_folder"  # of a model whose name does not lead to its files
_streaming = ContextVar("streaming", default=False)


def from_pretrained(name_or_folder: str | os.PathLike, *, auto_class: Any = None, **options: Any) -> "PreTrainedModel":
    """Load a Hugging Face model for training.

    In ``configure_model`` under ``fsdp2_safe`` the model comes back on the meta device, and each rank later reads just
    its own shards. Anywhere else it is an ordinary loaded model. Either way it is in train mode.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder that ``save_pretrained`` wrote.
        auto_class: Such as ``AutoModelForSequenceClassification``. By default the model has the head that it was saved
            with, and one that was saved without becomes a causal language model.
        **options: Those of transformers' ``from_pretrained``, such as ``dtype``, ``attn_implementation``, ``revision``
            or a field of the config. ``dtype`` defaults to that of the stored weights. With
            ``quantization_config=BitsAndBytesConfig(load_in_4bit=True)``, stacked experts are quantized too.

    Raises:
        ValueError: If weights are missing from the files, other than those of a new head, or if the strategy
            cannot train a model of this quantizer.
    """
    from transformers import AutoConfig

    name = os.fspath(name_or_folder)
    if options.get("quantization_config") is None:  # transformers would take it for a field of the config
        options.pop("quantization_config", None)
    options = at_one_commit(name, options)
    dtype = options.pop("dtype", options.pop("torch_dtype", None)) or "auto"
    hub = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
    saved = options.get("config") or AutoConfig.from_pretrained(name, **hub)
    auto_class = auto_class or _default_class(saved)
    settings = quantization.stored_settings(saved) or options.get("quantization_config")
    method = settings and quantization.method(settings)
    is_plain_or_4_bit = method in (None, quantization.FOUR_BITS)
    if _streaming.get() and not is_plain_or_4_bit and quantization.stays(settings, options.get("quantization_config")):
        raise ValueError(f"{name} would be quantized with {method}. {SUPPORTED}")
    if _streaming.get() and is_plain_or_4_bit and (files := weight_files(name, options)):
        options = {key: options[key] for key in options if key not in PLACEMENT_OPTIONS}  # the strategy places weights
        options.pop("quantization_config", None)
        with torch.device("cpu"):
            model = _meta_model(name, files, auto_class, saved.architectures, dtype, settings, options)
        return _with_origin(model, name, hub).train()
    if _streaming.get():
        reason = "has no safetensors files" if is_plain_or_4_bit else "is loaded with a quantization_config"
        log.warning(f"{name} {reason}, so every rank loads the whole model before it is sharded.")
    fill_cache(name, options)
    model, report = auto_class.from_pretrained(
        name, output_loading_info=True, **{hf.dtype_argument(): dtype}, **options
    )
    _require_weights(name, model, saved.architectures, report["missing_keys"])
    if method == quantization.FOUR_BITS and not model.hf_quantizer.pre_quantized:
        quantized.mark_loaded_experts(model, quantization.as_object(settings))
    return _with_origin(model, name, hub).train()


@contextmanager
def streaming() -> Iterator[None]:
    """Whoever enters this promises to call ``set_aside`` and ``stream_in`` for the models that are loaded in it."""
    token = _streaming.set(True)
    try:
        yield
    finally:
        _streaming.reset(token)


def _with_origin(model: "PreTrainedModel", name: str, hub: Mapping[str, Any]) -> "PreTrainedModel":
    """Note what a checkpoint needs to find the model's files again."""
    is_elsewhere = hub.get("cache_dir") or hub.get("subfolder")
    if is_elsewhere and (files := weight_files(name, {**hub, "local_files_only": True, "force_download": None})):
        vars(model)[OWN_FOLDER] = str(Path(files[0]).parent.absolute())
    return hf.note_revision(model, hub.get("revision"))


def _default_class(config: Any) -> Any:
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_other_head = named is not None and re.search("For(?!CausalLM)[A-Z]", named.__name__)
    return named if named is not None and (has_other_head or not is_causal) else transformers.AutoModelForCausalLM


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if key in options}


def _meta_model(
    name: str,
    files: list[str],
    auto_class: Any,
    saved_as: list[str] | None,
    dtype: Any,
    four_bit: Any,
    options: dict[str, Any],
) -> "PreTrainedModel":
    """``four_bit`` is the ``quantization_config``, if there is one."""
    from transformers import AutoConfig, GenerationConfig

    hub = _hub_options(options)
    key_mapping, may_differ = options.pop("key_mapping", None), options.pop("ignore_mismatched_sizes", False)
    for_the_model: dict[str, Any] = {
        key: options.pop(key) for key in ("attn_implementation", "experts_implementation") if key in options
    }
    config = options.pop("config", None)
    if config is None:
        config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
        options = unused | {key: options[key] for key in options.keys() & {"trust_remote_code"}}
    for_the_model |= {key: options[key] for key in options.keys() - {*HUB_OPTIONS, *hf.LOADER_OPTIONS}}
    stored = {key: source for file in files for key, source in _contents(file).items()}
    if dtype == "auto":
        first = next(meta for meta, _ in stored.values() if meta.is_floating_point())
        dtype = getattr(config, hf.dtype_argument(), None) or first.dtype
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    try:
        with parameters_on_meta():
            model = hf.from_config(auto_class, config, dtype, for_the_model)
    except TypeError as error:
        if unknown := [key for key in for_the_model if f"keyword argument {key!r}" in str(error)]:
            raise ValueError(
                f"{unknown[0]} is no option of the model, nor one that works when each rank reads its own shards. "
                "Leave it out, or load the whole model with transformers' own from_pretrained."
            ) from None
        raise
    folder = quantized.Folder(stored)
    sources = hf.sources_by_name(model, folder.stored, key_mapping)
    in_float32 = hf.float32_names(model, model.state_dict(), dtype)
    _attach(name, model, saved_as, folder.oriented(model, sources), in_float32, may_differ)
    if four_bit and folder.is_in_4_bits:
        folder.mark(model, sources, quantization.as_object(four_bit))
    elif four_bit:
        quantized.mark_stored(model, quantization.as_object(four_bit))
    if model.can_generate():
        with suppress(OSError):  # without the file, the model keeps what it made of its config
            model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike ``torch.device("meta")``, this leaves buffers such as the rotary tables as the model computes them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _contents(file: str) -> dict[str, hf.Source]:
    try:
        with safe_open(file, framework="pt") as stream:  # which maps the file, and reads no values
            metas = {key: stream.get_tensor(key).to("meta") for key in stream.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"The weights in {file} are damaged ({error}). Download or save them again.") from None
    return {key: (meta, partial(_read, file, key)) for key, meta in metas.items()}


def _read(file: str, key: str, region: Region = ()) -> torch.Tensor:
    """A view of the file, so only the pages that are used get read. They are let go with the tensor."""
    with safe_open(file, framework="pt") as stream:
        return stream.get_tensor(key)[region]


def _attach(
    name: str,
    model: "PreTrainedModel",
    saved_as: list[str] | None,
    sources: Mapping[str, hf.Source],
    in_float32: list[str],
    may_differ: bool,
) -> None:
    """Turn the parameters that the files hold into stored ones, initialise the others, and load the buffers."""
    tensors = model.state_dict(keep_vars=True)
    for tensor in filter(torch.is_floating_point, map(tensors.__getitem__, in_float32)):
        tensor.data = tensor.data.float()
    reshaped = [key for key in tensors if key in sources and sources[key][0].shape != tensors[key].shape]
    if reshaped and not may_differ:
        raise ValueError(
            f"The weights of {name} have other shapes than the model's: {some(reshaped)}. Use the config that they "
            "were saved with, or pass ignore_mismatched_sizes=True to start these weights afresh."
        )
    reads = {key: sources[key][1] for key in tensors if key in sources and key not in reshaped}
    groups = _tied_groups(tensors, reads)
    new = [group for group in groups if not any(key in reads for key in group)]
    _require_weights(name, model, saved_as, [group[0] for group in new if group[0] not in reshaped])
    for group in new:
        if isinstance(old := tensors[group[0]], nn.Parameter):
            _assign(model, group, nn.Parameter(torch.zeros_like(old, device="cpu"), old.requires_grad))
    if new:
        hf.initialise_again(model)
        log.warning(f"These weights are not in {name}, and start afresh: {some(group[0] for group in new)}.")
    for group in groups:
        old, read = tensors[group[0]], next((reads[key] for key in group if key in reads), None)
        if read is not None and isinstance(old, nn.Parameter):
            _assign(model, group, StoredParameter.like(old, partial(read_as, read, old.dtype)))
        elif read is not None:
            old.copy_(read())


def _tied_groups(tensors: Mapping[str, torch.Tensor], reads: Mapping[str, hf.Read]) -> list[list[str]]:
    """The names of each tensor. Since version 5, transformers unties weights that are stored with different values."""
    groups: dict[int | str, list[str]] = {}
    for key, tensor in tensors.items():
        twin = next((other for other in groups.get(id(tensor), []) if other in reads), None)
        differs = twin and key in reads and hf.converts_weights() and not torch.equal(reads[twin](), reads[key]())
        groups.setdefault(key if differs else id(tensor), []).append(key)
    return list(groups.values())


def _assign(model: nn.Module, names: list[str], parameter: nn.Parameter) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)


def _require_weights(name: str, model: "PreTrainedModel", saved_as: list[str] | None, missing: Collection[str]) -> None:
    """Only a head may be new: a part outside the backbone, of a model that was saved as another class."""
    is_same_class = type(model).__name__ in (saved_as or [])
    backbone = r".*(\.\d+\.|embed)" if model.base_model is model else rf"{model.base_model_prefix}\.(?!pooler\.)"
    lost = [
        key
        for key in sorted(missing)
        if (is_same_class or re.match(backbone, key))
        and not any(re.search(pattern, key) for pattern in hf.may_be_missing(model))
    ]
    if lost:
        raise ValueError(
            f"Weights are missing from {name}: {some(lost)}. Training would start them from random values. Download "
            "or save the model again, or check that the config belongs to these weights."
        )
