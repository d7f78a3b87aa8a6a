"""From many signs to a few findings: the root cause first, and no echoes."""

import re
from collections import defaultdict
from dataclasses import replace

from lightning_safety.diagnosis.advice import ONLY_A_SUMMARY, advise
from lightning_safety.diagnosis.evidence import Evidence, Finding, JobSettings, Weight
from lightning_safety.diagnosis.remedies import remedy_for

MOST_FINDINGS = 10
_MOST_RELATED = 20
_COLLECTIVE = re.compile(r"SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+))?")


def rank_findings(evidence: list[Evidence], job: JobSettings) -> list[Finding]:
    """Merge the ranks that say the same, and order the causes."""
    everything = sorted(evidence, key=_precedence)
    evidence = _explained(everything)
    if all(item.weight in (Weight.HANDLED, Weight.OUTLIVED) for item in evidence):
        return []
    groups = defaultdict(list)
    for item in _first_words(evidence):
        groups[item.cause, _gist(item)].append(item)
    # Among signs that only hint at a death, the later ones follow from the first.
    most = MOST_FINDINGS if evidence[0].weight <= Weight.DEATH else 1
    return [_finding(group, everything, job) for group in list(groups.values())[:most]]


def _precedence(item: Evidence) -> tuple:
    says_least = item.weight is Weight.ECHO and item.cause == "exception"
    return item.weight, says_least, item.position


def _explained(evidence: list[Evidence]) -> list[Evidence]:
    """Give vague failures the cause that another sign shows them to have, and drop the clues."""
    explanations: dict[tuple, Evidence] = {}
    for item in evidence:
        if item.weight in (Weight.ROOT, Weight.CLUE):
            for vague in item.explains:
                explanations.setdefault((vague, item.ranks), item)
    explained = []
    for item in evidence:
        if better := explanations.get((item.cause, item.ranks)) or explanations.get((item.cause, ())):
            quotes = [item.quote, better.quote] if better.weight is Weight.CLUE else [better.quote, item.quote]
            quote = "\n".join(dict.fromkeys(quotes))
            item = replace(item, cause=better.cause, weight=min(item.weight, better.weight), quote=quote)
        if item.weight is not Weight.CLUE:
            explained.append(item)
    return sorted(explained, key=_precedence)


def _first_words(evidence: list[Evidence]) -> list[Evidence]:
    """A rank fails once: keep its best sign, since the others come from wrappers and from cleaning up."""
    best = evidence[0]
    heard: set[object] = set()
    kept = []
    for item in evidence:
        speakers: set[object] = {*item.ranks} or {("unknown rank of source", item.position[0])}
        is_as_good = item.weight is best.weight
        is_own_failure = bool(item.ranks) and item.weight <= Weight.DEATH
        if (is_as_good or is_own_failure) and not speakers <= heard:
            kept.append(item)
            heard |= speakers
    return kept


def _gist(item: Evidence) -> str:
    """What tells two exceptions apart: the start of the message, without the numbers that differ from rank to rank."""
    message = re.search(r"\w*(?:Error|Exception)\b.{0,40}", re.sub(r"\d+", "", item.quote))
    return message[0] if message and item.cause == "exception" else ""


def _finding(group: list[Evidence], everything: list[Evidence], job: JobSettings) -> Finding:
    cause, quotes = group[0].cause, [group[0].quote]
    ranks = sorted({rank for item in group for rank in item.ranks})
    if group[0].waiting:
        if disagreeing := _disagreeing(group):
            cause, quotes = "collective_mismatch", disagreeing
        else:
            ranks = _absent(ranks, job)
    remedy, source = _remedy(cause, group[0], everything)
    quoted = "\n".join(quotes if source is group[0] or source.quote in quotes[0] else [*quotes, source.quote])
    return Finding(cause, ranks, quoted, advise(cause, quoted, remedy, job))


def _remedy(cause: str, failure: Evidence, everything: list[Evidence]) -> tuple[str | None, Evidence]:
    """The remedy, and the evidence whose words gave it.

    Those may be a clue's, or a later error's: libraries wrap a bare ``KeyError`` in one that says what is wrong.
    """
    if cause == "exception" and failure.weight is Weight.ECHO:
        return ONLY_A_SUMMARY, failure
    related = [other for other in everything if _tells_of(other, failure)][:_MOST_RELATED]
    # A clue, such as a warning of NCCL's, is more particular than the error that it leads to.
    texts = [(clue.quote, clue) for clue in related if clue.weight is Weight.CLUE]
    errors = [failure, *(error for error in related if error.weight is not Weight.CLUE)]
    texts += [(text, error) for error in errors for text in (error.quote, error.message)]
    for text, item in texts:
        if remedy := remedy_for(cause, text):
            return remedy, item
    return remedy_for("exception", failure.quote), failure


def _tells_of(other: Evidence, failure: Evidence) -> bool:
    if other.position[0] != failure.position[0] or other.ranks not in ((), failure.ranks):
        return False
    return other.weight is Weight.CLUE or (other.weight is failure.weight and other.position > failure.position)


def _disagreeing(timeouts: list[Evidence]) -> list[str]:
    """Two timeouts in which one sequence number of a group stood for two different collectives, if there are such."""
    by_number: dict[str, dict[tuple, str]] = defaultdict(dict)
    for timeout in timeouts:
        if (work := _COLLECTIVE.search(timeout.quote)) and work[2] not in ("SEND", "RECV", "COALESCED"):
            size = None if "ALLTOALL" in work[2] else work[3]  # the one collective whose sizes may differ
            by_number[work[1]].setdefault((work[2], size), timeout.quote)
    return next((list(calls.values())[:2] for calls in by_number.values() if len(calls) > 1), [])


def _absent(waiting: list[int], job: JobSettings) -> list[int]:
    """The ranks that never timed out, which are those that the others waited for, unless most were not heard from."""
    size = max(job.world_size or 0, max(waiting, default=-1) + 1)
    return sorted(set(range(size)) - set(waiting)) if size <= 2 * len(waiting) else []
