"""The bytes that a rank hands to collectives in one step."""

import lightning as L
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# How often the larger of a collective's buffers crosses the network, but for the rank's own part of it.
CROSSINGS = {"allgather": 1, "reducescatter": 1, "alltoall": 1, "broadcast": 1, "allreduce": 2}


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        output = operator(*args, **(kwargs or {}))
        if "c10d" in operator.namespace:
            crossings = sum(times for name, times in CROSSINGS.items() if name in operator.name().replace("_", ""))
            sizes = [tensor.nbytes for tensor in tree_leaves((args, output)) if isinstance(tensor, Tensor)]
            self.total += crossings * max(sizes, default=0)
        return output


class Traffic(L.Callback):
    """Counts in the batch of this index, which is slower for it."""

    def __init__(self, index):
        self._index, self._counter = index, _Counter()

    @property
    def bytes(self):
        return self._counter.total

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == self._index:
            self._counter.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == self._index:
            self._counter.__exit__(None, None, None)
