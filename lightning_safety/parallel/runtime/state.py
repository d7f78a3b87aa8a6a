"""Where a step is, and what the forward through a stack is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from lightning_safety.parallel.runtime.documents.layout import Padding


class StepPhase(Enum):
    """In the order in which a training step goes through them. In the middle three, the root's weights are gathered."""

    SHARDED = auto()
    FORWARD = auto()  # the step's own code runs, between calls of the module
    CALL = auto()  # the module runs
    FORWARD_DONE = auto()  # on every rank, so that nobody waits for this one's shards
    BACKWARD = auto()


@dataclass(eq=False)
class ForwardState:
    """All that the wrappers of one stack's blocks tell each other."""

    length: int | None = None  # of the whole sequence, while each rank holds a chunk of it
    shapes: list[tuple[int, int] | None] = field(default_factory=list)  # per forward under way: rows and length, if cut
    padding: Padding | None = None  # once this forward is known to drop it
    fuses_loss: bool = False
    keeps_cache: bool = False  # the caller wants the key/value cache filled, as generation does
    returns_cache: bool = False  # the model takes its cache back from the blocks, and fails without one
    whole_graphs: bool = False  # each block is compiled as one graph, which does its own recomputation
    defers: bool = False  # nobody looks at the two ends of the split sequence, so they need not be whole
    cuts: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # this forward's positions, and their chunks
    seeds: Random = field(default_factory=Random)  # for the dropout of the block that is running
    tiles: bool = True  # the block that is running may run its MLP in tiles
    last_offloaded: Callable[[], Any] = lambda: None  # a weak reference to the latest block input on the host

    @contextmanager
    def as_in_forward(self, length: int | None, tiles: bool) -> Iterator[None]:
        """For recomputation, which divides the tokens as forward did."""
        before = self.length, self.tiles
        self.length, self.tiles = length, tiles
        try:
            yield
        finally:
            self.length, self.tiles = before
