"""The stretch of time in which a sharded module can be called: a step, or one call from outside a step."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import Timer
from typing import Any

from torch import Tensor

from lightning_safety.compat import torch_fsdp
from lightning_safety.compat.torch_autograd import in_backward
from lightning_safety.control.mesh import Mesh
from lightning_safety.control.roll_call import Place, Report, checksum, roll_call
from lightning_safety.control.seeds import draw_seed, seeded
from lightning_safety.parallel.copies import Copies
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.shard import Root
from lightning_safety.parallel.structure import Stack, find_models, has_forward
from lightning_safety.parallel.turns import Tie, Turns
from lightning_safety.parallel.unused import Usage
from lightning_safety.parallel.wrapping import Forward, around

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
        self._usage = Usage(root, self._units, mesh)
        self._in_step = self._in_call = self._gathered = self._finished = False

        inside_blocks = {module for block in blocks for module in block.modules()}
        outside_blocks = {name: module for name, module in root.module.named_modules() if module not in inside_blocks}
        self._copies = Copies(outside_blocks)
        for module in outside_blocks.values():
            if has_forward(module) and next(module.parameters(), None) is not None:
                around(module)(self._call)
        for model in find_models(root.module):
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
    def step(self, seed: int | None, backward_follows: bool = False) -> Iterator[None]:
        """Make the weights outside the blocks whole, and give peers the same random numbers."""
        self._in_step = True
        try:
            self._gather()
            with self.randomness(seed):
                yield
            self._copies.check()
            if not backward_follows:
                self.rest()
        except BaseException:
            self._finished = True  # the other ranks may be gone: nothing collective from here on
            self.rest()
            raise
        finally:
            self._in_step = False

    def wait_for_blocks(self) -> None:
        """Call before a collective of all ranks: one with blocks still to run needs this rank's shards to get there."""
        if self._gathered and not self._finished:
            self._turns.finish()

    def finish_forward(self, flag: bool = False) -> bool:
        """Wait until every rank has run its last block. Returns whether all of them passed the flag."""
        self._gather()
        self._finished = True
        return self._turns.finish(flag)

    @contextmanager
    def backward(self, loss: Tensor, only_one: bool = True) -> Iterator[Tensor]:
        """Yields the tensor to call backward on. With ``only_one``, no later backward needs this step's forwards."""
        if ends := self._turns.loose_ends(with_results=only_one):
            loss = Tie.apply(loss, *ends)
        self._copies.check()
        self._copies.forget()
        self._gathered = False
        self._notice_thawed_weights()
        with self._usage.during_backward():
            yield torch_fsdp.leave(self._root, loss)

    def rest(self, output: object = None) -> None:
        """Free all gathered weights, so that the module shows its sharded parameters again."""
        if not self._gathered:
            return
        self.wait_for_blocks()
        self._turns.loose_ends(with_results=False)
        self._release(output)
        for unit in self._units:
            unit.reshard()

    def serve(self, place: Place) -> None:
        """Having no batch left, lend this rank's shards to the others until they have none either."""
        while any(report.wish for report in roll_call(self.mesh, Report(place))):
            with self.step(seed=None):
                pass

    def _gather(self) -> None:
        if not self._gathered:
            self._usage.look()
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

    def _notice_thawed_weights(self) -> None:
        for unit in self._units:
            if coarse := torch_fsdp.trained_dtypes(unit) - {self.options.master_dtype}:
                raise ValueError(
                    f"A weight that was frozen at the start is kept in {coarse.pop()}, and cannot be trained under "
                    f"{self.options.precision}. To thaw weights during a run, load the model with dtype=torch.float32."
                )
            torch_fsdp.expect_gradients(unit)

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
