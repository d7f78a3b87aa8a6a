"""What a log's order says: which signs the job outlived, and which only follow from its end."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from lightning_safety.diagnosis.evidence import Evidence, Weight
from lightning_safety.diagnosis.logs.phrases import LogSignature
from lightning_safety.diagnosis.logs.termination_messages import CHILD_DIED

FEW_STEPS = 2
MANY_STEPS = 50  # fewer may be output that was still in a buffer

# Each starts with a literal, which makes the search many times faster.
_COUNTERS = [
    re.compile(name + rb"['\"]?[ =:] {0,12}(\d[\d.]{0,12})")
    for name in (b"tep", b"poch", rb"ter(?<=[iI]ter)(?<![a-z]iter)(?:ation)?", rb"atch(?<=\b[bB]atch)")
] + [re.compile(rb"\| {0,8}(\d{1,12})/[\d?]")]
_OUR_LAST_LINE = re.compile(rb"Resume with trainer\.fit\(.*")  # the step in a checkpoint's name is no progress
# A framework says these only if training ended well. A job script says the others whatever happened.
_FRAMEWORK_ENDS = ("Trainer.fit stopped", "'train_runtime':", "Training completed. Do not forget", "exits successfully")
_OTHER_ENDS = ("Training completed", "Training complete", "Training finished", "Finished training", "is moving again")
ALL_WELL = [LogSignature(phrase, "", Weight.CLUE) for phrase in _FRAMEWORK_ENDS + _OTHER_ENDS]
_HELPER_GONE = re.compile(r"\b(?:EOFError|Connection\w*Error)\b")


class Finality(IntEnum):
    """How much it takes to show that the job went on after a sign."""

    SAID = auto()  # a few steps, or any word of success
    RAISED = auto()  # many steps, or the framework's word of success
    UNCAUGHT = auto()  # both, since only a restart gets past it
    TERMINATED = auto()  # nothing does


@dataclass
class Sign:
    """All the evidence of one kind in a log."""

    signature: LogSignature
    first: Evidence
    last: int = 0
    count: int = 0
    finality: Finality = Finality.SAID


class Timeline:
    """One log's signs of failure and of health, each with its position."""

    def __init__(self) -> None:
        self.signs: dict[tuple, Sign] = {}
        self._counters = [deque[tuple[int, bytes]](maxlen=400) for _ in _COUNTERS]
        self._successes: dict[str, int] = {}

    def note_success(self, signature: LogSignature, position: int) -> None:
        self._successes[signature.phrase] = position

    def note_progress(self, text: bytes, offset: int) -> None:
        if self.signs:
            text = _OUR_LAST_LINE.sub(lambda line: b" " * len(line[0]), text)
            for pattern, values in zip(_COUNTERS, self._counters, strict=True):
                values.extend((offset + m.start(), m[1]) for m in deque(pattern.finditer(text), values.maxlen))

    def evidence(self) -> list[Evidence]:
        """All that may have ended the job."""
        terminations = [sign for sign in self.signs.values() if sign.signature.is_termination]
        failed_at = max((sign.last for sign in terminations if sign.first.cause != "preempted"), default=-1)
        signs = [
            replace(sign, first=replace(sign.first, weight=weight))
            for sign in self.signs.values()
            if (weight := self._weigh(sign, failed_at))
        ]
        return _without_teardown(self._last_attempt(signs))

    def _weigh(self, sign: Sign, failed_at: int) -> Weight | None:
        """A sign's weight, given what came after it. What comes after the launcher's summary does not count."""
        weight, job_failed = sign.first.weight, sign.last < failed_at
        until = failed_at if job_failed else math.inf
        steps = self._steps(sign.last, until)
        successes = {phrase for phrase, position in self._successes.items() if sign.last < position < until}
        ended_well, went_far = not successes.isdisjoint(_FRAMEWORK_ENDS), steps >= MANY_STEPS
        if sign.finality is Finality.TERMINATED:
            return weight
        if sign.finality is Finality.UNCAUGHT:
            return None if went_far and ended_well and not job_failed else weight
        if weight is Weight.CLUE:
            return None if (went_far or ended_well) and not job_failed else weight
        if sign.finality is Finality.RAISED and not went_far and not ended_well:
            return weight if steps < FEW_STEPS else max(weight, Weight.SUSPECT)
        stayed_non_finite = sign.first.cause == "non_finite" and sign.count > FEW_STEPS  # such a run ends "well" too
        if steps < FEW_STEPS and (stayed_non_finite or not successes):
            return weight
        if job_failed and weight is not Weight.HANDLED:
            return max(weight, Weight.OUTLIVED)
        return Weight.OUTLIVED if weight <= Weight.ERROR and not went_far else None

    def _last_attempt(self, signs: list[Sign]) -> list[Sign]:
        """Where a job died, was restarted and failed again, the signs of the second failure."""
        failures = (s.last for s in signs if s.first.weight <= Weight.SUSPECT or s.first.weight is Weight.OUTSIDE)
        latest = max(failures, default=-1)
        deaths = (position for s in signs if s.signature.is_termination for position in (s.first.position[1], s.last))
        restart = max((position for position in deaths if self._steps(position, latest) >= MANY_STEPS), default=-1)
        for sign in signs:
            source, position = sign.first.position
            if position <= restart:
                sign.first = replace(sign.first, position=(source, sign.last))
        return [sign for sign in signs if sign.last > restart]

    def _steps(self, start: float, end: float) -> int:
        return max(len({value for position, value in values if start < position < end}) for values in self._counters)


def _without_teardown(signs: list[Sign]) -> list[Evidence]:
    """Leave out what the scheduler or the launcher did to a job that was already lost."""
    evidence = [sign.first for sign in signs]
    calls = [item.position for item in evidence if item.cause == "preempted" and item.weight is Weight.OUTSIDE]
    losses = [sign.first.position for sign in signs if sign.first.waiting or sign.signature.phrase == CHILD_DIED]
    called, lost = (min(positions, default=(math.inf,)) for positions in (calls, losses))

    def is_teardown(item: Evidence) -> bool:
        if item.position > called:
            return item.weight > Weight.ERROR or bool(_HELPER_GONE.search(item.quote))
        return item.position > lost and (item.cause, item.weight) == ("host_oom", Weight.SUSPECT)

    return [item for item in evidence if not is_teardown(item)]
