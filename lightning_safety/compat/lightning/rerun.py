"""What it takes to run a training step once more, outside Lightning's loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel


class LoopPosition(NamedTuple):
    """From which Lightning and our strategy tell where in its accumulation window a batch stands."""

    batches_begun: int
    is_last_batch: bool
    is_exhausted: bool

    @classmethod
    def of(cls, trainer: Trainer) -> "LoopPosition":
        loop: Any = trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        return cls(progress.current.ready, progress.is_last_batch, loop._data_fetcher.done)

    def apply(self, trainer: Trainer) -> None:
        loop: Any = trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        progress.current.ready, progress.is_last_batch, loop._data_fetcher.done = self


def forward_only(trainer: Trainer, *arguments: Any) -> None:
    """Run ``training_step`` with no backward to follow. After that, DDP would not sync buffers the next time."""
    if isinstance(trainer.model, DistributedDataParallel):
        with trainer.precision_plugin.train_step_context():
            trainer.lightning_module.training_step(*arguments)
    else:
        trainer.strategy.training_step(*arguments)


def free_gathered_weights(trainer: Trainer) -> None:
    """After a forward, either FSDP keeps its root gathered, and would not notice that the shards have changed."""
    for module in (trainer.model or trainer.lightning_module).modules():
        if isinstance(module, FSDPModule):
            module.reshard()
        elif isinstance(module, FullyShardedDataParallel) and module._is_root is not None:  # or it has never run
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle._prefetched = False


@contextmanager
def gradients_seen(loss: Tensor, see: Callable[[Tensor | None], None]) -> Iterator[None]:
    """In a backward from ``loss``, ``see`` gets each weight's gradient as this rank computed it, unreduced."""
    pending: list[Any] = [loss.grad_fn]
    seen, handles = {None}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            if hasattr(node, "variable"):
                handles.append(node.register_prehook(lambda gradients: see(gradients[0])))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
