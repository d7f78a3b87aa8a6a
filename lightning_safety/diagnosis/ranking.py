"""From many signs to a few findings: the root cause first, and no echoes."""

import re
from collections import defaultdict
from dataclasses import replace

from lightning_safety.diagnosis.advice import ONLY_A_SUMMARY, advise
from lightning_safety.diagnosis.evidence import Finding, Job, Sighting, Weight
from lightning_safety.diagnosis.remedies import remedy_for

MOST_FINDINGS = 10
_MOST_RELATED = 20
_COLLECTIVE = re.compile(r"SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+))?")


def rank_findings(sightings: list[Sighting], job: Job) -> list[Finding]:
    """Merge the ranks that say the same, and order the causes."""
    everything = sorted(sightings, key=_precedence)
    sightings = _explained(everything)
    if all(sighting.weight in (Weight.HANDLED, Weight.OUTLIVED) for sighting in sightings):
        return []
    groups = defaultdict(list)
    for sighting in _first_words(sightings):
        groups[sighting.cause, _gist(sighting)].append(sighting)
    # Among signs that only hint at a death, the later ones follow from the first.
    most = MOST_FINDINGS if sightings[0].weight <= Weight.DEATH else 1
    return [_finding(group, everything, job) for group in list(groups.values())[:most]]


def _precedence(sighting: Sighting) -> tuple:
    says_least = sighting.weight is Weight.ECHO and sighting.cause == "exception"
    return sighting.weight, says_least, sighting.place


def _explained(sightings: list[Sighting]) -> list[Sighting]:
    """Give vague failures the cause that another sign shows them to have, and drop the clues."""
    explanations: dict[tuple, Sighting] = {}
    for sighting in sightings:
        if sighting.weight in (Weight.ROOT, Weight.CLUE):
            for vague in sighting.explains:
                explanations.setdefault((vague, sighting.ranks), sighting)
    explained = []
    for sighting in sightings:
        if better := explanations.get((sighting.cause, sighting.ranks)) or explanations.get((sighting.cause, ())):
            quotes = [sighting.quote, better.quote] if better.weight is Weight.CLUE else [better.quote, sighting.quote]
            quote = "\n".join(dict.fromkeys(quotes))
            sighting = replace(sighting, cause=better.cause, weight=min(sighting.weight, better.weight), quote=quote)
        if sighting.weight is not Weight.CLUE:
            explained.append(sighting)
    return sorted(explained, key=_precedence)


def _first_words(sightings: list[Sighting]) -> list[Sighting]:
    """A rank fails once: keep its best sign, since the others come from wrappers and from cleaning up."""
    best = sightings[0]
    heard: set[object] = set()
    kept = []
    for sighting in sightings:
        speakers: set[object] = {*sighting.ranks} or {("unknown rank of source", sighting.place[0])}
        is_peer = sighting.weight is best.weight
        is_own_failure = bool(sighting.ranks) and sighting.weight <= Weight.DEATH
        if (is_peer or is_own_failure) and not speakers <= heard:
            kept.append(sighting)
            heard |= speakers
    return kept


def _gist(sighting: Sighting) -> str:
    """What tells two exceptions apart: the start of the message, without the numbers that differ from rank to rank."""
    message = re.search(r"\w*(?:Error|Exception)\b.{0,40}", re.sub(r"\d+", "", sighting.quote))
    return message[0] if message and sighting.cause == "exception" else ""


def _finding(group: list[Sighting], everything: list[Sighting], job: Job) -> Finding:
    cause, quotes = group[0].cause, [group[0].quote]
    ranks = sorted({rank for sighting in group for rank in sighting.ranks})
    if group[0].waiting:
        if disagreeing := _disagreeing(group):
            cause, quotes = "collective_mismatch", disagreeing
        else:
            ranks = _absent(ranks, job)
    remedy, source = _remedy(cause, group[0], everything)
    evidence = "\n".join(quotes if source is group[0] or source.quote in quotes[0] else [*quotes, source.quote])
    return Finding(cause, ranks, evidence, advise(cause, evidence, remedy, job))


def _remedy(cause: str, failure: Sighting, everything: list[Sighting]) -> tuple[str | None, Sighting]:
    """The remedy, and the sighting whose words gave it.

    Those may be a clue's, or a later error's: libraries wrap a bare ``KeyError`` in one that says what is wrong.
    """
    if cause == "exception" and failure.weight is Weight.ECHO:
        return ONLY_A_SUMMARY, failure
    related = [other for other in everything if _tells_of(other, failure)][:_MOST_RELATED]
    # A clue, such as a warning of NCCL's, is more particular than the error that it leads to.
    texts = [(clue.quote, clue) for clue in related if clue.weight is Weight.CLUE]
    errors = [failure, *(error for error in related if error.weight is not Weight.CLUE)]
    texts += [(text, error) for error in errors for text in (error.quote, error.message)]
    for text, sighting in texts:
        if remedy := remedy_for(cause, text):
            return remedy, sighting
    return remedy_for("exception", failure.quote), failure


def _tells_of(other: Sighting, failure: Sighting) -> bool:
    if other.place[0] != failure.place[0] or other.ranks not in ((), failure.ranks):
        return False
    return other.weight is Weight.CLUE or (other.weight is failure.weight and other.place > failure.place)


def _disagreeing(timeouts: list[Sighting]) -> list[str]:
    """Two timeouts in which the same turn of a group was two different collectives, if there are such."""
    turns: dict[str, dict[tuple, str]] = defaultdict(dict)
    for timeout in timeouts:
        if (work := _COLLECTIVE.search(timeout.quote)) and work[2] not in ("SEND", "RECV", "COALESCED"):
            size = None if "ALLTOALL" in work[2] else work[3]  # the one collective whose sizes may differ
            turns[work[1]].setdefault((work[2], size), timeout.quote)
    return next((list(calls.values())[:2] for calls in turns.values() if len(calls) > 1), [])


def _absent(waiting: list[int], job: Job) -> list[int]:
    """The ranks that never timed out, which are those that the others waited for, unless most were not heard from."""
    size = max(job.world_size or 0, max(waiting, default=-1) + 1)
    return sorted(set(range(size)) - set(waiting)) if size <= 2 * len(waiting) else []
