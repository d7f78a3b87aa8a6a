"""What each failure looks like in a log. ``Signature`` gives the notation, and ``Weight`` the order of precedence."""

from lightning_safety.diagnosis.obituaries import OBITUARIES
from lightning_safety.diagnosis.phrases import Catalogue, Signature
from lightning_safety.diagnosis.sightings import Weight

ROOT, ERROR, DEATH, SUSPECT = Weight.ROOT, Weight.ERROR, Weight.DEATH, Weight.SUSPECT
OUTSIDE, ECHO, CLUE = Weight.OUTSIDE, Weight.ECHO, Weight.CLUE

PHRASES: dict[tuple[str, Weight], list[str]] = {
    ("gpu_oom", ROOT): [
        "CUDA out of memory",
        "HIP out of memory",
        "XPU out of memory",
        "MPS backend out of memory",
        "CUDA error out of memory",
        "cuda runtime error # out of memory",
        "Cuda failure out of memory",
        "Cuda failure # out of memory",
        "Triton Error [CUDA] out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "Failed to CUDA calloc",
    ],
    ("gpu_oom", ERROR): [
        "CUDA error CUBLAS_STATUS_ALLOC_FAILED",
        "cuDNN error CUDNN_STATUS_ALLOC_FAILED",
        "torch.OutOfMemoryError",
    ],
    ("host_oom", ROOT): [
        "Stopped after step #, before the host runs out of memory",
        "node running low on memory",
        "DefaultCPUAllocator can't allocate memory",
        "DefaultCPUAllocator not enough memory",
        "Cannot allocate memory",
        "std::bad_alloc",
        "ArrayMemoryError",
        "MemoryError",
        "DataLoader worker (pid #) is killed by signal Killed",
    ],
    ("shared_memory", ROOT): [
        "insufficient shared memory",
        "DataLoader worker (pid #) is killed by signal Bus error",
        "unable to write to file </torch_#",
        "unable to allocate shared memory",
        "unable to open shared memory object",
        "Error while creating shared memory segment",
        "failed to extend /dev/shm",
        "No space left on device /dev/shm",
    ],
    ("shared_memory", CLUE): ["_multiprocessing.SemLock"],
    ("disk_full", ROOT): [
        "No space left on device",
        "Disk quota exceeded",
        "Not enough disk space",
        "PytorchStreamWriter failed writing file",
        "inline_container.cc # unexpected pos",
    ],
    ("inplace_modification", ROOT): [
        "modified by an inplace operation",
        "is a view and * modified inplace",
        "requires grad is being used in an in-place operation",
    ],
    ("recompute_mismatch", ROOT): [
        "Recomputed values for the following tensors have different metadata",
        "different number of tensors was saved during the original forward",
        "trying to save more tensors during recomputation",
        "torch.utils.checkpoint.CheckpointError",
    ],
    ("attention_overflow", ROOT): ["overflow the 32-bit index of attention"],
    ("attention_overflow", CLUE): [
        "Error detected in ScaledDotProductFlashAttentionBackward0",
        "_scaled_dot_product_flash_attention_backward",
        "run_mha_bwd",
        "flash_bwd_launch_template",
        "in _flash_attn_backward",
        "in _flash_attn_varlen_backward",
    ],
    ("index_out_of_range", ROOT): [
        "srcIndex < srcSelectDimSize",
        "t < n_classes",
        "cur_target < n_classes",
        "Assertion * index out of bounds",
        "indexValue < src.sizes",
        "index out of range in self",
        "Target # is out of bounds",
        "index # is out of bounds for dimension",
    ],
    ("cuda_fault", ERROR): [
        "illegal memory access",
        "device-side assert triggered",
        "CUDA error:",
        "HIP error:",
        "cuda runtime error",
        "Triton Error [CUDA]",
        "cuDNN error CUDNN_STATUS",
        "CUBLAS_STATUS_EXECUTION_FAILED",
        "unspecified launch failure",
        "Memory access fault by GPU",
    ],
    ("cuda_fault", SUSPECT): ["ncclUnhandledCudaError", "unhandled cuda error"],
    ("hardware", ROOT): [
        "uncorrectable ECC error",
        "uncorrectable NVLink error",
        "fallen off the bus",
        "GPU is lost",
        "Unable to determine the device handle for",
        "over nvlink or a hardware error",
        # The driver's other Xid numbers, such as 13, 31 and 43, are faults of the program.
        *(f"Xid (PCI * ): {code}," for code in (48, 64, 74, 79, 94, 95, 119, 120)),
    ],
    ("network", OUTSIDE): [
        "Got completion from peer",
        "Got completion with error",
        "Got async event port error",
        "Call to ibv_modify_qp failed",
        "No route to host",
        "Network is unreachable",
        "socketStartConnect Connect to * failed",
        "Gloo connectFullMesh failed",
    ],
    ("network", ECHO): [
        "Connection closed by peer",
        "Connection closed by remote peer",
        "Connection reset by peer",
        "Connection was likely closed",
        "Broken pipe",
        "remote process exited",
        "NCCL communicator was aborted",
        "ncclRemoteError",
        "ncclInternalError",
        "ncclSystemError",
        "NCCL Error #",
        "gloo/transport",
        "DistBackendError",
        "DistNetworkError",
        "RendezvousConnectionError",
        "RendezvousClosedError",
    ],
    ("collective_mismatch", ERROR): [
        "Detected mismatch between collectives",
        "Mismatched collective detected",
        "collective mismatch",
        "op.preamble.length <= op.nbytes",
        "message truncated received # bytes instead of",
        "Expected to have finished reduction in the prior iteration",
        "DDP expects same model across all ranks",
        "The ranks are out of step",
    ],
    # Ranks that are out of step read one message's bytes as another's size.
    ("collective_mismatch", ROOT): ["out of memory Tried to allocate more than 1EB"],
    ("hang", ERROR): ["DataLoader timed out after"],
    ("hang", DEATH): [
        "Watchdog: no progress for * behind: rank {ranks}",
        "Watchdog: no progress for * behind: ranks {ranks}",
        "Ranks {ranks} failed to pass monitoredBarrier",
        "Rank {ranks} failed to pass monitoredBarrier",
    ],
    ("hang", OUTSIDE): [
        "Watchdog: no progress for",
        "Watchdog caught collective operation timeout",
        "watchdog got stuck",
        "Timed out waiting #ms for",
        "wait timeout after #ms",
        "Socket Timeout",
    ],
    ("hang", ECHO): ["Received a dump signal", "Observed flight recorder dump signal"],
    ("preempted", OUTSIDE): ["SIGTERMException"],
    ("preempted", ECHO): ["Received SIGTERM", "is killed by signal Terminated"],
    ("launch_config", ROOT): [
        "Address already in use",
        "Duplicate GPU detected",
        "invalid device ordinal",
        "are busy or unavailable",
        "no kernel image is available",
        "CUDA driver version is insufficient",
        "NVIDIA driver on your system is too old",
        "Found no NVIDIA driver",
        "No CUDA GPUs are available",
        "no GPUs found",
        "No supported gpu backend found",
        "But your machine only has",
        "environment variable * expected, but not set",
        "Default process group has not been initialized",
        "in Lightning, but the number of * does not match",
        "does not match the world size",
        "no socket interface found",
    ],
    ("launch_config", OUTSIDE): [
        "clients joined",
        "Timed out initializing process group",
        "client socket has timed out after * trying to connect",
        "RendezvousTimeoutError",
    ],
    ("non_finite", ROOT): [
        "returned nan values in its",
        "is non-finite, so it cannot be clipped",
        "loss scale already at minimum",
        "found NaN in local",
        "probability tensor contains either inf",
        "Loss is nan",
        "Loss is inf",
        "NaN loss detected",
        "NaN loss encountered",
        "NaN detected in",
        "NaN in loss",
        "non finite loss",
        "loss is not finite",
        "training_step is nan",
        "Detected nan and/or inf",
        "found invalid values * nan",
        "FloatingPointError",
        "steps in a row had a non-finite gradient",
    ],
    ("non_finite", SUSPECT): ["loss nan", "loss inf", "grad_norm nan", "grad norm nan"],
    ("killed", SUSPECT): ["KeyboardInterrupt"],
    ("killed", ECHO): ["SIGABRT", "DataLoader worker (pid(s) * exited unexpectedly"],
    ("exception", ECHO): ["returned non-zero exit status", "ActorDiedError", "_queue.Empty"],
}

# A fault on the device surfaces as some later call's CUDA error, and the launcher sees only the signal.
EXPLAINS = {
    ("hardware", ROOT): ("cuda_fault",),
    ("index_out_of_range", ROOT): ("cuda_fault", "gpu_oom"),
    ("non_finite", ROOT): ("cuda_fault",),
    ("attention_overflow", CLUE): ("cuda_fault",),
    ("host_oom", ROOT): ("killed",),
    ("shared_memory", ROOT): ("disk_full",),
    ("shared_memory", CLUE): ("disk_full",),
    ("collective_mismatch", ROOT): ("gpu_oom",),
}

SIGNATURES = [
    Signature(phrase, *kind, EXPLAINS.get(kind, ()), is_obituary=table is OBITUARIES)
    for table in (PHRASES, OBITUARIES)
    for kind, group in table.items()
    for phrase in group
]
_CATALOGUE = Catalogue(SIGNATURES)


def signatures_in(message: str) -> list[Signature]:
    """The signatures that one error message matches."""
    return [signature for signature, matches in _CATALOGUE.search(message.encode(errors="replace")) if any(matches)]
