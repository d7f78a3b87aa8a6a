"""One rank's training step, through the real ``parallelize()``, on fake tensors."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage, nn

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.torch.memory import replace_tensors
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.distributed.sync_check import Phase
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.parallelize import parallelize
from lightning_safety.parallel.transforms.long_context import offload
from lightning_safety.preflight.memory.allocation_trace import FOREVER, HOST, Allocation, AllocationTracer
from lightning_safety.preflight.memory.fake_tensors import FakeTensors
from lightning_safety.preflight.memory.kernels import as_on_cuda


class Shard(NamedTuple):
    """This rank's part of a parameter."""

    size: int
    trained: bool
    copies: int  # of the parameters that it stands for
    whole: int  # the size of all ranks' parts


@dataclass
class Trace:
    """A forward and a backward pass of the whole model. Times are the tracer's."""

    allocations: list[Allocation] = field(default_factory=list)  # all that the step makes, but the gradients
    gradients: list[tuple[Allocation, int]] = field(default_factory=list)  # with the number of blocks each stands for
    forward_end: int = 0
    end: int = 0
    offloaded: int = 0  # the bytes of the block inputs in pinned memory
    queries: set[torch.Size] = field(default_factory=set)


class DryRun:
    """One step of a thinned model, which is used up. ``counts`` says how many blocks each of its blocks stands for."""

    def __init__(self, thinned: Any, counts: Counter[str], options: Options, devices: int) -> None:
        self._model = thinned.train()
        self._session = parallelize(self._model, build_mesh(options.topology(0, devices), torch.device("cpu")), options)
        self._tracer = AllocationTracer(getattr(thinned.config.get_text_config(), "vocab_size", None))
        self._fake_tensors = FakeTensors(self._tracer)
        with self._fake_tensors:
            replace_tensors(self._model, partial(torch.empty_like, device="cpu"))

        self._blocks = {self._model.get_submodule(name): count for name, count in counts.items()}
        self._copies = dict.fromkeys(self._model.parameters(), 1)
        self._copies |= {p: count for block, count in self._blocks.items() for p in block.parameters()}
        self.shards = [
            Shard(local(p).nbytes, p.requires_grad, count, p.numel() * p.itemsize) for p, count in self._copies.items()
        ]
        self.buffer_bytes = sum(buffer.nbytes for buffer in self._model.buffers()) + sum(
            buffer.nbytes * (count - 1) for block, count in self._blocks.items() for buffer in block.buffers()
        )

    @property
    def events(self) -> int:
        return self._tracer.now

    def step(self, rows: int, length: int, patience: int = FOREVER) -> Trace:
        """Raises ``TooManySteps`` once a block's forward has taken more events than ``patience``."""
        session, tracer, trace = self._session, self._tracer, Trace()
        first = len(tracer.allocations)
        with (
            self._fake_tensors,
            intercepted(UntypedStorage, "resize_", tracer.note_resize),
            intercepted(offload, "host_page", tracer.note_host),
            as_on_cuda(trace.queries.add),
        ):
            tokens = torch.ones(rows, length, dtype=torch.int64)
            with session.step(session.agree(Phase.TRAINING), backward_follows=True):
                with self._for_all_blocks(patience), session.options.autocast(session.mesh.device):
                    outputs = self._model(input_ids=tokens, labels=tokens)
                loss = outputs.loss
                del outputs  # only now, so that the key/value cache in them has counted for all blocks
                trace.forward_end = tracer.now
            session.finish_forward()
            with session.backward(loss) as loss:
                loss.backward()
        trace.end = tracer.now

        for count in set(self._copies.values()):
            gradients = [local(p.grad) for p, n in self._copies.items() if n == count and p.grad is not None]
            trace.gradients += [(allocation, count) for allocation in tracer.behind(gradients)]
        taken = {id(allocation) for allocation, _ in trace.gradients}
        made = [copy.copy(a) for a in tracer.allocations[first:] if id(a) not in taken]
        trace.allocations = [a for a in made if a.purpose != HOST]
        trace.offloaded = sum(a.size for a in made if a.purpose == HOST)
        return trace

    @contextmanager
    def _for_all_blocks(self, patience: int) -> Iterator[None]:
        """What a block leaves behind in this forward pass, the blocks that it stands for would leave too."""
        allocations, starts = self._tracer.allocations, {}
        made: list[tuple[Allocation, int]] = []

        def enter(block: nn.Module, *_: Any) -> None:
            starts[block], self._tracer.deadline = len(allocations), self._tracer.now + patience

        def leave(block: nn.Module, *_: Any) -> None:
            self._tracer.deadline = FOREVER
            made.extend((allocation, self._blocks[block]) for allocation in allocations[starts[block] :])

        hooks = [block.register_forward_pre_hook(enter) for block in self._blocks]
        hooks += [block.register_forward_hook(leave) for block in self._blocks]
        yield
        for hook in hooks:
            hook.remove()
        for allocation, count in made:
            if allocation.end > self._tracer.now and allocation.purpose != "buffers":
                allocation.size *= count
