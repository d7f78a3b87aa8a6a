"""What Lightning does not tell a ``callbacks_factory`` entry point."""

import inspect

from lightning.pytorch import Callback
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector

from lightning_safety.compat.lightning.namespaces import either


def callbacks_of_trainer_being_built() -> list[Callback]:
    """The callbacks that the Trainer further up the stack has so far; none if no Trainer is being built.

    Lightning calls a factory without arguments, and rejects a doubled stateful callback as soon as the factory
    returns, so no hook comes early enough to look at the list.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_init = frame.f_code.co_name == _CallbackConnector.on_trainer_init.__name__
        if is_init and isinstance(frame.f_locals.get("self"), either(_CallbackConnector)):
            return frame.f_locals["self"].trainer.callbacks
        frame = frame.f_back
    return []
