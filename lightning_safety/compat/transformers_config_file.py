"""How transformers reads ``config.json``."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def allowing_byte_order_mark() -> Iterator[None]:
    """Have transformers read a config as Windows editors save it, which it would call invalid JSON."""
    from transformers import PretrainedConfig

    def read(file: str) -> Any:
        settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
        return getattr(PretrainedConfig, "_decode_special_floats", dict)(settings)

    with patch.object(PretrainedConfig, "_dict_from_json_file", staticmethod(read)):
        yield
