import multiprocessing
import os
import signal

import psutil
import pytest
from torch.utils.data import DataLoader

from lightning_safety.callbacks._shared.worker_shield import shielded_workers
from tests.support import ranks

pytestmark = pytest.mark.slow  # each worker imports the libraries afresh


def load_through_a_signal(method):
    with shielded_workers({signal.SIGTERM, signal.SIGUSR1}):
        batches = iter(DataLoader(range(8), None, num_workers=1, multiprocessing_context=method))
        loaded = [next(batches)]
        (worker,) = multiprocessing.active_children()
        family = {worker.pid, psutil.Process(worker.pid).ppid()} - {os.getpid()}
        os.system(f"for name in TERM USR1; do kill -s $name {' '.join(map(str, family))}; done; sleep 0.5")
        loaded += [next(batches) for _ in range(6)]
        worker.terminate()
        worker.join(10)
    return loaded, worker.exitcode


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_is_not_forked_outlives_the_schedulers_signal_and_obeys_its_ranks(method):
    assert ranks.run(1, load_through_a_signal, method) == [(list(range(7)), 0)]
