"""Lightning's ``callbacks_factory`` entry point, which every Trainer imports whether or not it wants the package.

It lies outside ``lightning_safety``, since importing any module in there imports them all.
"""

import os


def callbacks() -> list:
    if os.environ.get("LIGHTNING_SAFETY", "") in ("", "0"):
        return []
    from lightning_safety.integrations import autoload

    return autoload.callbacks()
