"""Where a step is, and what the forward through a stack is doing."""

from dataclasses import dataclass, field
from enum import Enum, auto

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
    whole_graphs: bool = False  # each block is compiled as one graph, which does its own recomputation
