"""What NeMo 2 does to a Trainer behind Lightning's back. NeMo is never imported here."""

from typing import Any

from lightning.pytorch import Trainer


def is_automodel(module: object) -> bool:
    return any(kind.__name__ == "HFAutoModelForCausalLM" for kind in type(module).__mro__)


def given_arguments(built: object) -> dict[str, Any]:
    """The arguments that a ``nemo_run.Config`` holds, or that one of NeMo's objects remembers being built with."""
    return getattr(getattr(built, "__io__", built), "__arguments__", {})


def undo_peft_takeover(trainer: Trainer) -> None:
    """Give optimizer set-up and resuming back to Lightning.

    NeMo's PEFT callback switches both off in its ``setup``, to redo them at the first epoch from an ``hf_adapter``
    folder. Without that folder it starts from step 0, and says nothing. An automodel has its adapters as soon as
    ``configure_model`` returns, so Lightning's own order is right.
    """
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if getattr(callback, "automodel_setup_optimizers", None) is not None:
            callback.automodel_setup_optimizers = None
            del trainer.strategy.setup_optimizers
            del trainer._checkpoint_connector.restore_model
            del trainer._checkpoint_connector.restore_training_state
            trainer.strategy._checkpoint_io = None
