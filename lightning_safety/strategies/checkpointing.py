"""The strategy's part for loading, saving and resuming."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_safety.checkpoint import finite
from lightning_safety.checkpoint.base.exclusion import FrozenBase
from lightning_safety.checkpoint.contents import OPTIMIZERS, WEIGHTS, Contents, digests, rank_file, take_apart
from lightning_safety.checkpoint.hf.models import MODELS, canonical_names, describe_models
from lightning_safety.checkpoint.hf.stored import set_aside, stream_in
from lightning_safety.checkpoint.hyperparameters import without_unsavable
from lightning_safety.checkpoint.interop.foreign import is_foreign, read_foreign
from lightning_safety.checkpoint.interop.last import last_in
from lightning_safety.checkpoint.load import some
from lightning_safety.checkpoint.optimizer import set_optimizer_state
from lightning_safety.checkpoint.restore import read_checkpoint
from lightning_safety.checkpoint.save import Saver
from lightning_safety.checkpoint.storage.drafts import is_unfinished, sweep
from lightning_safety.checkpoint.storage.latest import finished_requeue, require_same_checkpoint
from lightning_safety.checkpoint.storage.paths import AnyPath, is_inside, is_taken, locate
from lightning_safety.checkpoint.stray_pickles import warn_when_pickled
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.checkpoints import before_restore, end_of_training, is_for_requeue, supersedes
from lightning_safety.compat.lightning.namespaces import either, matching
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.topology import Topology
from lightning_safety.strategies import foreign
from lightning_safety.strategies.resume import Position, ResumeState
from lightning_safety.strategies.retention import carry_on_from, try_folders

log = logging.getLogger(__name__)

POSITION, METRICS = "fsdp2_safe_position", "fsdp2_safe_metrics"
PathLike = str | os.PathLike[str]


class Checkpoints:
    """A checkpoint is a folder, to which every rank writes its own shards. ``checkpoint_io`` plays no part.

    This outlives a run, since a checkpoint can be saved after one, and is looked for before the next is set up.
    """

    def __init__(self, in_background: bool, excludes_base: bool = True) -> None:
        self.in_background, self._base = in_background, FrozenBase() if excludes_base else None
        self.saver: Saver | None = None
        self._is_training = self._has_named_unsavable = False
        self._resume_state: ResumeState | None = None
        self._found_as_last: AnyPath | None = None
        self._search_failure: OSError | None = None
        self._loaded_from: AnyPath | None = None
        self._non_finite_by_design: set[str] | None = None

    @property
    def _module(self) -> LightningModule:
        return self._trainer.lightning_module

    # The course of a run

    def start_run(self, trainer: Trainer, topology: Topology, timeout: timedelta) -> None:
        self._trainer, self._topology = trainer, topology
        self._hosts = HostGroup(timeout, "checkpoint")
        self._raise_search_failure()
        self.saver = Saver(self._hosts, HostGroup(timeout, "background") if self.in_background else self._hosts)
        if trainer.state.fn == TrainerFn.FITTING:
            self._resume_state = ResumeState(trainer, topology.data_size)
        before_restore(trainer, self._agree_on_checkpoint)

    @contextmanager
    def pretrained_weights_follow(self, device: torch.device) -> Iterator[None]:
        """Goes around the sharding: the weights of ``from_pretrained`` are read once each rank knows its part."""
        reads = set_aside(self._module)
        yield
        self._hosts.each(lambda: stream_in(self._module, reads, device))
        warn_when_pickled(self._module)

    def start_training(self, undo: ExitStack) -> None:
        assert self._resume_state is not None
        try_folders(self._trainer, self._hosts)
        self._non_finite_by_design = finite.by_design(self._module)
        if self._base is not None and self._trainer.checkpoint_callbacks:
            for line in self._base.prepare(self._module, self._hosts):
                rank_zero_info(f"fsdp2_safe  {line}")
        self._is_training = True
        self._resume_state.start()
        undo.enter_context(intercepted(*end_of_training(self._trainer), self._before_last_hooks))

    def _before_last_hooks(self, call_hooks: Callable[[], None]) -> None:
        """After them it would be too late to meet, since rank 0 alone may take any time there, as for an upload."""
        assert self.saver is not None
        self.saver.meet()
        call_hooks()

    def raise_failed_save(self) -> None:
        assert self.saver is not None
        self.saver.check()

    def end_training(self) -> None:
        assert self.saver is not None
        self._is_training = False
        self.saver.finish()

    def end_run(self) -> None:
        """However the run ends, a save that is under way gets to finish."""
        self._is_training, self._found_as_last = False, None
        if self._resume_state is not None:
            self._resume_state.stop()
        if self.saver is not None:
            try:
                self.saver.finish()
            except Exception as error:  # a run that ends well has raised it by now; this one has an error of its own
                log.error(f"The last background save did not finish: {error}")

    # Saving

    def save(self, checkpoint: dict[str, Any], filepath: PathLike, in_foreground: bool) -> None:
        assert self.saver is not None
        path = self._path(filepath)
        resumable = self._check_finite(checkpoint, path) and OPTIMIZERS in checkpoint
        if resumable and self._resume_state is not None:
            metrics = dict(self._trainer.callback_metrics)  # for the schedulers and callbacks that watch one
            checkpoint = checkpoint | {POSITION: dict(vars(self._resume_state.position())), METRICS: metrics}
        checkpoint, left_out = without_unsavable(checkpoint)
        if left_out and not self._has_named_unsavable:
            self._has_named_unsavable = True
            rank_zero_info(
                f"fsdp2_safe  checkpoints leave out hyperparameters that are modules or do not pickle: {some(left_out)}"
            )
        contents = Contents({}, {}, checkpoint.get("global_step", 0), resumable, self._topology.model_parallel_size)
        rank, of_rank_zero = self._topology.rank, self._hosts.first(lambda: digests(checkpoint))

        def collect() -> None:
            contents.tensors, contents.files[rank_file(rank)] = take_apart(checkpoint, rank, of_rank_zero)
            if rank == 0:
                contents.files[MODELS] = json.dumps(self._describe_models()).encode()

        with self._hosts.fail_together():
            collect()
        if self._base is not None:
            self._base.leave_out(contents, self._module, self._hosts)
        goes_on = self._is_training and not (in_foreground or is_for_requeue(path))
        self.saver.save(path, contents, background=self.in_background and goes_on)
        if resumable and self._loaded_from is not None and supersedes(path, self._loaded_from):
            self.saver.remove(self._loaded_from)  # Lightning would keep one for each time that the job was requeued

    def _check_finite(self, checkpoint: Mapping[str, Any], path: AnyPath) -> bool:
        """Raise on all ranks rather than let NaN take a good checkpoint's place, or be the reason that one is removed.

        After the run, it may be saved under a new name, to be looked into.
        """
        assert self.saver is not None
        trainer, optimizers = self._trainer, checkpoint.get(OPTIMIZERS, [])

        def look() -> list[str]:
            weights = finite.non_finite_weights(self._module, checkpoint.get(WEIGHTS, {}))
            if (excused := self._non_finite_by_design) is None:  # no step has been taken
                excused = finite.by_design(self._module)
            findings = [finding for finding in weights if finding not in excused]
            findings += finite.non_finite_moments(optimizers)
            if self._is_training and not _has_taken_last_step(trainer):  # a schedule need not be defined beyond it
                findings += finite.non_finite_rates(optimizers)
            return [some(findings)] if findings else []

        with self._hosts.fail_together():
            own = look()
        if not self._hosts.any([bool(own)])[0]:
            return True
        found = [summary for of_rank in self._hosts.gather(own) for summary in of_rank]
        self.saver.wait()
        if self._is_training or self._hosts.first(lambda: is_taken(path)):
            raise finite.NonFiniteError(
                f"The checkpoint {path} was not saved, because at step {trainer.global_step} {found[0]}. Earlier "
                'checkpoints are intact. Check the learning rate and the loss, and resume with ckpt_path="last".'
            )
        rank_zero_warn(f'In the checkpoint {path}, {found[0]}. ckpt_path="last" will pass over it.')
        return False

    def may_remove(self, filepath: PathLike, folder: PathLike) -> bool:
        """Only what lies in the callback's folder, and not the checkpoint that the user named to resume from.

        Lightning keeps to that on a disk alone. It also spares one that "last" chose, which would stay for good.
        """
        path, resumed = self._path(filepath), self._trainer.ckpt_path
        is_named = resumed is not None and path == self._path(resumed) and path != self._found_as_last
        return not is_named and is_inside(path, locate(folder))

    def remove(self, filepath: PathLike) -> None:
        if self.saver is not None:
            self.saver.remove(self._path(filepath))

    def link(self, filepath: PathLike, to: PathLike) -> None:
        assert self.saver is not None
        if (path := self._path(filepath)) != (target := self._path(to)):
            self.saver.link(path, target)

    def has(self, filepath: PathLike) -> bool:
        assert self.saver is not None
        return self.saver.has(self._path(filepath))

    def _path(self, filepath: PathLike) -> AnyPath:
        return locate(filepath)

    def _describe_models(self) -> list[dict[str, Any]]:
        return describe_models(self._module)

    # Resuming

    def find_last(self, folders: Mapping[str, str], by_name: Callable[[], set[str]]) -> set[str]:
        """What ``ckpt_path="last"`` means. A kill may have come before ``last.ckpt`` caught up with it.

        Where there is no resumable checkpoint of ours, it is what Lightning finds ``by_name``.
        """
        with self._searching():
            self._found_as_last, passed_over = last_in(folders)
            warn_of(passed_over)
            if self._found_as_last is not None:
                return {str(self._found_as_last)}
            return {name for name in by_name() if not is_unfinished(self._path(name))}
        return set()

    def find_requeue(self, highest: str) -> str | None:
        with self._searching():
            return str(finished_requeue(self._path(highest)) or "") or None
        return None

    @contextmanager
    def _searching(self) -> Iterator[None]:
        """The ranks are not yet connected, and would wait for one that raised now."""
        try:
            yield
        except OSError as error:
            self._search_failure = error

    def _raise_search_failure(self) -> None:
        failure, self._search_failure = self._search_failure, None
        with self._hosts.fail_together():
            if failure is not None:
                raise OSError(
                    f"Could not look for the checkpoint to resume from: {failure}. Check that all nodes can reach and "
                    "read the place where checkpoints are kept."
                ) from failure

    def _agree_on_checkpoint(self, filepath: PathLike | None) -> None:
        require_same_checkpoint(self._path(filepath) if filepath else None, self._hosts)

    def load(self, filepath: PathLike) -> dict[str, Any]:
        assert self.saver is not None
        module, path = self._module, self._path(filepath)
        is_fitting = self._trainer.state.fn == TrainerFn.FITTING
        self.saver.wait()
        # on_load_checkpoint may yet rename or add weights. Then the names are compared after it.
        strict = module.strict_loading and not matching(module, is_overridden)("on_load_checkpoint", module)
        leave_out = () if is_fitting else (OPTIMIZERS,)
        if self._hosts.first(lambda: is_foreign(path)):
            self._loaded_from = None
            return foreign.with_our_loss_scale(read_foreign(path, module.state_dict(), self._hosts, strict, leave_out))
        checkpoint = read_checkpoint(path, module, self._hosts, self._topology, strict, leave_out)
        if is_fitting:
            self._hosts.first(lambda: sweep(path.parent))
        self._loaded_from = path
        return checkpoint

    def resume(self, checkpoint: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> None:
        """Restore the optimizers, and the position in the data."""
        require_same_count(checkpoint, optimizers)
        self._restore_finetuning(optimizers)
        if self._loaded_from is None:
            foreign.resume(checkpoint, self._trainer, self._resume_state)
            return
        for optimizer, state in zip(optimizers, checkpoint[OPTIMIZERS], strict=True):
            set_optimizer_state(optimizer, self._module, state)
        # Lightning has no hook for the loops. It has restored them by now, and comes here only to resume a fit.
        if self._resume_state is not None and POSITION in checkpoint:
            self._resume_state.resume(Position(**checkpoint[POSITION]), checkpoint[METRICS])
            carry_on_from(self._trainer, self._loaded_from, self._hosts)

    def _restore_finetuning(self, optimizers: Sequence[Optimizer]) -> None:
        """These callbacks put their groups back in ``on_fit_start``, which here comes before they have their state."""
        trainer, configured = self._trainer, [len(optimizer.param_groups) for optimizer in optimizers]
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, either(BaseFinetuning)):
                matching(callback, BaseFinetuning).on_fit_start(callback, trainer, self._module)
        for optimizer, count in zip(optimizers, configured, strict=True):
            for parameter in (parameter for group in optimizer.param_groups[count:] for parameter in group["params"]):
                parameter.requires_grad_(True)  # their ``setup`` has frozen it again


def require_same_count(checkpoint: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> None:
    if len(optimizers) != len(checkpoint[OPTIMIZERS]):
        raise ValueError(
            f"The checkpoint has {len(checkpoint[OPTIMIZERS])} optimizers, and configure_optimizers gives "
            f"{len(optimizers)}. Configure them as they were when it was saved."
        )


def warn_of(passed_over: Sequence[str]) -> None:
    for fault in passed_over:
        rank_zero_warn(f'ckpt_path="last" passes over a checkpoint that it cannot read. {fault}')


def with_ties_once(module: LightningModule) -> dict[str, Any]:
    """The module's state, with one tensor under all the names of a tied weight, so that it is stored once."""
    state, first = module.state_dict(), canonical_names(module)
    return {name: state.get(first.get(name, name), value) for name, value in state.items()}


def _has_taken_last_step(trainer: Trainer) -> bool:
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_last_epoch or trainer.global_step == trainer.max_steps
