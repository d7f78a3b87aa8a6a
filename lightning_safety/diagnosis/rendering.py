"""Findings as text for people, and as JSON for programs."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.evidence import Finding
from lightning_safety.diagnosis.ranks import name_ranks


def as_text(findings: list[Finding], background: Sequence[str] = ()) -> str:
    if not findings:
        return "No failure found."
    parts = [describe(finding, "Also" if index else "Root cause") for index, finding in enumerate(findings)]
    return "\n\n".join([*parts, "\n".join(background)]).rstrip()


def as_json(findings: list[Finding]) -> str:
    safe = [replace(finding, evidence="\n".join(_evidence_lines(finding))) for finding in findings]
    return json.dumps({"findings": [asdict(finding) for finding in safe]}, indent=2)


def describe(finding: Finding, heading: str) -> str:
    where = f" on {name_ranks(finding.ranks)}" if finding.ranks else ""
    lines = [f"{heading}: {CAUSES[finding.cause][0]}{where} ({finding.cause})"]
    lines += [f"  | {line}" for line in _evidence_lines(finding)]
    lines += textwrap.wrap(finding.advice, 116, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines)


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control codes are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _evidence_lines(finding: Finding) -> list[str]:
    return [printable(line) for line in finding.evidence.split("\n")]
