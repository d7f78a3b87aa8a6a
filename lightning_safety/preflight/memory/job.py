"""The job whose memory is wanted."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_safety.parallel.options import Options

GIB = 2**30


class Optimizer(NamedTuple):
    """What an optimizer holds, in copies of the trained weights."""

    title: str
    state: int
    temporaries: int


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", state=2, temporaries=1),  # on CUDA it takes the roots of all second moments at once
    "adamw-fused": Optimizer("AdamW(fused=True)", state=2, temporaries=0),
    "sgd": Optimizer("SGD without momentum", state=0, temporaries=0),
}


@dataclass(frozen=True)
class PlannedJob:
    options: Options
    devices: int
    gpu_bytes: float
    rows: int  # of a micro-batch
    length: int
    optimizer: Optimizer = OPTIMIZERS["adamw"]
    accumulates: bool = False
    devices_per_node: int = 8

    def __post_init__(self) -> None:
        self.options.topology(0, self.devices)

    @property
    def ranks_per_node(self) -> int:
        return min(self.devices, self.devices_per_node)
