"""The command line."""

from lightning_safety.cli.commands import main

__all__ = ["main"]
