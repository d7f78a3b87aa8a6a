"""From the MODEL of the command line, a hub name or a folder, to its config and its architecture. No weights."""

import json
import logging
import reprlib
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from lightning_safety.preflight.limits import read_config, read_local_config

_HEADS = {
    "CausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "ImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "Seq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "MaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
}


def load_config(model: str, trust_remote_code: bool = False) -> PretrainedConfig:
    """Whatever is wrong with the model or its config raises a ``ValueError`` that says so in one line."""
    settings = read_local_config(model)
    if settings is None:
        settings = read_config(_download_config(model), model)
    remote = _remote_class(model, settings, trust_remote_code)
    try:
        # transformers gets the settings that were checked, in a clean file: it cannot read every one that we can.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            if remote:
                config_class: Any = get_class_from_dynamic_module(remote, model)
                config = config_class.from_pretrained(folder)
            else:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class raises its own kinds
        raise ValueError(f"{model} has a malformed config: {_reason(error)}") from error
    config.name_or_path = model  # where the model's own code is looked for
    return config


def build_model(config: PretrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The architecture with its language-modelling head, on the meta device."""
    # Encoders and encoder-decoders are in the table of causal models too, as the decoder that they could be.
    named = " ".join(config.architectures or ())
    kinds = sorted(
        _HEADS, key=lambda kind: kind not in named and not (kind == "Seq2SeqLM" and config.is_encoder_decoder)
    )
    remote = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    kind = next((kind for kind in kinds if f"AutoModelFor{kind}" in remote or type(config) in _HEADS[kind]), None)
    if kind is None:
        raise ValueError(f"transformers has no language model of the type {config.model_type!r}.")
    try:
        auto = getattr(transformers, f"AutoModelFor{kind}")
        with torch.device("meta"):
            return auto.from_config(config, trust_remote_code=trust_remote_code)
    except Exception as error:  # the constructor is the only complete check of a config
        raise ValueError(f"No {config.model_type} model can be built from this config: {_reason(error)}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the libraries' remarks on a model that is not really run, which would bury the one line that counts."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _download_config(model: str) -> Path:
    try:
        return Path(cached_file(model, "config.json") or "")
    except Exception as error:  # the hub's client and transformers each raise their own kinds
        raise ValueError(f"{model} is no folder, and no model that the hub serves: {_reason(error)}") from error


def _remote_class(model: str, settings: dict[str, Any], trust_remote_code: bool) -> str | None:
    """The name of the model's own config class, or None if one in transformers is to be used."""
    kind, remote = settings.get("model_type"), (settings.get("auto_map") or {}).get("AutoConfig")
    if remote and trust_remote_code:
        return remote
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return None
    if remote:
        raise ValueError(f"{model} brings its own code. Read it, and pass --trust-remote-code to have it run.")
    if kind is None:
        raise ValueError(f"{model} has a malformed config: it names no model_type.")
    version = transformers.__version__
    raise ValueError(f"{model} has the model_type {reprlib.repr(kind)}, unknown to transformers {version}.")


def _reason(error: Exception) -> str:
    return textwrap.shorten(str(error).split("\n\n")[0], 200) or type(error).__name__
