"""A planned job, and its peak in full swing, from the trace of one forward and backward pass."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lightning_safety.compat.torch.memory import fake_ranks
from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.parallel.attention_guard import largest_safe_batch
from lightning_safety.parallel.loss.logits import Unfusable
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import make_plan
from lightning_safety.preflight.memory.allocation_trace import (
    FOREVER,
    Allocation,
    TooManySteps,
    at_moment,
    at_peak,
    pinned_size,
)
from lightning_safety.preflight.memory.dry_run import DryRun, Shard, Trace
from lightning_safety.preflight.memory.thinning import thin
from lightning_safety.preflight.tuning import Tuning

GIB = 2**30
PURPOSES = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")

# What no tensor accounts for. These are allowances; benchmarks/memory_plan.py measures the real sizes on a GPU.
_CUDA_CONTEXT = 1.0 * GIB  # with the kernels' code and cuBLAS's workspace
_NCCL_GROUP = 0.5 * GIB
_ALLOCATOR_SLACK = 0.08  # of the peak: the gaps in the blocks that torch has reserved
_HOST_PROCESS = 2.5 * GIB  # Python, torch, Lightning, transformers and CUDA's libraries

_MOST_TRACED_TOKENS = 2**19
_PATIENCE = 2500  # events in a block's forward; a transformer's takes about 200
_FOLDED_LENGTH = 64
_SET_UP = 2000  # the events that take as long as sharding the model


class Optimizer(NamedTuple):
    """What an optimizer holds, in copies of the trained weights."""

    title: str
    state: int
    temporaries: int


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", state=2, temporaries=1),  # on CUDA it takes the roots of all second moments at once
    "adamw-fused": Optimizer("AdamW(fused=True)", state=2, temporaries=0),
    "sgd": Optimizer("SGD without momentum", state=0, temporaries=0),
}


@dataclass(frozen=True)
class PlannedJob:
    options: Options
    devices: int
    gpu_bytes: float
    rows: int  # of a micro-batch
    length: int
    optimizer: Optimizer = OPTIMIZERS["adamw"]
    accumulates: bool = False
    devices_per_node: int = 8
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        self.options.topology(0, self.devices)

    @property
    def ranks_per_node(self) -> int:
        return min(self.devices, self.devices_per_node)

    @property
    def largest_peak(self) -> float:
        """Of the tensors, if the job is to fit."""
        return (self.gpu_bytes - self.overhead(0)) / (1 + _ALLOCATOR_SLACK)

    def overhead(self, peak: float) -> float:
        """What a GPU holds beside tensors of this size."""
        options, world = self.options, self.devices
        sizes = [world, world, options.context_parallel_size]
        for size in (options.tensor_parallel_size, options.expert_parallel_size):
            sizes += [size, world // size] if size > 1 else []  # FSDP has a group across each of these
        return _CUDA_CONTEXT + _NCCL_GROUP * sum(size > 1 for size in sizes) + _ALLOCATOR_SLACK * peak

    def under(self, **options: Any) -> "PlannedJob":
        return replace(self, options=replace(self.options, **options))


@dataclass(frozen=True)
class Prediction:
    """All sizes are in bytes."""

    job: PlannedJob
    passes: dict[str, int]  # a rank's tensors by purpose, at their peak in forward and backward
    update: dict[str, int]  # and in the optimizer's step
    is_forward: bool  # whether the first of those peaks is there
    share: float  # of all weights' bytes, that a rank's shards are
    host: float  # of a node
    attention_rows: int | None  # the most that one attention call can take, if the fused kernels are used

    @property
    def breakdown(self) -> dict[str, int]:
        return max(self.update, self.passes, key=lambda moment: sum(moment.values()))

    @property
    def phase(self) -> str:
        return "optimizer step" if self.breakdown is self.update else "forward" if self.is_forward else "backward"

    @property
    def peak(self) -> int:
        return sum(self.breakdown.values())

    @property
    def needed(self) -> float:
        return self.peak + self.job.overhead(self.peak)

    @property
    def fits(self) -> bool:
        return self.needed <= self.job.gpu_bytes and self.attention_rows != 0


class Predictor:
    """Predicts jobs of one model, which must be on the meta device and is used up. Get one from ``predictor``."""

    def __init__(self, model: Any, ranks: ExitStack) -> None:
        self.effort = 0  # the tracer's events so far: a measure of time that is the same on every machine
        self.known: list[Prediction] = []
        self.heads = getattr(model.config.get_text_config(), "num_attention_heads", None) or 1
        self._model, self._counts = model, thin(model)
        self._to_ask: dict[Tuning, Any] = {}  # models for ``accepts``, which changes none
        self._accepted: dict[str, bool] = {}
        self._ranks, self._devices = ranks, 0
        self._folds = False
        # Many short rows take as much memory as a few long ones, unless attention keeps its matrix of scores.
        attends = any("Attention" in type(module).__name__ for module in model.modules())
        self._may_fold = not attends or attention_of(model.config) != "eager"

    def __call__(self, job: PlannedJob) -> Prediction:
        """A layout that the strategy would refuse, or a step that cannot be traced, raises a ``ValueError``."""
        if not any(prediction.job == job for prediction in self.known):
            self.known.append(self._predict(job))
        return next(prediction for prediction in self.known if prediction.job == job)

    def accepts(self, job: PlannedJob) -> bool:
        """Whether the model's structure allows the layout. This takes no dry run."""
        if job.tuning not in self._to_ask:
            self._to_ask[job.tuning] = self._model_for(job)
        if (key := repr((job.options, job.tuning))) not in self._accepted:
            self._accepted[key] = False
            with suppress(ValueError):
                self._accepted[key] = bool(make_plan(self._to_ask[job.tuning], job.options))
        return self._accepted[key]

    def _model_for(self, job: PlannedJob) -> Any:
        """Each job gets a model of its own, so that its figure does not depend on the jobs before it."""
        job.tuning.apply(model := copy.deepcopy(self._model), job.options.compute_dtype)
        return model

    def _predict(self, job: PlannedJob) -> Prediction:
        if job.devices != self._devices:
            self._ranks.close()
            self._ranks.enter_context(fake_ranks(job.devices))
            self._devices = job.devices
        dry_run = DryRun(self._model_for(job), self._counts, job.options, job.devices)
        length = min(job.length, _FOLDED_LENGTH) if self._folds else job.length
        rows = max(1, min(job.rows * job.length, _MOST_TRACED_TOKENS) // length)
        try:
            trace = dry_run.step(rows, length, _PATIENCE if self._may_fold and not self._folds else FOREVER)
        except TooManySteps:  # a recurrent layer loops over the tokens in Python
            self._folds = True
            return self._predict(job)
        except Unfusable:
            raise
        except Exception as error:  # the model's own code can raise anything
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"{type(self._model).__name__} fails on rows of {length:,} tokens: {reason}") from error
        finally:
            self.effort += _SET_UP + dry_run.events

        scale = job.rows * job.length / (rows * length)
        allocations = _steady_state(trace, dry_run, job, scale)
        passes, moment = at_peak([allocation for allocation in allocations if allocation.start <= trace.end])
        update = at_moment(allocations, trace.end + 2)
        offloaded = trace.offloaded * scale + _offloaded(dry_run.shards, job) * job.options.cpu_offload
        limits = [largest_safe_batch(heads, n * job.length // length, size) for _, heads, n, size in trace.queries]
        return Prediction(
            job,
            {purpose: passes[purpose] for purpose in PURPOSES},
            {purpose: update[purpose] for purpose in PURPOSES},
            moment <= trace.forward_end,
            sum(s.size * s.copies for s in dry_run.shards) / sum(s.whole * s.copies for s in dry_run.shards),
            job.ranks_per_node * (_HOST_PROCESS + offloaded),
            min(limits, default=None),
        )


@contextmanager
def predictor(model: Any) -> Iterator[Predictor]:
    """This process must not be a rank itself."""
    with ExitStack() as ranks, torch.random.fork_rng(devices=[]):
        yield Predictor(model, ranks)


def _steady_state(trace: Trace, dry_run: DryRun, job: PlannedJob, scale: float) -> list[Allocation]:
    """The trace amid what outlives a step. ``scale`` is the job's tokens over those that were traced."""
    allocations = [a if a.purpose == "buffers" else replace(a, size=int(a.size * scale)) for a in trace.allocations]
    allocations.append(Allocation(dry_run.buffer_bytes, "buffers", start=0))
    if job.options.cpu_offload or job.accumulates:  # each new gradient is moved or added at once
        allocations += [Allocation(a.size, "buffers", a.start, a.start + 1) for a, _ in trace.gradients]
    if job.options.cpu_offload:
        return allocations

    trained = sum(shard.size * shard.copies for shard in dry_run.shards if shard.trained)
    allocations += [
        Allocation(sum(shard.size * shard.copies for shard in dry_run.shards), "weights", start=0),
        Allocation(trained * job.optimizer.state, "optimizer", start=0),
        Allocation(trained * job.optimizer.temporaries, "optimizer", start=trace.end + 2),
    ]
    if job.accumulates:
        return [*allocations, Allocation(trained, "gradients", start=0)]
    return [
        *allocations,
        Allocation(trained, "gradients", 0, trace.forward_end),  # Lightning clears the last step's only after forward
        *(Allocation(a.size * count, "gradients", a.start, trace.end + 1) for a, count in trace.gradients),
        Allocation(trained, "gradients", start=trace.end + 1),
    ]


def _offloaded(shards: list[Shard], job: PlannedJob) -> int:
    """A rank's share of the host. Weights and gradients are pinned."""
    pinned = sum(pinned_size(shard.size) * (1 + shard.trained) * shard.copies for shard in shards)
    trained = [shard for shard in shards if shard.trained]
    state = job.optimizer.state * sum(shard.size * shard.copies for shard in trained)
    # On the CPU, AdamW goes weight by weight, with two temporaries for each.
    return pinned + state + 2 * job.optimizer.temporaries * max((shard.size for shard in trained), default=0)
