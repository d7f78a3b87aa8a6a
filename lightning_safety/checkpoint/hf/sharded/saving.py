"""``save_pretrained`` and ``push_to_hub`` of a sharded model. Every rank calls them, and rank 0 writes."""

import inspect
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_safety.checkpoint.hf.models import config_files, tied_copies
from lightning_safety.checkpoint.hf.quantized import dequantized
from lightning_safety.checkpoint.hf.sharded.gathering import Ranks, stand_in
from lightning_safety.checkpoint.hf.weight_files import Tensors, Weights, write_json, write_weights
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.peft import is_peft_model
from lightning_safety.compat.transformers import weights as hf
from lightning_safety.parallel.wrapping import Forward, standing_in

Read = Callable[[str], torch.Tensor]


def save_pretrained(ranks: Ranks, model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> None:
    names = inspect.signature(stock).parameters if is_peft_model(model) else hf.save_parameters()
    options = dict(zip(names, args, strict=False)) | kwargs
    if "save_directory" not in options:
        raise TypeError("save_pretrained needs a save_directory.")
    if "://" in os.fspath(options["save_directory"]):
        raise ValueError(
            f"save_pretrained writes to a folder, and {options['save_directory']} is a URL. Save a checkpoint, and "
            "give the URL to `lightning-safety export`."
        )
    if options.get("path_initial_model_for_weight_conversion"):
        raise ValueError(
            "path_initial_model_for_weight_conversion adds an adapter to the model, which is sharded and cannot take "
            "one. Save without it, then load the adapter in one process and convert it there."
        )
    given = options.pop("state_dict", None)
    state = {name: t for name, t in (model.state_dict() if given is None else given).items() if torch.is_tensor(t)}
    save = _save_adapter if is_peft_model(model) or hf.saves_an_adapter(model) else _save_model

    def work(read: Read) -> None:
        if options.get("is_main_process", True):
            save(model, stock, options, state, read)

    ranks.on_rank_zero("save_pretrained", state, work, os.fspath(options["save_directory"]))


def push_to_hub(ranks: Ranks, model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return ranks.on_rank_zero("push_to_hub", model.state_dict(), lambda _: stock(*args, **kwargs))


def _save_model(model: Any, stock: Forward, options: dict[str, Any], state: Tensors, read: Read) -> None:
    """transformers writes all but the weights, which it would want in memory at once."""
    from transformers.utils import logging
    from transformers.utils.hub import convert_file_size_to_int

    left_out = {name for name, first in tied_copies(model).items() if first in state} | {*hf.never_saved(model)}
    weights = Weights({name: stand_in(value) for name, value in state.items() if name not in left_out}, read)
    weights = dequantized(weights)
    if options.get("save_original_format", True):
        weights.as_stored = partial(hf.as_stored, model)
    limit = convert_file_size_to_int(options.get("max_shard_size") or hf.save_parameters()["max_shard_size"].default)
    folder, variant = Path(options["save_directory"]), options.get("variant")
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier save in this folder stays whole until the new files are.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        draft = Path(name)
        with intercepted(logging, "tqdm", lambda bar, *args, **kwargs: bar(*args, **kwargs | {"disable": True})):
            stock(draft, state_dict={})
        for file in _weight_files(draft, None):  # some releases write an empty one
            file.unlink()
        write_json(config_files(model), create := lambda file: (draft / file).open("wb"))
        write_weights(weights, create, limit, f"Saving to {folder}", variant=variant)
        written = sorted(file.name for file in draft.iterdir())
        for file in _weight_files(folder, variant):  # a single file would be loaded in place of new, numbered ones
            if file.name not in written:
                file.unlink()
        for file_name in written:
            shutil.move(draft / file_name, folder / file_name)
    if options.get("push_to_hub"):
        _upload(folder, written, options)


def _weight_files(folder: Path, variant: str | None) -> list[Path]:
    infix = re.escape(f".{variant}") if variant else ""
    pattern = rf"model{infix}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{infix}\.json"
    return [file for file in folder.iterdir() if re.fullmatch(pattern, file.name)]


def _upload(folder: Path, files: list[str], options: dict[str, Any]) -> None:
    from huggingface_hub import HfApi

    hub = HfApi(token=options.get("token"))
    repo = hub.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True).repo_id
    commit = {key: options[key] for key in options.keys() & {"commit_message", "create_pr"}}
    hub.upload_folder(repo_id=repo, folder_path=folder, allow_patterns=files, **commit)


def _save_adapter(model: Any, stock: Forward, options: dict[str, Any], state: Tensors, read: Read) -> None:
    """An adapter is small, so the library saves it. It gets the tensors that it picks, and stand-ins for the rest."""
    from peft import get_peft_model_state_dict

    adapters = options.get("selected_adapters") or list(model.peft_config)
    # Some kinds of adapter compute what they store, so their own weights have values from the start.
    tensors = {name: read(name) if {*name.split(".")} & {*adapters} else stand_in(t) for name, t in state.items()}
    names = {id(value): name for name, value in tensors.items() if value.is_meta}
    with ExitStack() as stack:
        if is_peft_model(model) and hasattr(model, "prompt_encoder"):
            _run_alone(model.prompt_encoder, tensors, stack)
        with warnings.catch_warnings():  # the save repeats them
            warnings.simplefilter("ignore")
            embeddings = options.get("save_embedding_layers", "auto")
            picks = [
                get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=embeddings)
                for adapter in model.peft_config.keys() & adapters
            ]
        picked = {names[id(value)] for pick in picks for value in pick.values() if id(value) in names}
        stock(**options, state_dict=tensors | {name: read(name) for name in picked})


def _run_alone(encoder: torch.nn.Module, tensors: Tensors, stack: ExitStack) -> None:
    """PEFT saves what a prompt's encoder computes. Have it do that from whole weights, and with no other rank."""
    for path, part in encoder.named_modules(prefix="prompt_encoder"):
        own = {name: f"{path}.{name}" for name, _ in part.named_parameters(recurse=False)}
        stack.enter_context(standing_in({(part, name): tensors[key] for name, key in own.items() if key in tensors}))
        stack.enter_context(intercepted(part, "forward", partial(_plain_forward, part)))


def _plain_forward(part: torch.nn.Module, _: Forward, *args: Any, **kwargs: Any) -> Any:
    return type(part).forward(part, *args, **kwargs)
