"""Run a module-level function on real local ranks, under a timeout.

All ranks are forked from one server that has imported the libraries, so the whole suite pays for one launch and each
test still gets fresh processes. With ``TEST_DEVICE=cuda`` the ranks share one GPU over NCCL, each posing as a node.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
DEVICE = "cuda" if ON_GPU else "cpu"
TIMEOUT = 120 if ON_GPU else 180  # on a GPU within the limits of tests/gpu, so that a hang shows its stacks

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for CUDA must not initialise it before a fork
os.environ["OMP_NUM_THREADS"] = "1"
# torch's store looks up the name of each socket. A query that is lost would stall a rank for 5 s, past short limits.
os.environ.setdefault("RES_OPTIONS", "timeout:1")
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    """How one rank ended. ``error`` is the type and message of what it raised; ``output`` is all that it printed."""

    exitcode: int
    value: object
    error: str | None
    output: str


def run(size, function, *args, **kwargs):
    """What ``function`` returned on each of ``size`` ranks. Fails unless all ended well."""
    outcomes = launch(size, function, *args, **kwargs)
    failures = [f"rank {rank}, status {o.exitcode}:\n{o.output}" for rank, o in enumerate(outcomes) if o.exitcode]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def launch(size, function, *args, timeout=TIMEOUT, **kwargs):
    """Each rank's ``Outcome``, for tests in which ranks fail or die. Fails if a rank outlives the timeout."""
    with tempfile.TemporaryDirectory() as scratch, reserved_port() as port:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(size)]
        processes = [
            SERVER.Process(target=_rank, args=(environment(rank, size, port), folder, function, args, kwargs))
            for rank, folder in enumerate(folders)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
            for rank in hung:
                with suppress(ProcessLookupError):
                    os.kill(processes[rank].pid, signal.SIGQUIT)  # on which it prints its stacks
                processes[rank].join(0.5)
        finally:
            for process in processes:
                process.kill()
                process.join()
        outcomes = [_outcome(process, folder) for process, folder in zip(processes, folders, strict=True)]
    assert not hung, f"ranks {hung} hung:\n" + "\n".join(outcome.output for outcome in outcomes)
    return outcomes


def trainer(kind=None, **options):
    """A quiet Trainer that matches the launch that this rank belongs to."""
    from lightning import Trainer

    size = int(os.environ.get("WORLD_SIZE", 1))
    hardware = (
        {"accelerator": "gpu", "devices": 1, "num_nodes": size} if ON_GPU else {"accelerator": "cpu", "devices": size}
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return (kind or Trainer)(**(hardware | quiet | options))


@contextmanager
def reserved_port():
    """A port that the system gives to nobody else meanwhile, but on which torch's store can listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def free_port():
    with reserved_port() as port:
        return port


def environment(rank, size, port):
    """The variables that torchrun would set."""
    values = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "tests",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    values |= {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
    if ON_GPU:
        values |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GROUP_RANK": rank}
        values |= {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    return {**os.environ, **{name: str(value) for name, value in values.items()}}


def _rank(variables, folder, function, args, kwargs):
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    os.environ.update(variables)
    os.chdir(folder)
    rank_zero_only.rank = int(variables["RANK"])
    multiprocessing.set_start_method("fork", force=True)  # as loader workers start in a script
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.register(signal.SIGQUIT, output)
    try:
        value = function(*args, **kwargs)
        if ON_GPU and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a collective that is still queued when this rank exits would hang the others
        (folder / "result").write_bytes(pickle.dumps((value, None)))
    except Exception as error:
        traceback.print_exc()
        (folder / "result").write_bytes(pickle.dumps((None, f"{type(error).__name__}: {error}")))
        sys.exit(1)


def _outcome(process, folder):
    result, output = folder / "result", folder / "output"
    value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, None)
    return Outcome(process.exitcode, value, error, output.read_text(errors="replace") if output.exists() else "")
