"""``python -m lightning_safety``."""

import sys

from lightning_safety.cli import main

if __name__ == "__main__":
    sys.exit(main())
