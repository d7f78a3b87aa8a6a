"""Keeping the checkpoints of a bad stretch from taking the place of good ones, under any strategy."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_safety.callbacks._shared.last_checkpoint import save_last
from lightning_safety.checkpoint.finite import NonFiniteError
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.checkpoints import REMOVAL, SAVES, bookkeeping, model_checkpoints


class Health(Enum):
    GOOD = auto()
    DOUBTFUL = auto()  # the loss is up, and may yet turn out to have diverged
    BAD = auto()


class SaveGuard:
    """Stands between the weights and every save.

    A ``ModelCheckpoint`` does not save bad weights. It saves doubtful ones, but what it had before stays on disk until
    the doubt is over. Any other save cannot be left out, so bad weights are healed first.
    """

    def __init__(
        self, trainer: Trainer, health: Callable[[], Health], heal: Callable[[], None], until_the_end: ExitStack
    ) -> None:
        self._trainer, self._health, self._heal = trainer, health, heal
        self._callbacks = [each for each in model_checkpoints(trainer) if each.save_top_k or each.save_last]
        self._before_doubt: dict[ModelCheckpoint, dict[str, Any]] = {}
        self._spared: list[str] = []
        self._doubtful: set[str] = set()
        self._saved_at, self._is_judged, self.is_owed = -1, False, False
        until_the_end.enter_context(intercepted(trainer, "save_checkpoint", self._save))
        for callback in self._callbacks:
            until_the_end.enter_context(intercepted(callback, REMOVAL, partial(self._remove, callback)))
            for name in SAVES:
                until_the_end.enter_context(intercepted(callback, name, self._save_unless_bad))

    def end_doubt(self) -> None:
        for path in self._spared:
            if not any(path in _files(bookkeeping(callback)) for callback in self._callbacks):
                self._trainer.strategy.remove_checkpoint(path)
        self._before_doubt, self._spared, self._doubtful = {}, [], set()

    def after_rollback(self, global_step: int, saves_next: bool) -> None:
        """The weights are those of that step again. Unless a stop ``saves_next``, make them what "last" means."""
        trainer, doubtful = self._trainer, sorted(self._doubtful)
        is_outdated = self._saved_at > global_step and any(callback.save_last for callback in self._callbacks)
        good = {path for books in self._before_doubt.values() for path in _files(books)}
        self._spared = []
        for callback, books in self._before_doubt.items():
            if callback.save_top_k != -1:  # whoever keeps all may want to look into these
                self._spared += sorted(_files(bookkeeping(callback)) - good)
            vars(callback).update(books | {"last_model_path": callback.last_model_path})
        with self._judged(), suppress(NonFiniteError):  # as for a learning rate that is still NaN
            for path in sorted(good.intersection(doubtful)):  # a name without the step in it
                trainer.save_checkpoint(path, weights_only=False)
            if (doubtful or self.is_owed or is_outdated) and not saves_next:
                rank_zero_info(f"Rollback has saved the restored weights as {save_last(trainer)}.")
        self.is_owed = False
        self.end_doubt()

    @contextmanager
    def _judged(self) -> Iterator[None]:
        before, self._is_judged = self._is_judged, True
        try:
            yield
        finally:
            self._is_judged = before

    def _save_unless_bad(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if (health := self._health()) is Health.BAD:
            if not self.is_owed:
                rank_zero_info(
                    f"Rollback holds back checkpoints from global step {self._trainer.global_step} on, for as long as "
                    "the weights are far worse than they were."
                )
            self.is_owed = True
            return
        if self.is_owed:
            rank_zero_info(
                f"Rollback lets checkpoints be saved again, from global step {self._trainer.global_step} on."
            )
        if health is Health.DOUBTFUL and not self._before_doubt:
            self._before_doubt = {callback: bookkeeping(callback) for callback in self._callbacks}
        with self._judged():
            save(*args, **kwargs)
        self.is_owed = False
        if health is Health.GOOD:
            self.end_doubt()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_judged and self._health() is Health.BAD:
            self._heal()
        save(filepath, *args, **kwargs)
        self._saved_at = self._trainer.global_step
        if self._before_doubt:
            self._doubtful.add(os.fspath(filepath))

    def _remove(self, callback: ModelCheckpoint, remove: Callable[..., None], trainer: Trainer, path: str) -> None:
        if callback in self._before_doubt and path in _files(self._before_doubt[callback]):
            self._spared.append(path)
        else:
            remove(trainer, path)


def _files(books: dict[str, Any]) -> set[str]:
    return {*books["best_k_models"], books["best_model_path"]} - {""}
