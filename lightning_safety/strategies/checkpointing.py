"""The strategy's side of loading, saving and resuming."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.checkpoint import finite
from lightning_safety.checkpoint.contents import OPTIMIZERS, WEIGHTS, Contents, digests, rank_file, take_apart
from lightning_safety.checkpoint.hf.models import MODELS, canonical_names, describe_models
from lightning_safety.checkpoint.hf.pretrained import streaming
from lightning_safety.checkpoint.hf.stored import CPU, set_aside, stream_in
from lightning_safety.checkpoint.hyperparameters import without_unsavable
from lightning_safety.checkpoint.load import read_checkpoint, read_single_file, set_weights, some
from lightning_safety.checkpoint.optimizer import optimizer_state, set_optimizer_state
from lightning_safety.checkpoint.save import Saver
from lightning_safety.checkpoint.storage import folder
from lightning_safety.checkpoint.storage.latest import newest, require_same_checkpoint
from lightning_safety.checkpoint.storage.trial import try_folder
from lightning_safety.checkpoint.stray_pickles import warn_when_pickled
from lightning_safety.compat.lightning.checkpoints import (
    before_restore,
    carry_on_from,
    is_for_requeue,
    model_checkpoints,
    route_through,
)
from lightning_safety.distributed.host_group import checkpoint_hosts
from lightning_safety.strategies.ranks import MeshStrategy
from lightning_safety.strategies.resume import Bookmark, Position

log = logging.getLogger(__name__)

POSITION, METRICS = "fsdp2_safe_position", "fsdp2_safe_metrics"
PathLike = str | os.PathLike[str]


class CheckpointingStrategy(MeshStrategy):
    """A checkpoint is a folder, to which every rank writes its own shards. ``checkpoint_io`` plays no part."""

    _async_checkpoint = False
    _is_training = False
    _has_named_unsavable = False
    _saver: Saver | None = None
    _bookmark: Bookmark | None = None
    _found_as_last: Path | None = None
    _loaded_from: Path | None = None
    _non_finite_by_design: set[str] | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._hosts = checkpoint_hosts("checkpoint", self._timeout)
        self._saver = Saver(
            self._hosts, checkpoint_hosts("background", self._timeout) if self._async_checkpoint else self._hosts
        )
        if (trainer := self._module.trainer).state.fn == TrainerFn.FITTING:
            self._bookmark = Bookmark(trainer, self._topology.data_size)
        before_restore(trainer, self._agree_on_checkpoint)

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
        self._hosts.each(lambda: stream_in(module, reads, CPU if self._options.cpu_offload else self.root_device))
        warn_when_pickled(module)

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
        path = self._checkpoint_path(filepath)
        resumable = self._check_finite(checkpoint, path) and OPTIMIZERS in checkpoint
        if resumable and self._bookmark is not None:
            metrics = dict(self._module.trainer.callback_metrics)  # for the schedulers and callbacks that watch one
            checkpoint = checkpoint | {POSITION: dict(vars(self._bookmark.position())), METRICS: metrics}
        checkpoint, left_out = without_unsavable(checkpoint)
        if left_out and not self._has_named_unsavable:
            self._has_named_unsavable = True
            rank_zero_info(
                f"fsdp2_safe  checkpoints leave out hyperparameters that are modules or do not pickle: {some(left_out)}"
            )
        contents = Contents({}, {}, checkpoint.get("global_step", 0), resumable, self._topology.model_parallel_size)
        rank, of_rank_zero = self.global_rank, self._hosts.first(lambda: digests(checkpoint))

        def collect() -> None:
            contents.tensors, contents.files[rank_file(rank)] = take_apart(checkpoint, rank, of_rank_zero)
            if self.is_global_zero:
                contents.files[MODELS] = json.dumps(self._describe_models()).encode()

        self._hosts.each(collect)
        is_stopping = self._module.trainer.should_stop or self.precision_plugin.saves_in_foreground
        goes_on = self._is_training and not (is_stopping or is_for_requeue(path))
        self._saver.save(path, contents, background=self._async_checkpoint and goes_on)
        if (earlier := self._loaded_from) and earlier != path and is_for_requeue(earlier) and is_for_requeue(path):
            self._saver.remove(earlier)  # Lightning would keep one for each time that the job was requeued

    def _check_finite(self, checkpoint: Mapping[str, Any], path: Path) -> bool:
        """Raise on all ranks rather than let NaN take a good checkpoint's place, or be the reason that one is removed.

        After the run, it may be saved under a new name, to be looked into.
        """
        assert self._saver is not None
        trainer, optimizers = self._module.trainer, checkpoint.get(OPTIMIZERS, [])

        def look() -> list[str]:
            weights = finite.non_finite_weights(self._module, checkpoint.get(WEIGHTS, {}))
            if (excused := self._non_finite_by_design) is None:  # no step has been taken
                excused = finite.by_design(self._module)
            findings = [finding for finding in weights if finding not in excused]
            findings += finite.non_finite_moments(optimizers)
            if self._is_training and not _has_taken_last_step(trainer):  # a schedule need not be defined beyond it
                findings += finite.non_finite_rates(optimizers)
            return [some(findings)] if findings else []

        if not (found := [summary for of_rank in self._hosts.each(look) for summary in of_rank]):
            return True
        self._saver.wait()
        if self._is_training or self._hosts.first(lambda: os.path.lexists(path)):
            raise finite.NonFiniteError(
                f"The checkpoint {path} was not saved, because at step {trainer.global_step} {found[0]}. Earlier "
                'checkpoints are intact. Check the learning rate and the loss, and resume with ckpt_path="last".'
            )
        rank_zero_warn(f'In the checkpoint {path}, {found[0]}. ckpt_path="last" will pass over it.')
        return False

    def _try_folders(self) -> None:
        trainer = self._module.trainer
        for keeper in model_checkpoints(trainer):
            if keeper.dirpath and (keeper.save_top_k or keeper.save_last) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                links = keeper.save_last == "link" and keeper.save_top_k != 0
                try_folder(self._checkpoint_path(keeper.dirpath), self._hosts, links)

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

    def _newest_checkpoint(self, *parents: PathLike) -> Path | None:
        """What ``ckpt_path="last"`` means. A kill may have come before ``last.ckpt`` caught up with it."""
        self._found_as_last, passed_over = newest(map(self._checkpoint_path, parents))
        for fault in passed_over:
            rank_zero_warn(f'ckpt_path="last" passes over a checkpoint that it cannot read. {fault}')
        return self._found_as_last

    def _was_found_as_last(self, filepath: PathLike) -> bool:
        return self._checkpoint_path(filepath) == self._found_as_last

    def _agree_on_checkpoint(self, filepath: PathLike | None) -> None:
        require_same_checkpoint(self._checkpoint_path(filepath) if filepath else None, self._hosts)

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
        if self._hosts.first(path.is_file):
            return read_single_file(path, self._hosts)
        # on_load_checkpoint may yet rename or add weights. Then the names are compared after it.
        strict = module.strict_loading and not is_overridden("on_load_checkpoint", module)
        leave_out = () if is_fitting else (OPTIMIZERS,)
        checkpoint = read_checkpoint(path, module.state_dict(), self._hosts, self._topology, strict, leave_out)
        if is_fitting:
            self._hosts.first(lambda: folder.sweep(path.parent))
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
        if self._bookmark is not None and self._loaded_from is not None and POSITION in checkpoint:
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
        self._try_folders()
        self._non_finite_by_design = finite.by_design(self._module)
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
        self._is_training, self._found_as_last = False, None
        if self._bookmark is not None:
            self._bookmark.stop()
        if self._saver is not None:
            try:
                self._saver.finish()
            except Exception as error:  # a run that ends well has raised it by now; this one has an error of its own
                log.error(f"The last background save did not finish: {error}")


def _has_taken_last_step(trainer: Trainer) -> bool:
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_last_epoch or trainer.global_step == trainer.max_steps


route_through(CheckpointingStrategy)
