"""What logs and crash records are both boiled down to."""

from dataclasses import dataclass
from enum import IntEnum, auto


class Weight(IntEnum):
    """How well a sign explains the end of a job, from best to worst."""

    ROOT = auto()  # names its own cause
    ERROR = auto()  # a rank's own error, which a ROOT may explain better
    DEATH = auto()  # this rank was the first to die or to stop
    SUSPECT = auto()  # something died, perhaps at the launcher's hand; or a traceback with a few steps after it
    HANDLED = auto()  # a ROOT that the job caught: it counts only if the job then failed
    OUTSIDE = auto()  # a signal, a timeout or a lost link, which is also how others see a rank's death
    OUTLIVED = auto()  # an error that the job seems to have survived: it counts only if the job then failed
    FIRST_ECHO = auto()  # the earliest, in a job whose ranks all gave echoes
    ECHO = auto()  # says only that something else failed first
    CLUE = auto()  # no failure by itself, but tells what another one means


@dataclass(frozen=True)
class Evidence:
    """One sign of a failure."""

    cause: str
    weight: Weight
    quote: str
    ranks: tuple[int, ...] = ()
    position: tuple[int, float] = (0, 0)  # which source, and how far into it
    explains: tuple[str, ...] = ()  # vaguer causes, which mean this one when both are seen
    waiting: bool = False  # ``ranks`` waited for the rank at fault
    message: str = ""  # the quote's later lines too, which may tell the remedy


@dataclass
class JobSettings:
    """What is known of how the job was set up."""

    world_size: int | None = None
    micro_batch_size: int | None = None
    sequence_length: int | None = None
    options_in_use: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """One cause, with all the ranks that it struck. The fields are the keys of ``diagnose --json``."""

    cause: str
    ranks: list[int]
    evidence: str
    advice: str
