"""The command line. Each command imports its work when it runs, so that none waits for another's libraries."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import NoReturn

PROGRAM = "lightning-safety"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its status: 0, 1 for that command's "no", or 2 for a wrong call or bad input."""
    parser = _OneLineParser(prog=PROGRAM, description="Tools for before and after a fine-tuning run.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, declare) in COMMANDS.items():
        declare(commands.add_parser(name, help=summary, description=summary))
    try:
        options = parser.parse_args(arguments)
    except SystemExit as stop:  # how argparse ends after --help or a wrong call
        return int(stop.code or 0)
    try:
        return options.run(options)
    except (OSError, ValueError) as error:
        return _complain(error, status=2)


def _complain(reason: object, status: int) -> int:
    """Say why on one line. Paths and library messages may hold anything, so control codes are spelled out."""
    line = " ".join(str(reason).split())
    print(f"{PROGRAM}: {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in line)}", file=sys.stderr)
    return status


class _OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(_complain(f"{message}. See '{self.prog} --help'.", status=2))


# Each command has a summary, and a function that declares its arguments and sets ``run`` to what returns its status.
COMMANDS: dict[str, tuple[str, Callable[[ArgumentParser], None]]] = {}
