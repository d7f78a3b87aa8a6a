"""From a checkpoint to a folder that transformers or PEFT loads, in one process and a layer at a time."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tqdm import tqdm

from lightning_safety.checkpoint.contents import WEIGHTS
from lightning_safety.checkpoint.hf.models import MODELS
from lightning_safety.checkpoint.hf.pretrained import WEIGHTS_FILE, parameters_on_meta
from lightning_safety.checkpoint.load import some
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.checkpoint.storage.shards import Shards, pack
from lightning_safety.compat.transformers import weights as hf

log = logging.getLogger(__name__)

FILE_BYTES = 4 * 10**9
Tensors = dict[str, torch.Tensor]


def export(checkpoint: Path, out: Path) -> None:
    """Write the trained model, or its adapter, to ``out``. Where there are several, each gets a subfolder."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is not an empty folder. Export to a new one: nothing is overwritten.")
    manifest = Manifest.of(checkpoint)
    with tqdm(sorted(manifest.files), desc="Checking", unit="file", leave=False, delay=1) as names:
        manifest.verify(checkpoint, names)
    shards = Shards(checkpoint / manifest.data)
    models = _exportable(checkpoint, json.loads((checkpoint / manifest.data / MODELS).read_bytes()), shards)
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        for model in models:
            _export_model(model, shards, out / model["name"] if len(models) > 1 else out)
    except BaseException:  # half an export would load wrongly, and stand in the way of the next
        for entry in out.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not existed:
            out.rmdir()
        raise
    if outside := models[0].get("outside"):
        log.warning(f"These trained weights are outside the Hugging Face model, and are not exported: {some(outside)}.")


def _exportable(checkpoint: Path, models: list[dict[str, Any]], shards: Shards) -> list[dict[str, Any]]:
    models = [model for model in models if model["trained"]] or models
    if not models:
        raise ValueError(f"The checkpoint {checkpoint} holds no Hugging Face model, so there is nothing to export.")
    for model in models:
        if model["kind"] == "unsupported":
            raise ValueError(f"The adapter in {checkpoint} is computed from its weights. Export handles LoRA's kind.")
        if missing := [name for name in model["tensors"].values() if f"{WEIGHTS}/{name}" not in shards]:
            raise ValueError(
                f"Weights are missing from {checkpoint}, having been left out when it was saved: {some(missing)}."
            )
        if any(Path(name).name != name for name in (model["name"], *model["files"])) or model["name"] == "..":
            raise ValueError(f"The checkpoint {checkpoint} names files outside the folder to export to.")
    return models


def _export_model(model: Mapping[str, Any], shards: Shards, out: Path) -> None:
    keys = {name: f"{WEIGHTS}/{source}" for name, source in model["tensors"].items()}
    is_adapter = model["kind"] == "adapter"
    as_stored = dict if is_adapter else _converter(model["files"]["config.json"])

    def tensors(layer: list[str], get: Callable[[str], torch.Tensor]) -> Tensors:
        return as_stored({name: get(keys[name]) for name in layer})

    # What transformers splits or fuses for storage lies within one layer.
    layers = [list(names) for _, names in groupby(keys, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name))]
    sizes = [sum(shards.meta_tensor(keys[name]).nbytes for name in layer) for layer in layers]
    parts = [layers] if is_adapter else list(pack(zip(layers, sizes, strict=True), FILE_BYTES))
    index: dict[str, str] = {}
    out.mkdir(exist_ok=True)
    with tqdm(total=sum(sizes), desc=f"Exporting {model['name']}", unit="B", unit_scale=True) as progress:
        for number, part in enumerate(parts, start=1):
            file = WEIGHTS_FILE if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
            metas = {name: value for layer in part for name, value in tensors(layer, shards.meta_tensor).items()}
            values = (tensors(layer, shards.read) for layer in part)
            _write_safetensors(out / (f"adapter_{file}" if is_adapter else file), metas, values, progress.update)
            index |= dict.fromkeys(metas, file)
    files = dict(model["files"])
    if len(parts) > 1:
        files = {f"{WEIGHTS_FILE}.index.json": {"metadata": {"total_size": sum(sizes)}, "weight_map": index}} | files
    for name, content in files.items():  # last, so that the folder does not load before it is whole
        (out / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _converter(config: Mapping[str, Any]) -> Callable[[Tensors], Tensors]:
    """What brings tensors into the form in which models of this architecture are published."""
    import transformers

    kind = getattr(transformers, config["architectures"][0], None)
    if not (hf.converts_weights() and isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return dict
    with parameters_on_meta():
        model = hf.from_config(kind, transformers.AutoConfig.for_model(**_without_code(config)), torch.float32, {})
    return lambda tensors: hf.as_stored(model, tensors)


def _without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Less the fields by which a config has transformers fetch and import code, such as a kernel from the Hub."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not re.search("_implementation|auto_map|remote_code", key)
    }


def _write_safetensors(file: Path, metas: Tensors, values: Iterable[Tensors], report: Callable[[int], Any]) -> None:
    """The library's own writer wants all tensors in memory at once. The format is a JSON header and then the bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, meta in sorted(metas.items(), key=lambda item: -item[1].itemsize):  # which keeps each aligned
        start, end = end, end + meta.nbytes
        header[name] = {"dtype": _type_code(meta.dtype), "shape": meta.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        origin = stream.write(len(text).to_bytes(8, "little") + text)
        for tensors in values:
            while tensors:
                name, tensor = tensors.popitem()
                stream.seek(origin + header[name]["data_offsets"][0])
                report(stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data))


def _type_code(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]
