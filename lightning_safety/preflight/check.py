"""The proof of ``verify`` from a config alone, on local CPU ranks."""

import multiprocessing
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from lightning_safety.compat.transformers import quantization
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import make_plan
from lightning_safety.parallel.plan.summary import describe_stacks
from lightning_safety.preflight.limits import fewest_ranks
from lightning_safety.preflight.source import build_model, load_config, quietly
from lightning_safety.preflight.tuning import Tuning
from lightning_safety.preflight.verify import PROVED, name_layout, verify

_MOST_RANKS = 4
_TIMEOUT = timedelta(minutes=2)


class NotProved(Exception):
    """The layout is refused, or no twin could show that it is exact. The message says which, and why."""


@quietly()
def check(name: str, options: Options, tuning: Tuning, trust_remote_code: bool = False) -> list[str]:
    """How the layout splits the model, and that it is exact. Unreadable input raises a ``ValueError``."""
    config = load_config(name, trust_remote_code)
    model = build_model(config, trust_remote_code)
    stored = quantization.stored_settings(config)
    tuning.for_config(config).apply(model, options.compute_dtype)
    try:
        lines = describe_stacks(make_plan(model, options), options)
    except ValueError as refusal:
        raise NotProved(refusal) from None

    if stored and quantization.method(stored) != quantization.FOUR_BITS:
        lines.append("its stored weights are quantized, which the strategy refuses: load them dequantized")
    if (local := _on_few_ranks(options)) != options:
        lines.append(f"sizes checked for {name_layout(options)}; the twin runs on fewer ranks")
    verdicts = _launch(model, local) or [f"{type(model).__name__} has no layers to shard one by one"]
    if failed := [verdict for verdict in verdicts if not verdict.startswith(PROVED)]:
        raise NotProved(failed[0])
    return lines + verdicts


def _on_few_ranks(options: Options) -> Options:
    """The same kinds of split in the fewest parts. A factor of a size that divides the model divides it too."""
    if fewest_ranks(vars(options)) <= _MOST_RANKS:
        return options
    tensor, experts = map(_least_factor, (options.tensor_parallel_size, options.expert_parallel_size))
    context = max(2, experts) if options.context_parallel_size > 1 else 1  # the same ranks share out the experts
    return replace(options, tensor_parallel_size=tensor, context_parallel_size=context, expert_parallel_size=experts)


def _least_factor(size: int) -> int:
    return next((factor for factor in range(2, size + 1) if size % factor == 0), 1)


def _launch(model: nn.Module, options: Options) -> list[str]:
    """Rank 0's verdicts. The ranks are forked, so they share the imports, the model and any remote code."""
    size = max(2, fewest_ranks(vars(options)))
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        receiver, sender = forking.Pipe(duplex=False)
        arguments = (size, Path(folder, "rendezvous"), model, options, sender)
        ranks = [forking.Process(target=_rank, args=(rank, *arguments), daemon=True) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            sender.close()
            with suppress(EOFError):
                return receiver.recv()
            raise NotProved(f"The {size} local ranks ended without a verdict.")
        finally:
            for process in filter(lambda process: process.pid, ranks):
                process.kill()
                process.join()


def _rank(rank: int, size: int, rendezvous: Path, model: nn.Module, options: Options, sender: Connection) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(os.fsencode(rendezvous), size)  # type: ignore[arg-type]  # a URL would garble an accent
    dist.init_process_group("gloo", timeout=_TIMEOUT, world_size=size, rank=rank, store=store)
    try:
        verdicts = verify(model, build_mesh(options.topology(rank, size), torch.device("cpu"), _TIMEOUT), options)
    except ValueError as refusal:
        verdicts = [str(refusal)]
    dist.barrier()
    if rank == 0:
        sender.send(verdicts)
