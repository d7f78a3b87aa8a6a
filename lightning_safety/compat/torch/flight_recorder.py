"""torch's flight recorder, which keeps each rank's last collectives and how far its GPU has got with them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch._C import _distributed_c10d as c10d

# Each setting's names, the present one first. torch warns of the other, which is all that version 2.7 knows.
_OURS = 0 if hasattr(c10d, "_dump_fr_trace") else -1
# Not TORCH_NCCL_ENABLE_TIMING, whose events can keep collectives from overlapping with compute (pytorch#143890).
_DEFAULTS = {
    ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"): "2000",
    ("TORCH_NCCL_DUMP_ON_TIMEOUT",): "1",
}
_DUMP_FILE = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_NCCL_PREFIX = "nccl_trace_rank_"


def turn_on() -> None:
    """For the process groups that are yet to be made. What the user has set stays."""
    for names, value in _DEFAULTS.items():
        if not os.environ.keys() & names:
            os.environ[names[_OURS]] = value


@contextmanager
def dumping_into(folder: Path) -> Iterator[None]:
    """Where NCCL dumps at its own timeout, unless the user has chosen a place."""
    if os.environ.keys() & _DUMP_FILE:
        yield
        return
    os.environ[_DUMP_FILE[_OURS]] = str(folder / _NCCL_PREFIX)
    try:
        yield
    finally:
        os.environ.pop(_DUMP_FILE[_OURS], None)


def dump(folder: Path, rank: int) -> None:
    """Write what each backend has recorded. This asks CUDA about events, so it is for a rank that is about to exit."""
    for prefix, name in ((_NCCL_PREFIX, "_dump_nccl_trace"), ("gloo_trace_rank_", "_dump_fr_trace")):
        if trace := getattr(c10d, name, None):
            (folder / f"{prefix}{rank}").write_bytes(trace(includeStackTraces=False))


def nccl_status() -> dict[str, dict[str, str]]:
    """The last collective that each group has queued, started and completed. It makes no call into CUDA."""
    trace = getattr(c10d, "_dump_nccl_trace_json", None)
    return json.loads(trace(includeCollectives=False)).get("pg_status") or {} if trace else {}
