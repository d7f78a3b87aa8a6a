"""The strategy's side of loading, saving and resuming."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.checkpoint import folder
from lightning_safety.checkpoint.contents import WEIGHTS, Contents, rank_file, take_apart
from lightning_safety.checkpoint.hyperparameters import without_unsavable
from lightning_safety.checkpoint.load import read_checkpoint, read_single_file, set_weights, some
from lightning_safety.checkpoint.models import MODELS, canonical_names, describe_models
from lightning_safety.checkpoint.optimizer import optimizer_state, set_optimizer_state
from lightning_safety.checkpoint.pretrained import streaming
from lightning_safety.checkpoint.save import Saver
from lightning_safety.checkpoint.stored import CPU, set_aside, stream_in
from lightning_safety.checkpoint.team import Team
from lightning_safety.compat.lightning_checkpoints import carry_on_from, is_for_requeue, route_through
from lightning_safety.strategies.ranks import MeshStrategy
from lightning_safety.strategies.resume import Bookmark, Position

log = logging.getLogger(__name__)

OPTIMIZERS, POSITION, METRICS = "optimizer_states", "fsdp2_safe_position", "fsdp2_safe_metrics"
PathLike = str | os.PathLike[str]


class CheckpointingStrategy(MeshStrategy):
    """A checkpoint is a folder, to which every rank writes its own shards. ``checkpoint_io`` plays no part."""

    _async_checkpoint = False
    _is_training = False
    _has_named_unsavable = False
    _saver: Saver | None = None
    _bookmark: Bookmark | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._team = Team("checkpoint", self._timeout)
        self._saver = Saver(self._team, Team("background", self._timeout) if self._async_checkpoint else self._team)
        if (trainer := self._module.trainer).state.fn == TrainerFn.FITTING:
            self._bookmark = Bookmark(trainer, self._topology.data_size)

    # Pretrained weights

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with streaming():
            yield

    @contextmanager
    def _weights_to_follow(self, module: LightningModule) -> Iterator[None]:
        """Goes around the sharding: the weights of ``from_pretrained`` are read once each rank knows its part."""
        reads = set_aside(module)
        yield
        self._team.each(lambda: stream_in(module, reads, CPU if self._options.cpu_offload else self.root_device))

    # Saving

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state, first = self._module.state_dict(), canonical_names(self._module)
        return {name: state.get(first.get(name, name), value) for name, value in state.items()}  # ties are stored once

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state(getattr(optimizer, "optimizer", optimizer), self._module)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        assert self._saver is not None
        if storage_options is not None:
            raise TypeError("fsdp2_safe takes no storage_options. Leave them out.")
        path, resumable = self._checkpoint_path(filepath), OPTIMIZERS in checkpoint
        if resumable and self._bookmark is not None:
            metrics = dict(self._module.trainer.callback_metrics)  # for the schedulers and callbacks that watch one
            checkpoint = checkpoint | {POSITION: dict(vars(self._bookmark.position())), METRICS: metrics}
        checkpoint, left_out = without_unsavable(checkpoint)
        if left_out and not self._has_named_unsavable:
            self._has_named_unsavable = True
            rank_zero_info(
                f"fsdp2_safe  checkpoints leave out hyperparameters that are modules or do not pickle: {some(left_out)}"
            )
        contents = Contents({}, {}, checkpoint.get("global_step", 0), resumable, self._topology.peers)

        def collect() -> None:
            contents.tensors, contents.files[rank_file(self.global_rank)] = take_apart(checkpoint)
            if self.is_global_zero:
                contents.files[MODELS] = json.dumps(self._describe_models()).encode()

        self._team.each(collect)
        goes_on = self._is_training and not (self._module.trainer.should_stop or is_for_requeue(path))
        self._saver.save(path, contents, background=self._async_checkpoint and goes_on)

    @override
    def remove_checkpoint(self, filepath: PathLike) -> None:
        if self._saver is not None:
            self._saver.remove(self._checkpoint_path(filepath))

    def _link_checkpoint(self, filepath: PathLike, to: PathLike) -> None:
        assert self._saver is not None
        if (path := self._checkpoint_path(filepath)) != (target := self._checkpoint_path(to)):
            self._saver.link(path, target)

    def _is_being_saved(self, filepath: PathLike) -> bool:
        return self._saver is not None and self._checkpoint_path(filepath) in self._saver.under_way

    def _checkpoint_path(self, filepath: PathLike) -> Path:
        if "://" in os.fspath(filepath):
            raise ValueError(
                f"{filepath} is a URL, and an atomic save needs a file system's renames. Use a folder that all nodes "
                "share, and copy finished checkpoints from there."
            )
        return Path(filepath).expanduser().absolute()

    def _describe_models(self) -> list[dict[str, Any]]:
        return describe_models(self._module)

    # Resuming

    def _newest_checkpoint(self, parent: PathLike) -> Path | None:
        """What ``ckpt_path="last"`` means. A kill may have come before ``last.ckpt`` caught up with it."""
        return max(folder.newest(self._checkpoint_path(parent)), key=Path.is_symlink, default=None)

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        assert self._saver is not None
        module, path = self._module, self._checkpoint_path(checkpoint_path)
        is_fitting = module.trainer.state.fn == TrainerFn.FITTING
        self._saver.wait()
        if self._team.first(path.is_file):
            return read_single_file(path, self._team)
        # on_load_checkpoint may yet rename or add weights. Then the names are compared after it.
        strict = module.strict_loading and not is_overridden("on_load_checkpoint", module)
        leave_out = () if is_fitting else (OPTIMIZERS,)
        checkpoint = read_checkpoint(path, module.state_dict(), self._team, self._topology, strict, leave_out)
        if is_fitting:
            self._team.first(lambda: folder.sweep(path.parent))
        self._loaded_from = path
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        set_weights(self._module, checkpoint[WEIGHTS], strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if len(self.optimizers) != len(checkpoint[OPTIMIZERS]):
            raise ValueError(
                f"The checkpoint has {len(checkpoint[OPTIMIZERS])} optimizers, and configure_optimizers gives "
                f"{len(self.optimizers)}. Configure them as they were when it was saved."
            )
        self._restore_finetuning()
        for optimizer, state in zip(self.optimizers, checkpoint[OPTIMIZERS], strict=True):
            set_optimizer_state(optimizer, self._module, state)
        # Lightning has no hook for the loops. It has restored them by now, and comes here only to resume a fit.
        if self._bookmark is not None and POSITION in checkpoint:
            self._bookmark.resume(Position(**checkpoint[POSITION]), checkpoint[METRICS])
            carry_on_from(self._module.trainer, self._loaded_from)

    def _restore_finetuning(self) -> None:
        """These callbacks put their groups back in ``on_fit_start``, which here comes before they have their state."""
        trainer, configured = self._module.trainer, [len(optimizer.param_groups) for optimizer in self.optimizers]
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, BaseFinetuning):
                BaseFinetuning.on_fit_start(callback, trainer, self._module)
        for optimizer, count in zip(self.optimizers, configured, strict=True):
            for parameter in (parameter for group in optimizer.param_groups[count:] for parameter in group["params"]):
                parameter.requires_grad_(True)  # their ``setup`` has frozen it again

    # The course of a fit

    @override
    def on_train_start(self) -> None:
        assert self._bookmark is not None
        self._is_training = True
        self._bookmark.start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._saver is not None
        self._saver.check()

    @override
    def on_train_end(self) -> None:
        assert self._saver is not None
        self._is_training = False
        self._saver.finish()

    def _end_run(self) -> None:
        """However the run ends, a save that is under way gets to finish."""
        self._is_training = False
        if self._bookmark is not None:
            self._bookmark.stop()
        if self._saver is not None:
            try:
                self._saver.finish()
            except Exception as error:  # a run that ends well has raised it by now; this one has an error of its own
                log.error(f"The last background save did not finish: {error}")


route_through(CheckpointingStrategy)
