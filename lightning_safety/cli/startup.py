"""How this interpreter was started."""

import sys
from pathlib import Path


def started_as_command() -> bool:
    """Whether the program is ``lightning-safety`` or ``python -m lightning_safety``, and not one that imports us."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name stands just before the arguments
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "lightning_safety"
    return Path(program).name in ("lightning-safety", "lightning-safety.exe")
