"""Our own errors are diagnosed as the first release printed them, and as this one does."""

from traceback import format_exception_only

import pytest
import torch
import torch.distributed as dist

from lightning_safety.callbacks._shared.stopping import RunStopped
from lightning_safety.checkpoint.finite import NonFiniteError
from lightning_safety.diagnosis.postmortem import findings_in
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.diagnosis.records import Record
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, sync_check
from lightning_safety.distributed.topology import Topology
from tests.diagnosis.logs import steps, traceback, verdict
from tests.support.ranks import run

SKIPS = "Stopped at step 9: 10 steps in a row had a non-finite gradient, the last in lm_head. The loss was finite."
LEAK = "Stopped after step 9, before the host runs out of memory. Host memory grows by 4.0 MiB a step."
WEIGHTS = "Stopped at global step 9: the weights are non-finite on ranks 0-3, first in lm_head.weight."
FIRST_RELEASE = [
    ("non_finite", f"lightning_safety.callbacks.stopping.RunStopped: {SKIPS}"),
    ("host_oom", f"lightning_safety.callbacks.stopping.RunStopped: {LEAK}"),
    (
        "collective_mismatch",
        "lightning_safety.control.roll_call.RanksOutOfStep: The ranks are out of step at step 9: ranks 0, 1, 2, 3 got "
        "different batches, but tensor- and context-parallel peers must work on the same one.",
    ),
]
TODAY = [
    ("non_finite", RunStopped(SKIPS)),
    ("non_finite", RunStopped(WEIGHTS)),
    ("host_oom", RunStopped(LEAK)),
    ("collective_mismatch", RanksOutOfStep("Only some ranks log these torchmetrics objects.")),
    ("non_finite", NonFiniteError("The checkpoint last.ckpt was not saved, because at step 9 lm_head.weight has NaN.")),
]


def printed(error):
    return "".join(format_exception_only(error)).strip()


def diagnoses(error):
    """From a log, and from a crash record."""
    findings = findings_in([Record(1, 2, "another-host", 811, 0.0, errors=[error])])
    return verdict(steps(1, 9) + traceback(error, rank=1)), [(finding.cause, finding.ranks) for finding in findings]


@pytest.mark.parametrize(("cause", "error"), FIRST_RELEASE + [(cause, printed(error)) for cause, error in TODAY])
def test_an_error_is_known_whichever_module_it_came_from(cause, error):
    assert diagnoses(error) == ([(cause, [1])],) * 2


def errors_of_the_sync_check():
    dist.init_process_group("gloo")
    mesh, errors = build_mesh(Topology(world_size=2, rank=dist.get_rank(), tensor_size=2), torch.device("cpu")), []
    for field in ("phase", "out_of_batches", "skipping", "checksum"):
        with pytest.raises(RanksOutOfStep) as raised:
            sync_check(mesh, Message(Phase.TRAINING)._replace(**{field: dist.get_rank()}))
        errors.append(printed(raised.value))
    return errors


def test_each_error_of_the_sync_check_is_known_as_it_is_worded_today():
    for error in run(2, errors_of_the_sync_check)[0]:
        assert diagnoses(error) == ([("collective_mismatch", [1])],) * 2


@pytest.mark.parametrize(
    ("ranks", "words"),
    [([3], "rank 3"), ([0, 1], "ranks 0, 1"), ([0, 1, 2, 5], "ranks 0-2, 5"), (list(range(512)), "ranks 0-511")],
)
def test_ranks_are_read_back_as_they_were_named(ranks, words):
    assert name_ranks(ranks) == words
    assert verdict(f"Preempted: {words} received SIGTERM in step 9.\n") == [("preempted", ranks)]
    assert verdict(f"Watchdog: no progress for 61 s; behind: {words}\n") == [("hang", ranks)]


def test_the_first_releases_lists_of_ranks_are_read_too():
    assert verdict("Preempted: ranks 0, 1, 2, 3 received SIGTERM in step 9.\n") == [("preempted", [0, 1, 2, 3])]
