"""Waits for a rank that must not make a collective call. The timeout of the launch bounds them."""

import os
import time
from pathlib import Path


def until(condition):
    while not condition():
        time.sleep(0.02)


def for_all_ranks(place):
    """A barrier that needs no process group, and has none of its timeouts. A launch can use each ``place`` once."""
    shared = Path.cwd().parent  # each rank works in a folder of its own, and these lie side by side
    (shared / f"{place}.{os.environ['RANK']}").touch()
    until(lambda: len(list(shared.glob(f"{place}.*"))) == int(os.environ["WORLD_SIZE"]))
