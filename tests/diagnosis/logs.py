"""Pieces from which the tests write logs, and a way to diagnose one without a file."""

from lightning_safety.diagnosis.evidence import JobSettings
from lightning_safety.diagnosis.logs.scan import LogReader
from lightning_safety.diagnosis.ranking import rank_findings

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.4]:4100"
TIME_LIMIT = "slurmstepd: error: *** JOB 4410 ON gpu7 CANCELLED AT 2025-03-02T10:00:01 DUE TO TIME LIMIT ***\n"


def findings(log, block=2**20):
    data, job = log.encode() if isinstance(log, str) else log, JobSettings()
    blocks = (data[start : start + block] for start in range(0, len(data), block))
    return rank_findings(LogReader(job).read(blocks), job)


def verdict(log, **options):
    return [(finding.cause, finding.ranks) for finding in findings(log, **options)]


def steps(first, last):
    return "".join(f"2025-03-02 10:00:00 INFO step {step} loss 2.{step}\n" for step in range(first, last))


def traceback(error, rank=None):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 31, in main',
        "    trainer.fit(module)",
        error,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def out_of_memory(wanted="512.00 MiB", free="80.00 MiB", allocated="77.10 GiB", unused="21.00 MiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}. GPU 1 has a total capacity of 79.20 "
        f"GiB of which {free} is free. Of the allocated memory {allocated} is allocated by PyTorch, and {unused} is "
        "reserved by PyTorch but unallocated."
    )


def timeout(rank, operation="ALLREDUCE"):
    return (
        f"[rank{rank}]:[E302 10:30:00.1 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum=88, OpType={operation}, NumelIn=64, NumelOut=64, Timeout(ms)=1800000)\n"
    )


def summary(rank, exitcode):
    """What torchrun prints last."""
    return (
        "E0302 10:31:00.100000 77 torch/distributed/elastic/multiprocessing/api.py:874] "
        f"failed (exitcode: {exitcode}) local_rank: {rank % 8} (pid: 811) of binary: python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
        + "Root Cause (first observed failure):\n[0]:\n  time      : 2025-03-02_10:31:00\n  host      : gpu7\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {exitcode} (pid: 811)\n"
    )
