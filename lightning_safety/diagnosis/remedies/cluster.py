"""Remedies for launchers, schedulers, the network and the limits of a host."""

_OPEN_FILES = (
    "Raise the limit on open files before the launch: `ulimit -n 65536` (docker: --ulimit nofile=65536). Each tensor "
    "from a loader worker holds one, so where you cannot, call "
    "torch.multiprocessing.set_sharing_strategy('file_system'), lower num_workers, and clone tensors that you keep."
)
_HOST_NAME = (
    "The host's name does not resolve. Add every node to /etc/hosts, or give MASTER_ADDR as an IP address (127.0.0.1 "
    "on one node; torchrun also takes --local-addr), and set GLOO_SOCKET_IFNAME to the interface between the nodes."
)
_RENDEZVOUS = (
    "Give all nodes the same MASTER_ADDR and MASTER_PORT (or --rdzv-endpoint), naming the first node as `hostname` "
    "prints it there. It must resolve on every node, not to 127.0.1.1 (see /etc/hosts), and the firewall must let the "
    "port through."
)

REMEDIES = {
    "launch_config": {
        ("Too many open files", "items of ancdata"): _OPEN_FILES,
        ("ibv_reg_mr", "ibv_reg_mr_iova2", "ibv_create_qp", "ibv_create_cq"): (
            "InfiniBand could not lock memory. Set `ulimit -l unlimited` on every node before the launch (docker: "
            "--ulimit memlock=-1; SLURM hands on the login node's limit unless srun has --propagate=NONE). If it is "
            "unlimited already, load the nvidia-peermem module. NCCL_IB_DISABLE=1 gets by without InfiniBand, slowly."
        ),
        ("can't start new thread", "pthread_create failed", "Thread creation failed"): (
            "Raise the limit on processes and threads, `ulimit -u` (docker: --pids-limit), or start fewer: set "
            "OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and TOKENIZERS_PARALLELISM=false, and lower num_workers."
        ),
        ("Address already in use", "EADDRINUSE"): (
            "Set MASTER_PORT to a free port (torchrun: --master-port, or --standalone on one node; accelerate: "
            "--main_process_port), or kill the earlier run that holds this one: `lsof -i :PORT` names it. Under SLURM, "
            "start one torchrun on each node, not one for each GPU."
        ),
        ("Duplicate GPU detected", "invalid usage"): (
            "Two ranks seem to share a GPU. Start no more ranks on a node than it has GPUs (--nproc-per-node), "
            "call torch.cuda.set_device(LOCAL_RANK) before the first collective, and let every rank see all of the "
            "node's GPUs: do not narrow CUDA_VISIBLE_DEVICES, and under SLURM use --gpus-per-node, not --gpus-per-task."
        ),
        ("invalid device ordinal", "But your machine only has"): (
            "A rank asked for a GPU that it cannot see. Make devices or --nproc-per-node match the GPUs in "
            "CUDA_VISIBLE_DEVICES, which are numbered from 0, and pick them by LOCAL_RANK, not RANK. Under SLURM use "
            "--gpus-per-node or --gpu-bind=none, since --gpus-per-task shows each rank only one."
        ),
        (
            "in Lightning, but the number of * does not match",
            "does not match the world size",
            "in your SLURM bash script",
        ): (
            "Make the counts agree. Under SLURM, set --ntasks-per-node (not --ntasks) to the Trainer's devices and "
            "--nodes to its num_nodes, and start the script with srun. Under torchrun, these are --nproc-per-node and "
            "--nnodes."
        ),
        ("environment variable * expected, but not set", "Default process group has not been initialized"): (
            "Start the script with torchrun or srun, which provide RANK, WORLD_SIZE and MASTER_ADDR, and make no "
            "distributed call (a DistributedSampler is one) before init_process_group. In Lightning, move such code "
            "to setup() or train_dataloader(); for one process, guard it with torch.distributed.is_initialized()."
        ),
        ("has already checked in",): (
            "Two processes have the same rank. Give each node its own node rank, and start one launcher on each: under "
            "SLURM, either srun with one task for each GPU, or torchrun with one task for each node."
        ),
        ("no socket interface found",): (
            "NCCL_SOCKET_IFNAME names no interface of this node. Set it to one that `ip addr` lists, or unset it."
        ),
        ("never arrived",): (
            "Read that host's own log. If there is none, the launcher never started it, or the host is down. If the "
            "script started there, it failed or was still busy before trainer.fit, or it cannot reach MASTER_ADDR. "
            "The others wait for it until the strategy's timeout. Exclude a node that is named again."
        ),
        ("gai error",): _HOST_NAME,
        ("clients joined", "Timed out initializing process group", "RendezvousTimeoutError"): (
            "Some ranks never came. Under SLURM, start the script with srun, with --ntasks-per-node equal to devices "
            "and --nodes equal to num_nodes. Elsewhere run the launcher on every node, each with its own node rank, "
            f"and check that the world size is the number of processes. {_RENDEZVOUS}"
        ),
        ("client socket has timed out",): _RENDEZVOUS,
    },
    "network": {
        ("The hosts cannot connect to each other",): (
            "On each host, set GLOO_SOCKET_IFNAME to an interface that the others can reach, or unset it to get the "
            "one that reaches the rendezvous address. The firewall must allow all ports between the nodes."
        ),
        ("s; cut off:", "s; out of touch:"): (
            "The link of that host went down, or the host did. Look at `ip link` and `dmesg` there, and at its port "
            "of the switch. Exclude the node, and resume from the last checkpoint."
        ),
        (
            "Unable to find address for",
            "Unable to find interface for",
            "connectFullMesh",
            "Gloo * Connection refused",
        ): (
            "Set GLOO_SOCKET_IFNAME on every node to the interface that joins the nodes, as `ip addr` lists it (lo on "
            "one node). gloo ignores NCCL_SOCKET_IFNAME, and takes the address of the host's name, which is often "
            "127.0.1.1 in /etc/hosts."
        ),
        ("Got completion from peer", "Got completion with error", "ibv_modify_qp"): (
            "The InfiniBand or RoCE cards cannot reach each other. At a job's start, set NCCL_IB_GID_INDEX to "
            "the RoCE v2 entry of `show_gids` (often 3), and NCCL_IB_HCA to the cards that are linked. If it ran for a "
            "while, a rank died or a link dropped: set NCCL_IB_TIMEOUT=22, and exclude a node that is named again. "
            "NCCL_IB_DISABLE=1 gets by over TCP, slowly."
        ),
        ("Got async event port error",): (
            "An InfiniBand link went down. Check the port with `ibstat`, exclude that node or leave the card out of "
            "NCCL_IB_HCA, and resume. NCCL_IB_TIMEOUT=22 rides out short drops."
        ),
        ("gai error", "Name or service not known", "failure in name resolution"): _HOST_NAME,
        ("socketStartConnect", "socketPollConnect", "No route to host", "Network is unreachable", "Net Connect to"): (
            "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on every node to the interface that joins the nodes, as `ip "
            "addr` lists it: the default may be docker0 or another that leads nowhere. The firewall must allow all "
            "ports between the nodes. NCCL_DEBUG=INFO shows which interface was taken."
        ),
        ("RendezvousConnectionError",): (
            f"If the job was running, its first node died: pass that node's log too. If it never started: {_RENDEZVOUS}"
        ),
        ("ncclSystemError", "unhandled system error", "ncclInternalError"): (
            "If no rank failed earlier, run with NCCL_DEBUG=INFO and pass that log: its warning names the call. Most "
            "often, a container needs --shm-size=16g and --ulimit memlock=-1, or NCCL_SOCKET_IFNAME must name the "
            "interface between the nodes. NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 each rule out one transport."
        ),
    },
    "hang": {
        ("has not reached a collective that its host has queued",): (
            "A kernel on that GPU does not end, so the stack shows only where its host came to wait. Look for an Xid "
            "in that node's `dmesg`, and exclude the node if there is one or if it is named again. Otherwise "
            "CUDA_LAUNCH_BLOCKING=1 makes the stack show the kernel."
        ),
        ("has fallen silent",): (
            "That rank no longer writes its record: its process is stopped or holds the GIL, or its host froze, died "
            "or lost its link. If the whole host is silent, exclude it and resume from the last checkpoint."
        ),
        ("SeqNum=1",): (
            "The very first collective never ended. If the GPUs stood at 100%, they cannot reach each other: set "
            "NCCL_P2P_DISABLE=1 (the lasting cure is to turn off IOMMU or PCIe ACS), and between nodes set "
            "NCCL_SOCKET_IFNAME. If one rank was still loading or tokenizing, do that before the job, or raise the "
            "strategy's timeout (ddp_timeout in transformers)."
        ),
        ("ALLREDUCE NumelIn=1 NumelOut=1",): (
            "The ranks waited in a barrier, or to average one number. If one was saving, evaluating or tokenizing "
            "alone, raise the strategy's timeout (ddp_timeout in transformers), or do that outside the job. Otherwise "
            "one skipped the call: all ranks need equally many batches, and all must call save_checkpoint and "
            "self.log(sync_dist=True)."
        ),
        ("Watchdog caught collective operation timeout", "Timed out waiting #ms for"): (
            "Look at the rank that is behind, not at those that wait. Usually it skipped a collective: it had fewer "
            "batches, left out a branch or an expert, or was alone in saving, generating or logging with "
            "sync_dist=True. Watchdog names that rank and shows its stack. Raise the timeout (ddp_timeout in "
            "transformers) only if the work is meant to take that long."
        ),
        ("watchdog got stuck",): (
            "A rank blocked NCCL's watchdog, in a CUDA call or with the GIL held. If it was compiling or saving, raise "
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC, or set TORCH_NCCL_ENABLE_MONITORING=0. Otherwise look at that node's "
            "`dmesg` for a fault of the GPU."
        ),
        ("wait timeout after #ms", "Socket Timeout"): (
            "One rank, usually rank 0, came too late to a group's first collective. If it was loading or tokenizing, "
            "do that before the job, or raise the strategy's timeout (ddp_timeout in transformers). If it died, pass "
            "its log too. Between nodes, check MASTER_ADDR and NCCL_SOCKET_IFNAME."
        ),
        ("DataLoader timed out",): (
            "A loader worker is stuck. Run with num_workers=0 to see where. If that cures it, the worker inherited a "
            "lock: pass multiprocessing_context='spawn'. If the storage is just slow, raise the loader's timeout."
        ),
    },
    "preempted": {
        ("Received 1 death signal", "got signal 1", "SIGHUP"): (
            "The terminal or the SSH session closed, and the job got a SIGHUP. Run it in tmux or screen, or under "
            "setsid or sbatch. nohup is not enough, since torchrun handles that signal itself. Then resume from the "
            "last checkpoint."
        ),
        ("Received 2 death signal", "got signal 2", "SIGINT"): (
            "The job got a SIGINT, as from Ctrl-C in the terminal that started it, which reaches a job in the "
            "background too. Run it in tmux or under setsid, and resume from the last checkpoint."
        ),
        ("DUE TO TIME LIMIT", "job killed walltime", "TERM_RUNLIMIT"): (
            "The job reached its time limit. Ask for more (sbatch --time), or resume from the last checkpoint in a new "
            "job. With --signal=SIGUSR1@300, PreemptionCheckpoint saves one just before the end."
        ),
        ("DUE TO PREEMPTION", "DUE TO JOB REQUEUE"): (
            "The scheduler took the nodes back. Submit with --requeue, and resume with ckpt_path='last'. "
            "PreemptionCheckpoint saves when the signal comes, if the partition grants time for that."
        ),
    },
    "shared_memory": {
        ("unable to open shared memory object",): f"{_OPEN_FILES} If that is not it, enlarge /dev/shm (--shm-size).",
        ("Error while attaching to shared memory segment", "unlink shared memory"): (
            "NCCL lost a segment of /dev/shm. Set NCCL_CUMEM_HOST_ENABLE=0, and give all ranks of a node the same, "
            "large /dev/shm (--ipc=host or --shm-size=16g). Under SLURM, systemd deletes such files unless logind.conf "
            "has RemoveIPC=no. NCCL_SHM_DISABLE=1 gets by without it."
        ),
    },
    "host_oom": {
        ("unable to mmap * from file </torch_#", "unable to mmap * filename not specified"): (
            "The process has run out of memory mappings, of which each tensor from a loader worker takes one. Raise "
            "the limit (`sysctl -w vm.max_map_count=1048576`), clone tensors that you keep, or lower num_workers."
        ),
        ("unable to mmap",): (
            "The file does not fit the address space that the process may use. Lift `ulimit -v`, ask for more memory, "
            "or allow overcommit (`sysctl -w vm.overcommit_memory=1`)."
        ),
        ("DataLoader worker * killed by signal Killed",): (
            "The kernel killed a loader worker for want of memory. Lower num_workers and prefetch_factor, or ask for "
            "more (--mem). If it took hours, hold the data set in NumPy or Arrow arrays: every worker gradually copies "
            "a Python list or dict."
        ),
        ("oom-kill", "oom_kill", "Exceeded job memory limit", "task # Out Of Memory", "OOMKilled", "TERM_MEMLIMIT"): (
            "The job passed its own limit of host memory. Ask for more (sbatch --mem, where --mem=0 is the whole node; "
            "on Kubernetes, limits.memory). Or need less: lower num_workers, turn off CPU offload, keep checkpoints "
            "sharded, and load with lightning_safety.from_pretrained, so that no rank holds the whole model."
        ),
        ("-9", "SIGKILL", "signal 9", "code 137", "Killed"): (
            "The process got a SIGKILL, most likely from the kernel for want of memory: `dmesg -T` or `sacct` confirms "
            "it. If it happened during a save or a load, keep checkpoints sharded, as strategy='fsdp2_safe' does, so "
            "that no rank gathers the whole model and optimizer. Otherwise ask for more memory (--mem), lower "
            "num_workers, and turn off CPU offload if the GPUs have room. MemoryMonitor shows growth from step to step."
        ),
    },
    "killed": {
        ("there is no record of",): (
            "That host probably died. If it is up, pass its folder and its log too. Otherwise exclude it, and resume "
            "from the last checkpoint."
        ),
        ("DataLoader worker * exited unexpectedly",): (
            "Run with num_workers=0 to see the worker's own error. If there is none, it lacked memory: lower "
            "num_workers, enlarge /dev/shm (--shm-size), or ask for more."
        ),
        ("Segmentation fault", "SIGSEGV", "-11"): (
            "Native code crashed; run with PYTHONFAULTHANDLER=1 to see where. Usually an extension was built for "
            "another torch or CUDA: reinstall it, and unset LD_LIBRARY_PATH. If it is NCCL at the start, upgrade it, "
            "or set NCCL_P2P_DISABLE=1; if it is a loader worker, try num_workers=0."
        ),
        ("Illegal instruction",): (
            "A library was built for a newer CPU than this node's. Rebuild it there, and delete what another kind of "
            "node compiled into ~/.cache/torch_extensions."
        ),
        (
            "KeyboardInterrupt",
        ): "Somebody pressed Ctrl-C. If the job stood still, Watchdog shows which rank, and where.",
    },
    "exception": {
        ("Pin memory thread exited unexpectedly",): f"{_OPEN_FILES} pin_memory=False shows the error behind this one.",
        ("Stale file handle", "No such file or directory * triton", "No such file or directory * torchinductor"): (
            "Ranks raced for a file on a shared file system, usually in a compiler's cache. Set TRITON_CACHE_DIR and "
            "TORCHINDUCTOR_CACHE_DIR to a disk of the node, such as /tmp. If it is a data set's cache, build that once "
            "before the job."
        ),
        ("Resource temporarily unavailable",): (
            "A limit was reached, most often that on processes and threads. Raise `ulimit -u`, set OMP_NUM_THREADS=1, "
            "and lower num_workers."
        ),
        ("AF_UNIX path too long",): "Set TMPDIR to a short path, such as /tmp: loader workers put a socket there.",
        ("Cannot re-initialize CUDA in forked subprocess", "can't create new processes if CUDA is already"): (
            "Keep CUDA out of the data set and the collator, and out of a notebook before it launches ranks. Or start "
            "the processes with 'spawn', as in DataLoader(multiprocessing_context='spawn')."
        ),
        ("has finished its bootstrapping phase", "attempt has been made to start a new process"): (
            "Put the script's work under `if __name__ == '__main__':`, since spawned processes import it again."
        ),
        ("unrecognized arguments --local",): (
            "torch.distributed.launch passes --local-rank, which the script does not take. Start it with torchrun, and "
            "read LOCAL_RANK from the environment."
        ),
        ("Using RTX # series doesn't support",): "Set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1.",
    },
}
