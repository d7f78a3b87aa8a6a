"""Findings as text for people, and as JSON for programs."""

import json
import textwrap
from dataclasses import asdict, replace
from itertools import groupby

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.evidence import Finding


def as_text(findings: list[Finding]) -> str:
    if not findings:
        return "No failure found."
    return "\n\n".join(describe(finding, "Also" if index else "Root cause") for index, finding in enumerate(findings))


def as_json(findings: list[Finding]) -> str:
    safe = [replace(finding, evidence="\n".join(_evidence_lines(finding))) for finding in findings]
    return json.dumps({"findings": [asdict(finding) for finding in safe]}, indent=2)


def describe(finding: Finding, heading: str) -> str:
    where = f" on {rank_ranges(finding.ranks)}" if finding.ranks else ""
    lines = [f"{heading}: {CAUSES[finding.cause][0]}{where} ({finding.cause})"]
    lines += [f"  | {line}" for line in _evidence_lines(finding)]
    lines += textwrap.wrap(finding.advice, 116, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines)


def rank_ranges(ranks: list[int]) -> str:
    """``rank 1``, or ``ranks 0-5, 7``."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control codes are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _evidence_lines(finding: Finding) -> list[str]:
    return [printable(line) for line in finding.evidence.split("\n")]
