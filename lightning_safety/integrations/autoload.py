"""What Lightning's ``callbacks_factory`` entry point gives: the way into a script that cannot be edited."""

import os

from lightning.pytorch import Callback

from lightning_safety.callbacks import safety_callbacks
from lightning_safety.compat.lightning.entry_points import callbacks_of_trainer_being_built

SWITCH = "LIGHTNING_SAFETY"


def callbacks() -> list[Callback]:
    """With ``LIGHTNING_SAFETY=1``, those of our callbacks that the new Trainer was not given. Otherwise none."""
    setting = os.environ.get(SWITCH, "")
    if setting in ("", "0"):
        return []
    if setting != "1":
        raise ValueError(f"{SWITCH}={setting!r} is neither on nor off. Set it to 1 for the safety callbacks, or to 0.")
    given = callbacks_of_trainer_being_built()
    return [ours for ours in safety_callbacks() if not any(isinstance(theirs, type(ours)) for theirs in given)]
