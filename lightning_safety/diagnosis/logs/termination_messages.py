"""How kernels, shells, launchers and schedulers say that a process is gone. No later text takes that back."""

from lightning_safety.diagnosis.evidence import Weight

CHILD_DIED = "Child process with PID # terminated with code"  # after which Lightning kills the other ranks
_CHILD = f"rank {{ranks}} {CHILD_DIED}"
_FIRST_FAILURE = "first observed failure * rank {ranks} (local_rank #) * exitcode"
_CANCELLED = "CANCELLED AT #-#-#T#:#:#"

TERMINATION_MESSAGES: dict[tuple[str, Weight], list[str]] = {
    ("host_oom", Weight.ROOT): [
        "oom-kill event",
        "oom_kill event",
        "task # Out Of Memory",
        "Exceeded job memory limit",
        "Out of memory Killed process",
        "OOMKilled",
        "node was low on resource memory",
        "TERM_MEMLIMIT",
        "job killed mem * exceeded limit",
        "job killed vmem * exceeded limit",
    ],
    # Nothing says who sent a SIGKILL, but nearly always it was the kernel, for want of memory.
    ("host_oom", Weight.DEATH): [
        f"{_FIRST_FAILURE} -9",
        f"{_CHILD} -9",
        "process {ranks} terminated with signal SIGKILL",
    ],
    ("host_oom", Weight.SUSPECT): [
        "failed (exitcode -9) local_rank {ranks}",
        "exitcode -9",
        "Signal 9 (SIGKILL) received",
        "exits with return code -9",
        "died with Signals.SIGKILL",
        "exited on signal 9",
        "exit code 137",
        "task # Killed",
        "line # # Killed",
        "\nKilled\n",
        "]Killed\n",
        ": Killed\n",
    ],
    ("shared_memory", Weight.SUSPECT): [
        f"{_CHILD} -7",
        "failed (exitcode -7) local_rank {ranks}",
        "exits with return code -7",
        "Signal 7 (SIGBUS) received",
        "Bus error (core dumped)",
    ],
    ("hardware", Weight.OUTSIDE): ["DUE TO NODE FAILURE", "error Node failure on", "Killing JobId=# on failed node"],
    ("preempted", Weight.OUTSIDE): [
        f"{_CANCELLED} DUE TO PREEMPTION",
        f"{_CANCELLED} DUE TO TIME LIMIT",
        f"{_CANCELLED} DUE TO JOB REQUEUE",
        "job killed walltime",
        "TERM_RUNLIMIT",
        "this job is preempted",
        "Handling auto-requeue signal",
        "Received # death signal",
        *(f"Received Signals.{name} death signal" for name in ("SIGTERM", "SIGHUP", "SIGINT")),
        "SignalException Process # got signal",
        "Preempted: rank {ranks} received",
        "Preempted: ranks {ranks} received",
        f"{_FIRST_FAILURE} -15",
        f"{_CHILD} -15",
    ],
    ("preempted", Weight.ECHO): [_CANCELLED, "Signal 15 (SIGTERM) received"],
    ("killed", Weight.DEATH): [
        f"{_FIRST_FAILURE} -11",
        f"{_CHILD} -11",
        "process {ranks} terminated with signal SIGSEGV",
        "rank {ranks} died without a word",
    ],
    ("killed", Weight.SUSPECT): [
        "Segmentation fault",
        "failed (exitcode -11) local_rank {ranks}",
        "SIGSEGV) received",
        "died with Signals.SIGSEGV",
        "exits with return code -11",
        "Illegal instruction (core dumped)",
    ],
    ("killed", Weight.ECHO): [f"{_CHILD} -6", "Fatal Python error Aborted", "Aborted (core dumped)"],
    ("exception", Weight.ECHO): [
        "ChildFailedError",
        "ProcessRaisedException",
        "ProcessExitedException",
        CHILD_DIED,
        "failed (exitcode #)",
        "exits with return code #",
        "task # Exited with exit code",
    ],
}
