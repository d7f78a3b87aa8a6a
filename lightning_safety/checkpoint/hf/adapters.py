"""Whether a checkpoint's adapters mean the same in a module. A setting such as ``lora_alpha`` shows in no weight."""

import json
import re

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import nn

from lightning_safety.checkpoint.hf.models import ADAPTER_CONFIG, MODELS, adapter_configs
from lightning_safety.checkpoint.load import some
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath

_MAY_CHANGE = re.compile(
    "|".join(
        [
            r"^(r|rank_pattern|bias|(target|exclude)_(modules|parameters))$|^modules_to|^layers_",  # the weights tell
            r"init|^(loftq|eva|corda|astra|lora_ga)_config",  # how the weights began
            r"dropout|warmup|^total_step|^tfinal|^deltaT|_weight$",  # how they are trained, as the rate is
            r"^(task_type|inference_mode|revision|auto_mapping)$|version|_path|^runtime_|^tokenizer_|progressbar",
        ]
    )
)


def compare_adapters(path: AnyPath, manifest: Manifest, module: nn.Module, is_resume: bool) -> None:
    """Refuse a resume with other settings, unless the module loads leniently. Anything else gets a warning."""
    if MODELS not in manifest.files or not (live := adapter_configs(module)):
        return
    changes = []
    for entry in json.loads((path / manifest.data / MODELS).read_bytes()):
        here = live.get(entry["name"], {})
        changes += [
            f"{key} is {value!r} there and {here[key]!r} here"
            for key, value in entry["files"].get(ADAPTER_CONFIG, {}).items()
            if key in here and (value or None) != (here[key] or None) and not _MAY_CHANGE.search(key)
        ]
    if not changes:
        return
    finding = f"The adapter in {path} has other settings, so its weights would act otherwise: {some(changes)}."
    if is_resume and getattr(module, "strict_loading", True):
        raise ValueError(
            f"{finding} Configure it as it was when it was saved. If you mean the change, set strict_loading = False "
            "on the LightningModule."
        )
    rank_zero_warn(finding)
