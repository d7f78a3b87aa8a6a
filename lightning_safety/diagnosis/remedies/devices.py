"""Remedies for faults of GPUs, their drivers and their kernels."""

_NO_CUDNN = "torch.backends.cuda.enable_cudnn_sdp(False)"

REMEDIES = {
    "non_finite": {
        ("ScaledDotProductCudnnAttentionBackward0", "scaled_dot_product_cudnn_attention_backward"): (
            f"Turn off cuDNN's attention: call {_NO_CUDNN} before training. That kernel, the default on H100 and H200, "
            "gives NaN gradients for masked rows whose length is 64 more than a multiple of 128; the data and the "
            "learning rate are not to blame. strategy='fsdp2_safe' keeps such calls away from it."
        ),
        ("ScaledDotProductEfficientAttentionBackward0", "ScaledDotProductFlashAttentionBackward0"): (
            "Look for a row of the attention mask that hides every key, as left padding makes: pad on the right, and "
            "use bf16 in place of fp16. attn_implementation='eager' tells whether the kernel is to blame."
        ),
        ("loss scale already at minimum",): (
            "Train in bf16 (precision='bf16-mixed'; in DeepSpeed, bf16 in place of fp16): this model overflows fp16 at "
            "any scale, as many do that were pretrained in bf16. If the GPU has no bf16, use fp32."
        ),
        ("probability tensor contains either inf",): (
            "The logits were not finite when generate() sampled. Load the model in bf16 or fp32, not fp16, pad on the "
            "left, and keep the temperature above 0 or pass do_sample=False. If training came first, check its loss."
        ),
    },
    "cuda_fault": {
        ("nvls.cc", "NVLink SHARP"): (
            "Set NCCL_NVLS_ENABLE=0. NVLink's multicast is broken on this node, usually since nvidia-fabricmanager was "
            "restarted without a reset of the GPUs; a reboot cures that."
        ),
        ("peer access is not supported", "p2p.cc", "peer mapping resources exhausted"): (
            "These GPUs cannot reach each other's memory. Set NCCL_P2P_DISABLE=1, and NCCL_CUMEM_HOST_ENABLE=0 if the "
            "warning comes from shm.cc. RTX 50 cards also need a newer NCCL: upgrade torch or nvidia-nccl-cu12."
        ),
        (
            "shm.cc",
        ): "Set NCCL_CUMEM_HOST_ENABLE=0: NCCL's shared buffers need NUMA support, which containers may lack.",
        ("CUDA error initialization error",): (
            "A forked loader worker touched CUDA. Keep the data set and the collator on the CPU, or pass "
            "multiprocessing_context='spawn' to the DataLoader."
        ),
        ("CUBLAS_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_INTERNAL_ERROR"): (
            "The library could not set itself up. Either the GPU's memory is full, so lower the batch size; or another "
            "CUDA's libraries were loaded, so unset LD_LIBRARY_PATH; or a token id or label was out of range just "
            "before, which the same batch on the CPU shows."
        ),
        ("CUBLAS_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_INVALID_VALUE"): (
            "A matrix product is often only the next call after the fault: CUDA_LAUNCH_BLOCKING=1 shows the right one. "
            "Under tensor or sequence parallelism, suspect a Triton kernel, such as Liger's, that was handed a DTensor "
            "and read its null pointer, and turn it off. Otherwise unset LD_LIBRARY_PATH, which may bring in another "
            "cuBLAS than torch's, and use no bf16 on GPUs older than the A100."
        ),
        ("device-side assert",): (
            "A kernel's own check failed, most often on a token id or a label that is not below the vocabulary size. "
            "Call resize_token_embeddings after adding tokens, pad labels with -100, and truncate rows to the model's "
            "length. CUDA_LAUNCH_BLOCKING=1, or the same batch on the CPU, gives the exact line."
        ),
        ("unspecified launch failure", "launch timed out"): (
            "Look in that node's `dmesg` for an Xid: if there is one, or it is always the same GPU, exclude the node "
            "and resume. Otherwise CUDA_LAUNCH_BLOCKING=1 shows the kernel."
        ),
        ("unhandled cuda error", "ncclUnhandledCudaError"): (
            "Run with NCCL_DEBUG=INFO and pass that log: its warning names the call. Most often the GPU has no memory "
            "left for NCCL, so lower the batch size; or the driver is older than this NCCL needs. NCCL_P2P_DISABLE=1 "
            "and NCCL_NVLS_ENABLE=0 each rule out one transport."
        ),
    },
    "gpu_oom": {
        ("CUDA error out of memory", "Cuda failure * out of memory", "Failed to CUDA calloc", "STATUS_ALLOC_FAILED"): (
            "This request did not go through torch's allocator. Look in `nvidia-smi` for another process on the GPU, "
            "and for ranks that all use GPU 0: load checkpoints with map_location='cpu'."
        ),
    },
    "hardware": {
        ("NODE FAILURE", "failed node"): (
            "A node went down under the job. Resubmit without it (sbatch --exclude=NODE, and --requeue for next time), "
            "and resume from the last checkpoint. `sinfo -R` gives the reason."
        ),
        ("uncorrectable ECC error", "Xid (PCI * ): 48,", "Xid (PCI * ): 94,", "Xid (PCI * ): 95,"): (
            "That GPU's memory is faulty. Exclude the node (sbatch --exclude) and resume from the last checkpoint. Its "
            "administrator should reset the GPU or reboot, and replace it if `nvidia-smi -q -d ECC` keeps counting."
        ),
        ("fallen off the bus", "GPU is lost", "Unable to determine the device handle", "Xid (PCI * ): 79,"): (
            "The node needs a reboot; if that recurs, check the GPU's power supply, cooling and seating. Meanwhile "
            "exclude the node (sbatch --exclude), and resume from the last checkpoint."
        ),
    },
    "launch_config": {
        ("system not yet initialized",): (
            "The node's NVSwitches are not up. Install nvidia-fabricmanager in exactly the driver's version, and "
            "start it: `systemctl enable --now nvidia-fabricmanager`."
        ),
        ("Driver/library version mismatch", "unsupported display driver", "forward compatibility was attempted"): (
            "The driver was updated under the running kernel: reboot the node. In a container, take CUDA's compat "
            "folder out of LD_LIBRARY_PATH."
        ),
        ("no kernel image is available",): (
            "This build has no code for this GPU. Install a torch whose torch.cuda.get_arch_list() has it (Blackwell "
            "needs CUDA 12.8 or later, as in the cu128 wheels), and rebuild extensions such as flash-attn with "
            "TORCH_CUDA_ARCH_LIST set to it."
        ),
        ("CUDA driver version is insufficient", "driver on your system is too old"): (
            "Update the NVIDIA driver, or install a torch that was built for a CUDA no newer than `nvidia-smi` shows."
        ),
        ("are busy or unavailable",): (
            "Another process holds the GPU, which is in exclusive mode. End it (`nvidia-smi` lists it), give each rank "
            "a GPU of its own, or have the mode changed: `nvidia-smi -c DEFAULT`."
        ),
        ("no NVIDIA driver", "No CUDA GPUs are available", "no GPUs found", "No supported gpu backend found"): (
            "The process sees no GPU. Ask for one (sbatch --gres=gpu:N, docker --gpus all, apptainer --nv), check "
            "CUDA_VISIBLE_DEVICES and `nvidia-smi` inside the job, and that torch.version.cuda is not None."
        ),
    },
    "exception": {
        ("CUDA unknown error", "CUDA driver initialization failed"): (
            "The driver does not answer, as after its update. Reboot the node, or reload the nvidia_uvm module, and "
            "restart the container. If `nvidia-smi` works there, check CUDA_VISIBLE_DEVICES."
        ),
        ("cuDNN Frontend error", "mha_graph"): f"cuDNN's attention cannot run this call. Turn it off: {_NO_CUDNN}.",
        ("only supports Ampere GPUs or newer",): (
            "This GPU is too old for flash attention. Load the model with attn_implementation='sdpa'."
        ),
        ("only support fp16 and bf16", "only supports fp16 and bf16"): (
            "Flash attention was given fp32. Train with precision='bf16-mixed', load the model with "
            "torch_dtype=torch.bfloat16, or use attn_implementation='sdpa'."
        ),
        ("doesn't support bf16", "does not support bfloat16", "Bfloat16 is only supported on"): (
            "bf16 needs an A100 or newer. On this GPU use fp16 (precision='16-mixed'), with the weights in fp32."
        ),
        ("out of resource shared memory",): (
            "A Triton kernel needs more on-chip memory than this GPU has. Lower its block sizes or num_stages, or do "
            "without it, as with attn_implementation='sdpa'. /dev/shm has no part in this."
        ),
    },
}
