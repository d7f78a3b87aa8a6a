import os
from contextlib import suppress

import pytest

from tests.support import ranks


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failed one")


def pytest_configure():
    """With more ranks than cores, a thread of gloo's that wakes would displace the one whose lock it then spins on."""
    with suppress(AttributeError, OSError):  # the ranks inherit the policy, where the system has and allows it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ranks.ON_GPU:
        pytest.skip("needs a GPU and TEST_DEVICE=cuda")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
