"""The stretch of time in which a sharded module can be called: a step, or one call from outside a step."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import Timer
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.parameters import NamedParameters
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.compat.torch.sharding.dtensor import repair_data
from lightning_safety.compat.torch.whole_tensors.methods import act_as_whole
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.distributed.collectives import with_true_gradient
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import draw_seed, seeded
from lightning_safety.distributed.steady_state import Routine
from lightning_safety.distributed.sync_check import (
    Message,
    Phase,
    RanksOutOfStep,
    Replies,
    checksum,
    routine_check,
    sync_check,
    urgent_check,
)
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import Plan
from lightning_safety.parallel.plan.structure import has_forward
from lightning_safety.parallel.runtime.documents.layout import PaddingReads
from lightning_safety.parallel.runtime.generation import require_same_arguments
from lightning_safety.parallel.runtime.gradients import Usage, hooked_anywhere, hooks_called, is_hooked
from lightning_safety.parallel.runtime.lockstep import WAITING, Lockstep, Tie
from lightning_safety.parallel.runtime.module_hooks import SplitViews
from lightning_safety.parallel.runtime.penalties import Penalties
from lightning_safety.parallel.runtime.root import Copies, Root
from lightning_safety.parallel.runtime.state import ForwardState, StepPhase
from lightning_safety.parallel.runtime.writes import WriteAudit, check_none_replaced, check_none_written
from lightning_safety.parallel.wrapping import Forward, wrap

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 10
_GATHERED = (StepPhase.FORWARD, StepPhase.CALL, StepPhase.FORWARD_DONE)
_LONELY_CALL = (
    "Rank %d has called the model outside a step, and is waiting for the other ranks to do the same. The weights are "
    "sharded, so the call cannot be made on one rank alone, as under `if trainer.is_global_zero`."
)
_LONELY_READ = (
    "Rank %d reads or indexes a sharded tensor, as in `p.grad.norm().item()`, which needs all ranks to do the same. "
    "Compute the number on every rank, and keep only its use under `if trainer.is_global_zero`."
)


class Runtime:
    """What the blocks' wrappers share with the session. It is made before the blocks are transformed."""

    def __init__(self, plan: Plan, mesh: Mesh, options: Options) -> None:
        self.states = {each.stack: ForwardState() for each in plan.stacks}
        self.lockstep = Lockstep(list(self.states), mesh)
        self.split_views = SplitViews(mesh, options)
        self.audit = WriteAudit()
        self.padding_reads = PaddingReads()


class Session:
    """Drives a parallelized module. One training step, on every rank::

    with session.step(session.agree(Phase.TRAINING, batch)):
        loss = module(batch)
        session.finish_forward()
        with session.backward(loss) as loss:
            loss.backward()

    A call from anywhere else, ``generate`` included, is a step of its own.
    """

    def __init__(self, root: Root, runtime: Runtime, mesh: Mesh, options: Options, summary: list[str]) -> None:
        self.mesh, self.options, self.summary, self.split_views = mesh, options, summary, runtime.split_views
        self._root, self._lockstep, self._audit = root, runtime.lockstep, runtime.audit
        blocks = [block for stack in runtime.states for block in stack.blocks.values()]
        self._units: list[Any] = [root, *(unit for block in blocks for unit in fsdp.units_in(block))]
        self._usage, self._penalties = Usage(self._units, mesh), Penalties(mesh, self._units[1:])
        self.phase = StepPhase.SHARDED
        self.named_parameters = NamedParameters(root.module)
        self.parameters: list[nn.Parameter] = []  # as the optimizer has them
        self._is_unhooked = False  # as the last ``finish_forward`` found the parameters of all ranks
        self.is_untouched = False  # likewise; see ``Message``
        self.padding_reads = runtime.padding_reads
        self._in_step = self._has_run_backward = False
        self._reached: list[nn.Module] | None = None  # by the side backward that is under way
        self._differentiated_twice: list[Any] = []
        repair_data(record for unit in self._units for record in fsdp.records(unit))
        act_as_whole(root.parameters(), partial(_before_gather, mesh, WeakMethod(self.wait_for_blocks)))
        for block in blocks:
            for unit in fsdp.units_in(block):
                fsdp.before_backward(unit, partial(self._reach, block))

        self.state_of = inside_blocks = {
            module: state
            for stack, state in runtime.states.items()
            for block in stack.blocks.values()
            for module in block.modules()
        }
        outside_blocks = {name: module for name, module in root.module.named_modules() if module not in inside_blocks}
        self._copies = Copies(outside_blocks)
        for module in outside_blocks.values():
            if has_forward(module) and next(module.parameters(), None) is not None:
                wrap(module, self._call)
        for model in find_models(root.module):
            if mesh.topology.model_parallel_size > 1 and model not in inside_blocks:
                wrap(model, self._with_true_gradients)
            if model.can_generate():
                wrap(model, self._generate, method="generate")

    def agree(self, phase: Phase, batch: object = None, out_of_batches: bool = False, when: str = "") -> int | None:
        """Make a sync check. Returns the seed that this rank shares with its model-parallel group, if it is in one."""
        topology = self.mesh.topology
        is_shared = topology.model_parallel_size > 1
        shared = (checksum(batch), draw_seed()) if is_shared else (0, 0)
        message = Message(phase, out_of_batches, batch is None and phase == Phase.TRAINING, *shared, payload=True)
        if phase != Phase.TRAINING:
            replies = sync_check(self.mesh, message, when)
        elif is_shared or message.skipping:
            replies = urgent_check(self.mesh, Routine.BATCH, message, when)
        else:
            routine_check(self.mesh, Routine.BATCH, message, False, when)
            return None
        return replies.highest.seed + topology.data_rank if is_shared else None

    def randomness(self, seed: int | None) -> AbstractContextManager[None]:
        return nullcontext() if seed is None else seeded(seed, self.mesh.device)

    @contextmanager
    def step(self, seed: int | None, backward_follows: bool = False, audits: bool = False) -> Iterator[None]:
        """Make the weights outside the blocks whole, and give a model-parallel group the same random numbers.

        A step that ``audits`` compares all gathered weights with their shards, to find writes that leave no trace.
        """
        self._in_step, self._has_run_backward, self._audit.is_on = True, False, audits
        try:
            self._lockstep.begin()
            self._gather()
            with self.randomness(seed), self._penalties.during_step(backward_follows, audits):
                yield
            self._check_copies()
            if not backward_follows:
                self.rest()
        except BaseException:
            if self.phase in _GATHERED:  # the other ranks may be gone: nothing collective from here on
                self.phase = StepPhase.FORWARD_DONE
            self.rest()
            raise
        finally:
            self._in_step = self._audit.is_on = False

    def wait_for_blocks(self) -> None:
        """Call before a collective of all ranks: one with blocks still to run needs this rank's shards to get there."""
        if self.phase in (StepPhase.FORWARD, StepPhase.CALL) and self._lockstep.is_needed:
            self._lockstep.finish()

    def finish_forward(self, message: Message = WAITING, may_add_hooks: bool = True, when: str = "") -> Replies:
        """Wait until every rank has run its last block. This is the one message of a batch in the steady state.

        Unless some code ``may_add_hooks`` to parameters before backward, it also says that there are none.
        """
        self._gather()
        self.phase = StepPhase.FORWARD_DONE
        is_unhooked = not (may_add_hooks or any(map(is_hooked, self.parameters)))
        # Also without lockstep: it finds a strayed rank.
        replies = self._lockstep.finish(message._replace(unhooked=is_unhooked), when)
        self._is_unhooked, self.is_untouched = bool(replies.lowest.unhooked), bool(replies.lowest.untouched)
        return replies

    def join_forward(self) -> None:
        """Lend this rank's shards to ranks that have begun a step without it, as far as they go without asking."""
        if self.phase is StepPhase.SHARDED:
            if self.mesh.device.type != "cpu":  # which each thread chooses for itself
                torch.get_device_module(self.mesh.device).set_device(self.mesh.device)
            self._lockstep.begin()
            self._enter()
            self._lockstep.leave_order()
            self.phase = StepPhase.FORWARD_DONE
            self.rest()

    @contextmanager
    def backward(self, loss: Tensor, only_one: bool = True, inputs: Sequence[Tensor] = ()) -> Iterator[Tensor]:
        """Yields the tensor to call backward on. With ``only_one``, no later backward needs this step's forwards."""
        if ends := self._lockstep.loose_ends(with_results=only_one):
            loss = Tie.apply(loss, *ends)
        self._check_copies()
        self._copies.forget()
        self.phase = StepPhase.SHARDED
        self._has_run_backward = True
        self._notice_thawed_weights()
        with (
            hooks_called([] if self._is_unhooked else hooked_anywhere(self.parameters, self.mesh)),
            self._penalties.during_backward(only_one, inputs),
            self._usage.during_backward(self.parameters),
            _kept_gathered(self._differentiated_twice),
        ):
            self.phase = StepPhase.BACKWARD
            try:
                yield fsdp.leave(self._root, loss)
            finally:
                self.phase = StepPhase.SHARDED
        self._reshard(self._differentiated_twice)
        if self.options.padding_free:
            self.padding_reads.after_backward(self.mesh.hosts)

    @contextmanager
    def side_backward(self, retain_graph: bool, create_graph: bool) -> Iterator[list[nn.Module]]:
        """Goes around a backward that trains nothing, and after which the step goes on. Lists the blocks it reaches."""
        self._gather()
        self._lockstep.leave_order()
        reached = self._reached = []
        try:
            with _kept_gathered([self._root, *self._differentiated_twice]):
                yield reached
        finally:
            self._reached = None
        if reached:
            fsdp.enter(self._root)  # FSDP believes that the step is over
            if create_graph:  # the new graph uses the blocks' weights, and has no hooks that would gather them
                self._differentiated_twice += reached
            if not retain_graph:
                self._lockstep.forget_results()

    def gathered_copies(self) -> dict[nn.Parameter, nn.Parameter]:
        return {shard: copy for unit in self._units for shard, copy in fsdp.copies(unit).items()}

    def rest(self, output: object = None) -> None:
        """Free all gathered weights, so that the module shows its sharded parameters again."""
        if self.phase not in _GATHERED:
            return
        self.wait_for_blocks()
        self._lockstep.loose_ends(with_results=False)
        self._release(output)
        self._reshard(self._units)

    def serve(self, phase: Phase) -> None:
        """Having no batch left, lend this rank's shards to the others until they have none either."""
        while sync_check(self.mesh, Message(phase)).highest.payload:
            with self.step(seed=None):
                pass

    def _gather(self) -> None:
        if self.phase not in _GATHERED:
            if self._has_run_backward:  # another rank may have gone on to its optimizer
                sync_check(self.mesh, Message(Phase.FORWARD))
            check_none_replaced(self._root.module, self._units)
            self.parameters = list(self.named_parameters().values())
            self._enter()

    def _enter(self) -> None:
        self._copies.make(partial(fsdp.enter, self._root))
        self._copies.hide()
        self.phase = StepPhase.FORWARD

    def _release(self, output: object = None) -> None:
        self._copies.forget()
        self.phase = StepPhase.SHARDED
        fsdp.leave(self._root, output)
        self._units[0].reshard()

    def _reshard(self, units: list[Any]) -> None:
        for unit in units:
            unit.reshard()
        self._differentiated_twice = []

    def _reach(self, block: nn.Module) -> None:
        if self._reached is not None:
            self._lockstep.differentiate(block)
            self._reached.append(block)

    def _check_copies(self) -> None:
        self._copies.check()
        if self._audit.is_on and not self._copies.stale:
            for unit in self._units:
                check_none_written(unit, self._root.module.named_parameters())

    def _notice_thawed_weights(self) -> None:
        for unit in self._units:
            if coarse := fsdp.trained_dtypes(unit) - {self.options.master_dtype}:
                raise ValueError(
                    f"A weight that was frozen at the start is kept in {coarse.pop()}, and cannot be trained under "
                    f"{self.options.precision}. To thaw weights during a run, load the model with dtype=torch.float32."
                )
            fsdp.expect_gradients(unit)

    def _with_true_gradients(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        """The user may read the gradient of an input, as adversarial training does."""

        def convert(value: Any) -> Any:
            needs_one = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
            return with_true_gradient(value, self.mesh.tensor, self.mesh.context) if needs_one else value

        return inner(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    def _call(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if self.phase is StepPhase.CALL or in_backward():  # the latter under the user's own checkpointing
            return inner(*args, **kwargs)
        if self._in_step:
            with self._calling():
                return inner(*args, **kwargs)
        with _reminder(_LONELY_CALL % self.mesh.topology.rank):
            seed = self.agree(Phase.CALL, (args, kwargs))
        with self.step(seed), self.options.autocast(self.mesh.device):
            with self._calling():
                output = inner(*args, **kwargs)
            self.rest(output)
        return output

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if self.phase in _GATHERED and self._copies.stale:
            self._release()
            self._enter()
        self._gather()  # again also after a backward, under manual optimization
        fsdp.wait_for_edits(self._root)
        self._copies.show()
        before, self.phase = self.phase, StepPhase.CALL
        try:
            yield
        finally:
            if self.phase is StepPhase.CALL:  # unless the module has run a backward
                self.phase = before
            self._copies.hide()

    def _generate(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if self._in_step:  # elsewhere the sync check compares the arguments
            mesh = self.mesh  # lockstep can stand in for a context-parallel rank
            groups = [mesh.tensor] if self._lockstep.is_needed else [mesh.tensor, mesh.context]
            require_same_arguments(dict(enumerate(args)) | kwargs, groups, mesh.device)
        # Lockstep serves ranks that finish early; transformers' own way needs every rank to generate equally often.
        return self._call(inner, *args, **(kwargs | {"synced_gpus": False}))


def _before_gather(mesh: Mesh, wait_for_blocks: WeakMethod) -> None:
    """The user's code is about to gather a tensor. That may outlive its module, and must not keep the module alive."""
    with _reminder(advice := _LONELY_READ % mesh.topology.rank):
        try:
            if wait := wait_for_blocks():
                wait()
            sync_check(mesh, Message(Phase.CALL))
        except RanksOutOfStep as error:
            raise RanksOutOfStep(advice) from error


@contextmanager
def _reminder(message: str) -> Iterator[None]:
    """Goes around a sync check. Another rank may be in a collective of Lightning's, where no sync check reaches it."""
    timer = Timer(_PATIENCE_SECONDS, _log.warning, (message,))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _kept_gathered(units: Sequence[Any]) -> Iterator[None]:
    """Goes around a backward, in which these units have their weights from start to end."""
    for unit in units:
        if not fsdp.is_gathered(unit):
            unit.unshard()
        unit.set_reshard_after_backward(False, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_backward(True, recurse=False)
