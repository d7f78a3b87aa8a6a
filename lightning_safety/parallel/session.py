"""The stretch of time in which a sharded module can be called: a step, or one call from outside a step."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from threading import Timer
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat import torch_fsdp
from lightning_safety.compat.torch_autograd import in_backward
from lightning_safety.compat.torch_dtensor import repair_data
from lightning_safety.control.mesh import Mesh
from lightning_safety.control.roll_call import Place, Report, checksum, roll_call
from lightning_safety.control.seeds import draw_seed, seeded
from lightning_safety.parallel.collectives import with_true_gradient
from lightning_safety.parallel.copies import Copies
from lightning_safety.parallel.gradient_hooks import hooks_called, is_hooked
from lightning_safety.parallel.module_hooks import SplitViews
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.shard import Root
from lightning_safety.parallel.structure import Stack, find_models, has_forward
from lightning_safety.parallel.turns import Tie, Turns
from lightning_safety.parallel.unused import Usage
from lightning_safety.parallel.wrapping import Forward, around
from lightning_safety.parallel.writes import check_none_replaced, check_none_written

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 10
_LONELY_CALL = (
    "Rank %d has called the model outside a step, and is waiting for the other ranks to do the same. The weights are "
    "sharded, so the call cannot be made on one rank alone, as under `if trainer.is_global_zero`."
)


class Session:
    """Drives a parallelized module. One training step, on every rank::

    with session.step(session.agree(Place.TRAINING, batch)):
        loss = module(batch)
        session.finish_forward()
        with session.backward(loss) as loss:
            loss.backward()

    A call from anywhere else, ``generate`` included, is a step of its own.
    """

    def __init__(self, root: Root, stacks: Sequence[Stack], mesh: Mesh, options: Options, summary: list[str]) -> None:
        self.mesh, self.options, self.stacks, self.summary = mesh, options, stacks, summary
        self._root = root
        blocks = [block for stack in stacks for block in stack.blocks.values()]
        self._units: list[Any] = [root, *blocks]
        self._turns = Turns(stacks, mesh)
        self._usage = Usage(self._units, mesh)
        self.split_views = SplitViews(stacks, mesh, options)
        self._in_step = self._in_call = self._gathered = self._finished = self.is_in_backward = False
        self._audits = self._has_hooks = False
        self._reached: list[nn.Module] | None = None  # by the side backward that is under way
        self._differentiated_twice: list[Any] = []
        self.parameters: list[nn.Parameter] = []  # as the optimizer has them
        repair_data(record for unit in self._units for record in torch_fsdp.records(unit))
        for block in blocks:
            torch_fsdp.before_backward(block, partial(self._reach, block))

        inside_blocks = {module for block in blocks for module in block.modules()}
        outside_blocks = {name: module for name, module in root.module.named_modules() if module not in inside_blocks}
        self._copies = Copies(outside_blocks)
        models = find_models(root.module)
        for module in outside_blocks.values():
            if has_forward(module) and next(module.parameters(), None) is not None:
                around(module)(partial(self._forward, module in models))
        for model in models:
            if model.can_generate():
                around(model, "generate")(self._generate)

    def agree(self, place: Place, batch: object = None, out_of_batches: bool = False, when: str = "") -> int | None:
        """Hold a roll call. Returns the seed that this rank shares with its peers, if it has any."""
        topology = self.mesh.topology
        shared = (checksum(batch), draw_seed()) if topology.peers > 1 else (0, 0)
        skipping = batch is None and place == Place.TRAINING
        reports = roll_call(self.mesh, Report(place, out_of_batches, skipping, *shared, wish=True), when)
        return reports[topology.leader].seed + topology.data_rank if topology.peers > 1 else None

    def randomness(self, seed: int | None) -> AbstractContextManager[None]:
        return nullcontext() if seed is None else seeded(seed, self.mesh.device)

    @contextmanager
    def step(self, seed: int | None, backward_follows: bool = False, audits: bool = False) -> Iterator[None]:
        """Make the weights outside the blocks whole, and give peers the same random numbers.

        A step that ``audits`` compares all gathered weights with their shards, to find writes that leave no trace.
        """
        self._in_step, self._audits = True, audits
        hooks = [block.register_forward_hook(self._audit, prepend=True) for block in self._units[1:] if audits]
        try:
            self._gather()
            with self.randomness(seed):
                yield
            self._check_copies()
            if not backward_follows:
                self.rest()
        except BaseException:
            self._finished = True  # the other ranks may be gone: nothing collective from here on
            self.rest()
            raise
        finally:
            self._in_step = self._audits = False
            for hook in hooks:
                hook.remove()

    def wait_for_blocks(self) -> None:
        """Call before a collective of all ranks: one with blocks still to run needs this rank's shards to get there."""
        if self._gathered and not self._finished and self.mesh.topology.data_size > 1:
            self._turns.finish()

    def finish_forward(self, vote: int = 0) -> bool:
        """Wait until every rank has run its last block. Returns whether all of them passed the same 32-bit vote."""
        self._gather()
        self._finished = True
        payloads = self._turns.finish(2 * vote + any(map(is_hooked, self.parameters)))
        self._has_hooks = any(payload % 2 for payload in payloads)  # loggers watch gradients on rank 0 alone
        return all(payload // 2 == vote for payload in payloads)

    @contextmanager
    def backward(self, loss: Tensor, only_one: bool = True) -> Iterator[Tensor]:
        """Yields the tensor to call backward on. With ``only_one``, no later backward needs this step's forwards."""
        if ends := self._turns.loose_ends(with_results=only_one):
            loss = Tie.apply(loss, *ends)
        self._check_copies()
        self._copies.forget()
        self._gathered = False
        self._notice_thawed_weights()
        hooked = list(map(is_hooked, self.parameters))
        hooked = self.mesh.channel.any(hooked) if self._has_hooks or any(hooked) else hooked
        with (
            hooks_called(list(compress(self.parameters, hooked))),
            self._usage.during_backward(self.parameters),
            _kept_gathered(self._differentiated_twice),
        ):
            self.is_in_backward = True
            try:
                yield torch_fsdp.leave(self._root, loss)
            finally:
                self.is_in_backward = False
        self._reshard(self._differentiated_twice)

    @contextmanager
    def side_backward(self, retain_graph: bool, create_graph: bool) -> Iterator[list[nn.Module]]:
        """Goes around a backward that trains nothing, and after which the step goes on. Lists the blocks it reaches."""
        self._gather()
        reached = self._reached = []
        try:
            with _kept_gathered([self._root, *self._differentiated_twice]):
                yield reached
        finally:
            self._reached = None
        if reached:
            torch_fsdp.enter(self._root)  # FSDP believes that the step is over
            if create_graph:  # the new graph uses the blocks' weights, and has no hooks that would gather them
                self._differentiated_twice += reached
            if not retain_graph:
                self._turns.forget_results()

    def gathered_copies(self) -> dict[nn.Parameter, nn.Parameter]:
        return {shard: copy for unit in self._units for shard, copy in torch_fsdp.copies(unit).items()}

    def rest(self, output: object = None) -> None:
        """Free all gathered weights, so that the module shows its sharded parameters again."""
        if not self._gathered:
            return
        self.wait_for_blocks()
        self._turns.loose_ends(with_results=False)
        self._release(output)
        self._reshard(self._units)

    def serve(self, place: Place) -> None:
        """Having no batch left, lend this rank's shards to the others until they have none either."""
        while any(report.wish for report in roll_call(self.mesh, Report(place))):
            with self.step(seed=None):
                pass

    def _gather(self) -> None:
        if not self._gathered:
            check_none_replaced(self._root.module, self._units)
            self.parameters = list(self._root.parameters())
            self._enter()

    def _enter(self) -> None:
        self._copies.make(partial(torch_fsdp.enter, self._root))
        self._copies.hide()
        self._gathered, self._finished = True, False

    def _release(self, output: object = None) -> None:
        self._copies.forget()
        self._gathered = False
        torch_fsdp.leave(self._root, output)
        self._units[0].reshard()

    def _reshard(self, units: list[Any]) -> None:
        for unit in units:
            unit.reshard()
        self._differentiated_twice = []

    def _reach(self, block: nn.Module) -> None:
        if self._reached is not None:
            self._turns.differentiate(block)
            self._reached.append(block)

    def _check_copies(self) -> None:
        self._copies.check()
        if self._audits and not self._copies.stale:
            for unit in self._units:
                self._audit(unit)

    def _audit(self, unit: nn.Module, *_: Any) -> None:
        check_none_written(self._root.module, unit)

    def _notice_thawed_weights(self) -> None:
        for unit in self._units:
            if coarse := torch_fsdp.trained_dtypes(unit) - {self.options.master_dtype}:
                raise ValueError(
                    f"A weight that was frozen at the start is kept in {coarse.pop()}, and cannot be trained under "
                    f"{self.options.precision}. To thaw weights during a run, load the model with dtype=torch.float32."
                )
            torch_fsdp.expect_gradients(unit)

    def _forward(self, is_model: bool, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if is_model and self.mesh.topology.peers > 1 and torch.is_grad_enabled():
            # The user may read the gradient of an input, as adversarial training does.
            args, kwargs = (
                [self._with_true_gradient(x) for x in args],
                {k: self._with_true_gradient(x) for k, x in kwargs.items()},
            )
        return self._call(inner, *args, **kwargs)

    def _with_true_gradient(self, value: Any) -> Any:
        needs_one = isinstance(value, Tensor) and value.requires_grad
        return with_true_gradient(value, self.mesh.tensor, self.mesh.context) if needs_one else value

    def _call(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if (self._in_call and self._gathered) or in_backward():  # the latter under the user's own checkpointing
            return inner(*args, **kwargs)
        if self._in_step:
            with self._calling():
                return inner(*args, **kwargs)
        # Another rank may be in a collective of Lightning's, where no roll call reaches it.
        reminder = Timer(_PATIENCE_SECONDS, _log.warning, (_LONELY_CALL, self.mesh.topology.rank))
        reminder.start()
        try:
            seed = self.agree(Place.CALL, (args, kwargs))
        finally:
            reminder.cancel()
        with self.step(seed), self.options.autocast(self.mesh.device):
            with self._calling():
                output = inner(*args, **kwargs)
            self.rest(output)
        return output

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if self._gathered and self._copies.stale:
            self._release()
            self._enter()
        self._gather()  # again also after a backward, under manual optimization
        self._copies.show()
        self._in_call = True
        try:
            yield
        finally:
            self._in_call = False
            self._copies.hide()

    def _generate(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        # Ranks that finish early sit in; transformers' own way would need every rank to generate equally often.
        return self._call(inner, *args, **(kwargs | {"synced_gpus": False}))


@contextmanager
def _kept_gathered(units: Sequence[Any]) -> Iterator[None]:
    """Goes around a backward, in which these units have their weights from start to end."""
    for unit in units:
        if not torch_fsdp.is_gathered(unit):
            unit.unshard()
        unit.set_reshard_after_backward(False, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_backward(True, recurse=False)
