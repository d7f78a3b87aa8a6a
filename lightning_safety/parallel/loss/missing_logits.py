"""Telling code that trips over the logits which ``fused_loss`` has taken away.

They stay ``None``, which code may test for. So the error is Python's own, and is known by the code that raised it.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lightning_safety.parallel.options import Options

_REMEDY = (
    "fused_loss=True never builds the logits of a call that is given labels, so outputs.logits is None there. To read "
    "them, train without fused_loss, or call the model without labels."
)
_LIBRARIES = ("lightning_safety", "peft", "torch", "transformers")  # inside a model, the logits are still there
_SYMPTOMS = re.compile(r"None|'logits'|tuple index|values to unpack")


def explain_missing_logits(error: BaseException, options: Options) -> None:
    """Add the remedy to the error's message, if it is one that missing logits would cause."""
    if not (options.fused_loss and isinstance(error, AttributeError | TypeError | LookupError | ValueError)):
        return
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if _SYMPTOMS.search(said := str(error)) and "fused_loss" not in said and any(map(_names_logits, frames)):
        error.args = (f"{said}. {_REMEDY}",)


@contextmanager
def missing_logits_explained(options: Options) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain_missing_logits(error, options)
        raise


def _names_logits(frame: FrameType) -> bool:
    code, package = frame.f_code, frame.f_globals.get("__name__", "").split(".")[0]
    return package not in _LIBRARIES and "logits" in (*code.co_names, *code.co_varnames, *code.co_consts)
