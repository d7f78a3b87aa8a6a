"""From a checkpoint to a folder that transformers or PEFT loads, in one process and a layer at a time."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_safety.checkpoint.base.completion import ShardsWithBase
from lightning_safety.checkpoint.contents import WEIGHTS
from lightning_safety.checkpoint.hf.merged import MergedWeights
from lightning_safety.checkpoint.hf.meta import on_meta, without_code
from lightning_safety.checkpoint.hf.models import ADAPTER_CONFIG, MODELS, with_dtype
from lightning_safety.checkpoint.hf.quantized import dequantized
from lightning_safety.checkpoint.hf.tokenizer import tokenizer_files
from lightning_safety.checkpoint.hf.weight_files import Weights, write_json, write_weights
from lightning_safety.checkpoint.load import some
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath, locate, remove_tree
from lightning_safety.checkpoint.storage.shards import Shards
from lightning_safety.compat.transformers import weights as hf

log = logging.getLogger(__name__)

FILE_BYTES = 4 * 10**9
CONFIG = "config.json"
Place = str | os.PathLike[str]
_MERGE_BY_HAND = "Export without --merge, then load the adapter with PEFT and call merge_and_unload."


def export(checkpoint: Place, out: Place, dtype: str | None = None, merge: bool = False) -> None:
    """Write the trained model, or its adapter, to ``out``. Where there are several, each gets a subfolder."""
    source, folder = locate(checkpoint), locate(out)
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{out} exists and is not an empty folder. Export to a new one: nothing is overwritten.")
    manifest = Manifest.of(source)
    with tqdm(sorted(manifest.files), desc="Checking", unit="file", leave=False, delay=1) as names:
        manifest.verify(source, names)
    shards = ShardsWithBase(source, manifest)
    models = _exportable(source, json.loads((source / manifest.data / MODELS).read_bytes()), shards, merge)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for model in models:
            _export_model(model, shards, folder / model["name"] if len(models) > 1 else folder, dtype)
    except BaseException:  # half an export would load wrongly, and stand in the way of the next
        with suppress(OSError):  # a store that has failed may do so again, and the first error is the one to tell
            for entry in list[AnyPath](folder.iterdir()):
                remove_tree(entry)
            if not existed:
                folder.rmdir()
        raise
    if outside := models[0].get("outside"):
        log.warning(f"These trained weights are outside the Hugging Face model, and are not exported: {some(outside)}.")


def _exportable(checkpoint: AnyPath, models: list[dict[str, Any]], shards: Shards, merge: bool) -> list[dict[str, Any]]:
    models = [model for model in models if model["trained"]] or models
    if not models:
        raise ValueError(f"The checkpoint {checkpoint} holds no Hugging Face model, so there is nothing to export.")
    if merge and all(model["kind"] == "model" for model in models):
        raise ValueError(f"The checkpoint {checkpoint} holds no adapter to merge. Leave out --merge.")
    models = [_merging(checkpoint, model) if merge and model["kind"] == "adapter" else model for model in models]
    for model in models:
        if model["kind"] == "unsupported":
            raise ValueError(
                f"The adapter in {checkpoint} is computed from its weights. Export handles LoRA's kind: call "
                "save_pretrained in the run instead."
            )
        if missing := [name for name in model["tensors"].values() if f"{WEIGHTS}/{name}" not in shards]:
            raise ValueError(
                f"Weights are missing from {checkpoint}, having been left out when it was saved: {some(missing)}."
                + f" {_MERGE_BY_HAND}" * (model["kind"] == "merged")
            )
        if any(Path(name).name != name for name in (model["name"], *model["files"])) or model["name"] == "..":
            raise ValueError(f"The checkpoint {checkpoint} names files outside the folder to export to.")
    return models


def _merging(checkpoint: AnyPath, adapter: dict[str, Any]) -> dict[str, Any]:
    if not adapter.get("base"):
        raise ValueError(
            f"The checkpoint {checkpoint} does not describe a base to merge its adapter into. It is from an earlier "
            f"release or from NeMo, or the adapter was merged when it was saved. {_MERGE_BY_HAND}"
        )
    return adapter | adapter["base"] | {"kind": "merged", "settings": adapter["files"][ADAPTER_CONFIG]}


def _export_model(model: Mapping[str, Any], shards: Shards, out: AnyPath, dtype: str | None) -> None:
    keys, files = {name: f"{WEIGHTS}/{source}" for name, source in model["tensors"].items()}, dict(model["files"])
    weights = Weights({name: shards.meta_tensor(key) for name, key in keys.items()}, lambda n: shards.read(keys[n]))
    weights = dequantized(weights)
    plain = None if model["kind"] == "adapter" else on_meta(files[CONFIG])
    if model["kind"] == "merged":
        if plain is None:
            raise ValueError(
                f"Merging would run the code that {files[CONFIG]['architectures'][0]} brings. {_MERGE_BY_HAND}"
            )
        merged = MergedWeights(on_meta(files[CONFIG]), weights, keys, model["adapter"], without_code(model["settings"]))
        weights = Weights(merged.metas, merged.read)
        files[CONFIG] = with_dtype(merged.config(files[CONFIG]), _commonest_dtype(weights))
    if dtype is not None and CONFIG in files:
        files[CONFIG] = with_dtype(files[CONFIG], dtype)
    weights = _cast(weights, dtype, plain)
    if plain is not None:
        weights.as_stored = lambda tensors: hf.as_stored(plain, tensors)

    def create(name: str) -> Any:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        return (out / name).open("wb")

    stem, limit = ("adapter_model", sys.maxsize) if model["kind"] == "adapter" else ("model", FILE_BYTES)
    write_weights(weights, create, limit, f"Exporting {model['name']}", stem)
    for name, content in tokenizer_files(model).items():
        with create(name) as stream:
            stream.write(content)
    write_json(files, create)  # last, so that the folder does not load before it is whole


def _commonest_dtype(weights: Weights) -> str:
    sizes: Counter[torch.dtype] = Counter()
    for meta in filter(torch.is_floating_point, weights.metas.values()):
        sizes[meta.dtype] += meta.numel()
    return str(max(sizes, key=sizes.__getitem__)).removeprefix("torch.")


def _cast(weights: Weights, name_of_dtype: str | None, plain: Any) -> Weights:
    """In that dtype, but for what transformers itself keeps in fp32. Without one, each in that of its meta tensor."""
    metas = dict(weights.metas)
    if name_of_dtype is not None:
        dtype = getattr(torch, name_of_dtype)
        kept = set(hf.float32_names(plain, metas, dtype) if plain is not None else ())
        for name in (name for name, meta in weights.metas.items() if meta.is_floating_point()):
            metas[name] = metas[name].to(torch.float32 if name in kept else dtype)

    def read(name: str) -> torch.Tensor:
        exact = weights.read(name)
        cast = exact.to(metas[name].dtype)
        if cast.dtype == torch.float16 and (cast.isinf() & exact.isfinite()).any():
            raise ValueError(f"{name} has values that are too large for float16. Use --dtype bfloat16 or float32.")
        return cast

    return Weights(metas, read)
