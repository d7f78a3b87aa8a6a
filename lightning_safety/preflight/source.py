"""From the MODEL of the command line, a hub name or a folder, to its config and its architecture. No weights."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from lightning_safety.compat.transformers_config_file import allowing_byte_order_mark

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_HEADS = {
    "CausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "ImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "Seq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "MaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
}


def load_config(model: str, trust_remote_code: bool = False) -> PretrainedConfig:
    """Whatever is wrong with the model or its config raises a ``ValueError`` that says so in one line."""
    path = Path(model)
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"The folder {model} has no config.json. Give the folder that save_pretrained wrote.")
    with allowing_byte_order_mark():
        try:
            settings, _ = PretrainedConfig.get_config_dict(model)
        except Exception as error:  # the hub client, the JSON parser and transformers each raise their own kinds
            problem = "has a malformed config" if path.exists() else "is no folder, and no model that the hub serves"
            raise ValueError(f"{model} {problem}: {_reason(error)}") from error
        _check_settings(model, settings, trust_remote_code)
        try:
            config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise ValueError(f"{model} has a malformed config: {_reason(error)}") from error
    return config


def build_model(config: PretrainedConfig, trust_remote_code: bool = False, **settings: Any) -> PreTrainedModel:
    """The architecture with its language-modelling head, on the default device, with fresh weights."""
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
        return auto.from_config(config, trust_remote_code=trust_remote_code, **settings)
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


def _check_settings(model: str, settings: Any, trust_remote_code: bool) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{model} has a malformed config: it is no JSON object.")
    for name in _SIZES:
        size = settings.get(name)
        if not isinstance(size, list | None) and (type(size) is not int or size < 1):
            raise ValueError(f"{model} has a malformed config: {name} is {size!r}, not a whole number from 1 up.")
    heads, shared = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        raise ValueError(f"{model} has a malformed config: {shared} key/value heads do not divide {heads} heads.")
    kind, remote = settings.get("model_type"), "AutoConfig" in str(settings.get("auto_map"))
    if (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING) or (remote and trust_remote_code):
        return
    if remote:
        raise ValueError(f"{model} brings its own code. Read it, and pass --trust-remote-code to have it run.")
    if kind is None:
        raise ValueError(f"{model} has a malformed config: it names no model_type.")
    raise ValueError(f"{model} has the model_type {kind!r}, unknown to transformers {transformers.__version__}.")


def _reason(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
