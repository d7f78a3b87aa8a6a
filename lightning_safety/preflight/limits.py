"""The layouts and sizes that ``plan`` and ``check`` accept, and reading a config under them. Imports no torch.

Each limit is many times that of the largest public model, and keeps a slip from costing minutes or gigabytes.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# The fields of ``Options`` that the command line sets.
LAYOUT_FLAGS = {
    "tensor_parallel_size": "--tp-size",
    "context_parallel_size": "--cp-size",
    "expert_parallel_size": "--ep-size",
    "sequence_parallel": "--sequence-parallel",
    "activation_checkpointing": "--enable-grad-ckpt",
    "cpu_offload": "--cpu-offload",
    "fused_loss": "--fused-loss",
    "padding_free": "--padding-free",
}
OFFLOAD_FLAG = "--offload-activations"  # activation_checkpointing="offload"
USUAL_LORA_RANK = 16

HIGHEST_LORA_RANK = 2**12
MOST_DEVICES = 2**14
MOST_GIB = 10**6
MOST_ROWS = 2**20
LONGEST_ROW = 2**22
MOST_CONFIG_BYTES = 2**24
MOST_EXPERTS_IN_ALL = 2**20
MOST_OF_ANYTHING = 2**24

# For each kind of size: the names that families give it, and the largest value. The first kind that fits counts.
_KINDS = {
    "layers": (r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|^depths?$", 2**10),
    "experts": (r"(^|_)(num|n)_(\w+_)?experts(_per_tok(en)?)?$|expert_num$", 2**16),
    "heads": (r"(^|_)(num|n)_(\w+_)?heads?$|attention_heads$", 2**12),
    "features": (
        r"(hidden|intermediate|ffn|embed|embedding|head|state)_(size|dim)$|lora_rank$"
        r"|^(dim|d_model|d_ff|d_kv|d_inner|n_embd|n_inner)$",
        2**20,
    ),
    "labels": (r"^num_labels$", 2**20),
    "tokens": (r"vocab_size$", 2**25),
    "positions": (r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len)$", 2**30),
}
# The other sizes may be 0, which turns a part off.
_NEVER_ZERO = re.compile(
    r"vocab_size|hidden_size|num_(hidden_layers|attention_heads|key_value_heads)|n_(embd|head|layer)"
)
# These map names, which may be any word, to something else.
_NOT_SETTINGS = re.compile(r"(_map|_plan|2id|2label|quantization_config|compression_config)$")


def fewest_ranks(layout: Mapping[str, Any]) -> int:
    """Of a job with these fields of ``Options``. The context-parallel ranks can share out the experts too."""
    return layout["tensor_parallel_size"] * math.lcm(layout["context_parallel_size"], layout["expert_parallel_size"])


def read_local_config(model: str) -> dict[str, Any] | None:
    """As ``read_config``, for a folder or a file. None if ``model`` is neither, and so may be a name on the hub."""
    path = Path(model)
    if not path.exists():
        return None
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"{model} has no config.json. Give the folder that save_pretrained wrote.")
    return read_config(file, model)


def read_config(file: Path, model: str) -> dict[str, Any]:
    """The settings in ``file``. Malformed or absurd ones raise a ``ValueError`` of one line."""
    if file.stat().st_size > MOST_CONFIG_BYTES:
        raise ValueError(f"{model} has a config of more than {MOST_CONFIG_BYTES // 2**20} MiB, which is the limit.")
    try:
        settings = json.loads(file.read_text(encoding="utf-8-sig"), object_hook=_untag)
        problem = next(_problems(settings), None) if isinstance(settings, dict) else "it is no JSON object"
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)[:200]
    if problem:
        raise ValueError(f"{model} has a malformed config: {problem}.")
    return settings


def _untag(table: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN, which JSON lacks, as ``{"__float__": "NaN"}``."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _problems(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """What is wrong with a config and those nested in it. Only the first answer counts."""
    largest = dict.fromkeys(_KINDS, 0)
    for name, setting in settings.items():
        if _NOT_SETTINGS.search(name):
            continue
        path = (prefix + name)[-80:]
        kind = next((kind for kind, (names, _) in _KINDS.items() if re.search(names, name[-80:])), None)
        for value in _items(setting):
            if isinstance(value, dict):
                yield from _problems(value, f"{path}.")
            elif kind and value is not None:
                least, most = 1 if _NEVER_ZERO.fullmatch(name) else 0, _KINDS[kind][1]
                is_whole = type(value) is int or (kind == "positions" and type(value) is float)
                if not is_whole or not least <= value <= most:
                    yield f"{path} is {reprlib.repr(value)}, not a whole number of {kind} from {least} up to {most:,}"
                largest[kind] = max(largest[kind], value)
            elif name.startswith(("num_", "n_")) and isinstance(value, int | float) and abs(value) > MOST_OF_ANYTHING:
                yield f"{path} is {reprlib.repr(value)}, and the limit of a count is {MOST_OF_ANYTHING:,}"
            elif isinstance(value, float) and math.isnan(value):
                yield f"{path} is NaN"

    if (experts := largest["layers"] * largest["experts"]) > MOST_EXPERTS_IN_ALL:
        yield f"its layers hold {experts:,} experts in all, and the limit is {MOST_EXPERTS_IN_ALL:,}"
    heads, shared = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if not prefix and isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        yield f"{shared} key/value heads do not divide {heads} heads"
    names = settings.get("architectures")
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        yield f"{prefix}architectures is {reprlib.repr(names)}, not a list of class names"
    if not isinstance(settings.get("auto_map"), dict | None):
        yield f"{prefix}auto_map is {reprlib.repr(settings['auto_map'])}, not a JSON object"


def _items(setting: Any) -> Iterator[Any]:
    if isinstance(setting, list):
        for item in setting:
            yield from _items(item)
    else:
        yield setting
