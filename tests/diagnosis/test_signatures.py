from pathlib import Path

import pytest

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.logs.signatures import SIGNATURES, signatures_in
from tests.diagnosis.logs import findings, steps

SECTIONS = Path(__file__).with_name("samples.txt").read_text(encoding="utf-8").split("\n== ")[1:]
SAMPLES = [
    (cause, line.replace("\\n", "\n"))
    for cause, *lines in (section.splitlines() for section in SECTIONS)
    for line in lines
    if line
]


@pytest.mark.parametrize(("cause", "sample"), SAMPLES, ids=lambda value: value[-40:])
def test_a_sample_gives_its_cause_and_no_other(cause, sample):
    assert [finding.cause for finding in findings(steps(1, 4) + sample + "\n")] == [cause]


def test_every_signature_has_a_sample():
    matched = {found for _, sample in SAMPLES for found in signatures_in(f"\n{sample}\n")}
    assert [signature.phrase for signature in SIGNATURES if signature not in matched] == []


def test_every_cause_has_a_sample_and_advice():
    assert {cause for cause, _ in SAMPLES} == set(CAUSES)


@pytest.mark.parametrize("cause", CAUSES)
def test_our_own_advice_in_a_log_is_no_failure(cause):
    assert signatures_in(" ".join(CAUSES[cause])) == []
