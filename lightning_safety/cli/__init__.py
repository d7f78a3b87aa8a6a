"""The command line. Every import of the package runs this file, so it loads nothing until a command is run."""

import sys
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its status: 0, 1 for that command's "no", or 2 for a wrong call or bad input."""
    from lightning_safety.cli.commands import run_command

    return run_command(arguments)


def started_as_command() -> bool:
    """Whether the program is ``lightning-safety`` or ``python -m lightning_safety``, and not one that imports us."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name stands just before the arguments
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "lightning_safety"
    return Path(program).name in ("lightning-safety", "lightning-safety.exe")
