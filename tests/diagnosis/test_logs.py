import json
import re
from itertools import zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.logs.lines import REACH
from lightning_safety.diagnosis.logs.scan import MATCHES_READ
from lightning_safety.diagnosis.rendering import as_json, as_text
from tests.diagnosis.logs import CLOSED, findings, out_of_memory, steps, summary, traceback, verdict
from tests.diagnosis.test_signatures import SAMPLES


def job(error):
    tracebacks = [traceback(error if rank % 2 else CLOSED, rank).splitlines(keepends=True) for rank in range(4)]
    interleaved = "".join(line for lines in zip_longest(*tracebacks) for line in lines)
    return (steps(1, 5) + interleaved + summary(0, 1)).encode()


def each_line(prefix):
    return lambda log: b"".join(prefix + line for line in log.splitlines(keepends=True))


MANGLERS = {
    "clean": lambda log: log,
    "colours": lambda log: re.sub(rb"(\w+)", b"\x1b[1;31m\\1\x1b[0m", log),
    "progress bars": each_line("\rEpoch 0:  4%|▍   | 4/100 [00:02<00:48,  2.0it/s, v_num=0]".encode()),
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "bom": lambda log: b"\xef\xbb\xbf" + log,
    "utf-16": lambda log: log.decode().encode("utf-16"),
    "stray bytes": each_line(b"\x00\xff\xc3\x01"),
    "no-break spaces": lambda log: log.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
    "blank lines": lambda log: log.replace(b"\n", b"\n\n"),
    "slurm": each_line(b" 0: "),
    "torchrun": each_line(b"[default0]:"),
    "ray": each_line(b"\x1b[36m(RayTrainWorker pid=811, ip=192.0.2.4)\x1b[0m "),
    "time stamps": each_line(b"2025-03-02T10:00:01.000Z "),
    "one line": lambda log: re.sub(rb"\s+", b" ", log),
}


@pytest.mark.parametrize("mangle", MANGLERS.values(), ids=MANGLERS)
@pytest.mark.parametrize(("cause", "error"), [("gpu_oom", out_of_memory()), ("exception", "KeyError: 'labels'")])
def test_a_log_as_people_have_it_reads_like_a_clean_one(mangle, cause, error):
    (finding,) = findings(mangle(job(error)))
    assert (finding.cause, finding.ranks) == (cause, [1, 3])
    assert finding.evidence.splitlines()[0] == f"[rank1]: {error}"


@pytest.mark.parametrize("mangle", MANGLERS.values(), ids=MANGLERS)
def test_the_launchers_summary_is_read_in_every_form(mangle):
    assert verdict(mangle((traceback(CLOSED, 0) + summary(9, -9)).encode())) == [("host_oom", [9])]


@pytest.mark.parametrize("mangle", MANGLERS.values(), ids=MANGLERS)
def test_every_error_that_names_its_cause_is_read_in_every_form(mangle):
    errors = [(cause, sample) for cause, sample in SAMPLES if "Error: " in sample and cause != "exception"]
    read = [[found for found, _ in verdict(mangle(f"{steps(1, 4)}{sample}\n".encode()))] for _, sample in errors]
    assert read == [[cause] for cause, _ in errors]


@pytest.mark.parametrize("label", [b" 3: ", b"[default3]:", b"[1,3]<stderr>:"])
def test_a_launchers_label_is_the_rank_where_torch_gives_none(label):
    assert verdict(each_line(label)(traceback("KeyError: 'labels'").encode())) == [("exception", [3])]


@pytest.mark.parametrize("shift", range(-300, 301, 100))
@pytest.mark.parametrize("seam", [32 * REACH, 33 * REACH])
def test_an_error_across_the_seam_of_two_blocks_is_read_whole(seam, shift):
    error = MANGLERS["colours"](traceback(out_of_memory(), 1).encode())
    (finding,) = findings(b"." * (seam + shift - 600) + b"\n" + error + b"." * 3 * REACH, block=33 * REACH)
    assert finding.evidence == f"[rank1]: {out_of_memory()}"


def test_a_flood_of_caught_errors_does_not_hide_the_last_one():
    log = "WARNING ValueError: bad row\n" * (MATCHES_READ + 500) + traceback("KeyError: 'labels'", 1)
    assert verdict(log) == [("exception", [1])]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", ["[ ]", "(1)", "[", "if ", "a.", " "])
def test_no_run_of_characters_makes_the_search_explode(unit):
    assert (
        verdict(f"{unit * 90} x KeyError: 1 loss{unit * 90}\n" * 20 + traceback(out_of_memory(), 1))[0][0] == "gpu_oom"
    )


def test_no_control_code_of_a_log_is_printed():
    found = findings(traceback("ValueError: \x1b]0;title\x07 a\x1bc b\x9b2J c\u202e d\x07", 0))
    for text in (as_text(found), json.loads(as_json(found))["findings"][0]["evidence"]):
        assert r"ValueError: a\x1bc b\x9b2J c\u202e d\x07" in text
        assert text.replace("\n", "").isprintable()


PIECES = st.sampled_from([*(sample.encode() for _, sample in SAMPLES), *job(out_of_memory()).splitlines(), b"\n"])
CUT_PIECES = st.builds(lambda piece, start, end: piece[start:end], PIECES, st.integers(0, 60), st.integers(0, 300))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(PIECES | CUT_PIECES | st.binary(max_size=20) | st.just(b"9" * 5000), max_size=30), st.integers(50, 9999)
)
def test_a_mangled_log_never_crashes_the_reader(pieces, block):
    found = findings(b"".join(pieces), block=block)
    assert as_text(found).replace("\n", "").isprintable()
    assert {finding["cause"] for finding in json.loads(as_json(found))["findings"]} <= set(CAUSES)
