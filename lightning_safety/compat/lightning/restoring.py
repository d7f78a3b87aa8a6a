"""Which checkpoint a ``fit`` is going to read. Lightning settles that before any hook, and tells it only afterwards."""

import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from lightning_safety.compat.lightning.namespaces import in_both


@dataclass(frozen=True)
class Choice:
    """The ``ckpt_path`` that the script has asked for, and the path that Lightning has made of it."""

    asked: str | None
    path: str | None


_choices: WeakKeyDictionary[Trainer, Choice] = WeakKeyDictionary()


def take_choice(trainer: Trainer) -> Choice | None:
    """Only the first call in each ``fit`` gets it."""
    return _choices.pop(trainer, None)


def resolve_last(trainer: Trainer) -> Any:
    """The path that ``ckpt_path="last"`` stands for, or None."""
    return trainer._checkpoint_connector._parse_ckpt_path(trainer.state.fn, "last", True, True)  # type: ignore[arg-type]


def restoration(trainer: Trainer) -> tuple[Any, str]:
    """The method that reads the checkpoint. Its first argument is the path, or None."""
    return trainer._checkpoint_connector, "_restore_modules_and_callbacks"


def _note_choices(stock: Any) -> None:
    select = stock._select_ckpt_path

    def select_and_note(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        path = select(connector, state_fn, ckpt_path, *args, **kwargs)
        _choices.pop(connector.trainer, None)
        if state_fn == TrainerFn.FITTING:
            asked = ckpt_path or (path if connector._user_managed else None)
            _choices[connector.trainer] = Choice(*(os.fspath(each) if each else None for each in (asked, path)))
        return path

    stock._select_ckpt_path = select_and_note


in_both(_CheckpointConnector, _note_choices)
