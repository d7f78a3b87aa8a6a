"""The tokenizer of the model that a run started from. Its files are copied, so none of its code is run."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_FILES = [
    *("tokenizer*.json", "tokenizer*.model*", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *(
        "vocab*.json",
        "vocab*.txt",
        "merges.txt",
        "bpe.codes",
        "sp*.model",
        "sentencepiece*.model",
        "*.spm",
        "*.tiktoken",
    ),
    *("chat_template.j*", "additional_chat_templates/*.jinja", "*processor_config.json"),
]


def tokenizer_files(model: Mapping[str, Any]) -> dict[str, bytes]:
    """Their contents by name, for an entry of ``models.json``. If there are none to be had, one line says why."""
    try:
        return _read(model)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        log.warning(f"The export has no tokenizer: {reason}. Add yours with tokenizer.save_pretrained.")
        return {}


def _read(model: Mapping[str, Any]) -> dict[str, bytes]:
    base = model["files"].get("adapter_config.json", {}).get("base_model_name_or_path")
    source = model.get("source") or {"name": base, "revision": None}
    if not source["name"]:
        raise ValueError("the checkpoint does not say where the model came from")
    folder = _folder(**source)
    if not (files := [file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()]):
        raise ValueError(f"there is none in {source['name']}")
    if config := (model.get("base") or model)["files"].get("config.json"):
        sizes = _vocabulary(json.loads((folder / "config.json").read_bytes())), _vocabulary(config)
        if None not in sizes and sizes[0] != sizes[1]:
            raise ValueError(f"that of {source['name']} is for {sizes[0]} embeddings, and the model has {sizes[1]}")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _folder(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if (folder := Path(name)).is_dir():
        return folder
    if folder.is_absolute():
        raise FileNotFoundError(f"the model came from {name}, which is not on this machine")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=["config.json", *_FILES]))
    except Exception as error:  # the Hub's client passes on those of its HTTP library
        raise OSError(f"{name} could not be fetched ({type(error).__name__})") from error


def _vocabulary(config: Mapping[str, Any]) -> int | None:
    return (config.get("text_config") or config).get("vocab_size")
