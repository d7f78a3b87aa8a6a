"""What each cause means, and what to do about it when ``remedies`` knows nothing more particular."""

import re

from lightning_safety.diagnosis.evidence import JobSettings

# The cause, its name in words, and the advice.
CAUSES = {
    "gpu_oom": ("the GPU's memory ran out", "`lightning-safety plan` predicts what fits."),
    "host_oom": (
        "the host's memory ran out",
        "Ask for more memory, use fewer loader workers, and turn off CPU offload if the GPUs have room. If it happened "
        "during a save or a load, keep checkpoints sharded, as strategy='fsdp2_safe' does, so that no rank gathers the "
        "whole model and optimizer. MemoryMonitor shows growth from step to step.",
    ),
    "shared_memory": (
        "/dev/shm is too small",
        "Loader workers and NCCL pass data through it. Enlarge it (docker run --shm-size=16g or --ipc=host; on "
        "Kubernetes an emptyDir with medium: Memory), or lower num_workers and prefetch_factor.",
    ),
    "disk_full": (
        "a disk or a quota is full",
        "Check `df -h`, `df -i` and your quota for the checkpoint folder, HF_HOME and TMPDIR. Keep fewer checkpoints, "
        "with room for one more than you keep. Do not resume from the file that was being written.",
    ),
    "inplace_modification": (
        "a tensor that backward needs was changed in place",
        "Clone the tensor before it is changed, or use the operation's out-of-place form. Under DDP, if it is a "
        "BatchNorm buffer and the model runs twice in a step, set broadcast_buffers=False. "
        "Trainer(detect_anomaly=True) shows the forward call that saved it.",
    ),
    "recompute_mismatch": (
        "activation checkpointing recomputed something other than the forward pass",
        "A block must do the same both times. Set use_cache=False, since a key/value cache grows on the second pass. "
        "Turn on either the model's checkpointing or FSDP's, not both. Under FSDP1 or ZeRO-3, try use_reentrant=True. "
        "Otherwise look for branches on changing state and for contexts that end before backward.",
    ),
    "attention_overflow": (
        "flash attention's backward overflowed a 32-bit index",
        "That happens once batch x heads x (queries rounded up to 128) x (head size rounded up to 32) passes 2^31, "
        "which image poolers reach with thousands of one-query rows. Use a smaller micro-batch, or split the call "
        "along the batch, as strategy='fsdp2_safe' does for scaled_dot_product_attention.",
    ),
    "index_out_of_range": (
        "an index was out of range",
        "Usually a token id or a label is not below the vocabulary size, or a sequence is longer than the position "
        "table. Call resize_token_embeddings after adding tokens, and pad labels with -100. The same batch on the CPU "
        "gives the exact line.",
    ),
    "cuda_fault": (
        "a GPU kernel faulted",
        "The traceback may show a later call than the guilty one: CUDA_LAUNCH_BLOCKING=1 shows the right one. Turn off "
        "custom kernels one by one. If it is always the same GPU, suspect the hardware.",
    ),
    "hardware": (
        "a GPU or a node is faulty",
        "The program is not to blame. Exclude that node and resume from the last checkpoint, and give its "
        "administrator the output of `nvidia-smi -q` and `dmesg`.",
    ),
    "network": (
        "ranks lost their connection",
        "A dead rank looks the same, so first pass the logs of all nodes together. If none died, run with "
        "NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME, NCCL_IB_HCA and the firewall.",
    ),
    "collective_mismatch": (
        "the ranks did not make the same collective calls",
        "All ranks must make the same collective calls in the same order. Look for unequal numbers of batches, code "
        "that only some ranks run (logging with sync_dist=True, saving), and parameters that only some batches use. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL names the first call that differs.",
    ),
    "hang": (
        "the job stalled",
        "Look at the rank that is behind, not at those that wait for it: at its data, its storage, or code that it "
        "alone runs. Watchdog names that rank and shows its stack. Raise the timeout only if the work is meant to "
        "take that long.",
    ),
    "preempted": (
        "the job was told to stop",
        "The scheduler or a person sent a signal. Resume from the last checkpoint. PreemptionCheckpoint saves one "
        "when the signal comes, given time (under SLURM, --signal=SIGUSR1@300).",
    ),
    "launch_config": (
        "the launch, or the set-up of a machine, does not suit the job",
        "Check that devices and num_nodes agree with the launcher's counts and CUDA_VISIBLE_DEVICES, that every node "
        "started and reaches MASTER_ADDR, that MASTER_PORT is free, and that the driver suits this build of torch.",
    ),
    "non_finite": (
        "the loss or the gradients are no longer finite",
        "Resume from a checkpoint from before it began, with a lower learning rate, gradient clipping, and bf16 in "
        "place of fp16. Look for batches that have no labels. If only the gradients are affected, on an H100 or H200, "
        "turn off cuDNN's attention first: torch.backends.cuda.enable_cudnn_sdp(False). GradientHealthMonitor keeps "
        "such steps from the weights.",
    ),
    "diverged": (
        "the loss diverged again after the last rollback that was allowed",
        "Something that recurs ruins the weights. Lower the learning rate or lengthen its warm-up, clip the gradients, "
        "and look at the batches in suspect_batches/. The last checkpoint holds the weights of the last good snapshot: "
        "resume from it with a higher max_rollbacks.",
    ),
    "killed": (
        "a process was killed",
        "A SIGKILL comes from the kernel when memory is short, from the scheduler or from a person: see `dmesg -T` and "
        "`sacct`. A crash in native code usually means an extension that was built for another torch or CUDA.",
    ),
    "exception": (
        "the program raised an exception",
        "Start from this error. What the other ranks and the launcher print after it follows from it.",
    ),
}

ONLY_A_SUMMARY = (
    "This is only the launcher's summary: pass the workers' own output too. If they printed nothing, decorate main() "
    "with torch.distributed.elastic.multiprocessing.errors.record, or run one rank without the launcher."
)
_NO_FIGURES = "The message has no figures that would show whether fragmentation matters."
_MEMORY_SAVERS = {
    "activation_checkpointing": "activation_checkpointing=True",
    "fused_loss": "fused_loss=True, which never builds the logits",
    "context_parallel_size": "context_parallel_size=2 for long sequences",
    "cpu_offload": "cpu_offload=True",
}
_SIZE = r"(\d{1,12}(?:\.\d{1,4})?) (bytes|[KMG]iB)"
_MIB = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


def advise(cause: str, evidence: str, remedy: str | None, job: JobSettings) -> str:
    """The failure's own remedy if one is known, or else what helps with its cause."""
    if cause == "gpu_oom":
        remarks = _read_allocator(evidence) or [remedy or _NO_FIGURES]
        return " ".join([*remarks, _ways_to_fit(job), CAUSES[cause][1]])
    return remedy or CAUSES[cause][1]


def _read_allocator(message: str) -> list[str]:
    """What the figures in torch's message say, in place of its one hint for all cases."""

    def mib(pattern: str) -> float | None:
        found = re.search(pattern.replace("SIZE", _SIZE), message)
        return float(found[1]) * _MIB[found[2]] if found else None

    wanted, total = mib("Tried to allocate SIZE"), mib("total capac\\w+ of SIZE") or mib("SIZE total capacity")
    free = mib("SIZE (?:is )?free")
    allocated = mib("SIZE is allocated by PyTorch") or mib("SIZE already allocated")
    unused = mib("SIZE is reserved by PyTorch but unallocated")
    if allocated is not None and (reserved := mib("SIZE reserved in total")) is not None:
        unused = reserved - allocated
    if wanted is None or total is None or free is None or allocated is None or unused is None:
        return []
    figures = f"{_size(wanted)} was asked for, and {_size(unused)} was reserved but unused"
    if wanted > total:
        remarks = [f"One tensor of {_size(wanted)} is larger than the whole GPU, so fragmentation is not the cause."]
    elif unused + free >= wanted and unused >= total / 50:  # a lesser gain would be used up by the next tensors
        remarks = [f"Fragmentation matters: {figures}. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."]
    else:
        remarks = [f"Fragmentation is not the cause: {figures}, so the allocator's settings will not help."]
    if (outside := total - free - allocated - unused) > total / 4:
        remarks.append(f"{_size(outside)} is held outside this rank's tensors: look for other processes in nvidia-smi.")
    return remarks


def _ways_to_fit(job: JobSettings) -> str:
    batch = ""
    if job.micro_batch_size and job.sequence_length:
        batch = f" (now {job.micro_batch_size} x {job.sequence_length} tokens)"
    ways = [] if job.micro_batch_size == 1 else [f"a smaller micro-batch{batch} with more accumulation"]
    ways += [way for option, way in _MEMORY_SAVERS.items() if option not in job.options_in_use]
    return f"What helps, with FSDP2SafeStrategy's options: {'; '.join([*ways, 'more GPUs'])}."


def _size(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"
