"""How close the job is to running out of memory, on the GPUs and on the hosts."""

import math
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_safety.callbacks._shared.monitor import UNKNOWN, Monitor, RankReport, Step, require_flag
from lightning_safety.callbacks._shared.reports import Reports
from lightning_safety.callbacks._shared.stopping import Stop
from lightning_safety.compat.lightning.loop.steps import steps_left
from lightning_safety.compat.torch.memory import pinned_bytes
from lightning_safety.measure import host_memory
from lightning_safety.measure.gpu_memory import gpu_memory
from lightning_safety.measure.growth import Growth, Trend

MIB, GIB = 2**20, 2**30

# Until the limit, nothing tells a leak from a cache that will level off or be emptied. So a growing run stops as late
# as is safe: when this many more steps would cut into the share that the save may need, if the limit is near at all.
LAST_STEPS = 2
LAST_SHARE, NEAR_STEPS = 0.02, 1000
# A leak is named once it has lasted this long, or the limit is this near. One that this run would survive is named if a
# long run would not.
PROOF_STEPS, WARNING_STEPS = 32, 42
LONG_RUN_STEPS, NOTABLE_RATE = 100_000, MIB
POOL_NAMES, FULLNESS_LEVELS = 2**32, 2**20  # one number holds both, so the highest names the fullest pool
# In steps: between readings of a limit that is far off, and between searches for limits, which a running job may get.
ROOMY_INTERVAL, SEARCH_INTERVAL = 4, 16

REMEDY = (
    "Look for a list that keeps batches, outputs or losses (keep loss.item(), not the tensor), for metrics that are "
    "never reset, and for a data set that caches in its loader workers."
)


@dataclass(frozen=True)
class Node:
    """The ranks under one limit. ``rank`` is the one that grows most, or None if the growth is not in any of them."""

    ranks: np.ndarray
    used: float
    peak: float
    limit: float
    headroom: float
    pinned: float
    growth: Growth
    rank: int | None

    @classmethod
    def of(cls, columns: Mapping[str, np.ndarray], ranks: np.ndarray) -> "Node":
        first, rates = {key: float(column[ranks[0]]) for key, column in columns.items()}, columns["rate"]
        headroom = first["limit"] - first["recent_peak"]
        steady = ranks[columns["steady_steps"][ranks] > 0]
        growth, rank = Growth(float(rates[ranks].sum())), None
        if len(steady):
            rank, burst = int(steady[rates[steady].argmax()]), float(columns["burst"][ranks].sum())
            growth = Growth(float(rates[steady].sum()), int(columns["steady_steps"][rank]), burst)
        # The ranks' own growth is free of other programs' noise. But it misses files in /dev/shm and pages that forked
        # workers copy, and once room is short, whatever grows under the limit kills.
        if (
            first["pool_steady_steps"]
            and headroom < first["limit"] / 2
            and first["pool_rate"] > 2 * rates[steady].sum()
        ):
            growth, rank = Growth(first["pool_rate"], int(first["pool_steady_steps"]), first["pool_burst"]), None
        pinned = float(columns["pinned"][ranks].sum())
        return cls(ranks, first["used"], first["peak"], first["limit"], headroom, pinned, growth, rank)

    @property
    def steps_to_limit(self) -> float:
        if not self.growth.steady_steps or math.isnan(self.limit):
            return math.inf
        return max(0.0, self.headroom / self.growth.rate)

    def describe(self) -> str:
        where = f"on rank {self.rank}"
        if self.rank is None:
            where = f"on the node of rank {self.ranks[0]}, in /dev/shm, in loader workers or in another program"
        text = f"Host memory grows by {self.growth.rate / MIB:.1f} MiB a step, most of it {where}."
        if math.isnan(self.limit):
            return text
        return (
            f"{text} The node uses {self.used / GIB:.2f} of {self.limit / GIB:.2f} GiB, and at this rate will reach "
            f"that limit in about {self.steps_to_limit:,.0f} steps."
        )


class MemoryMonitor(Monitor):
    """Logs the memory of the worst rank and node, names a leak, and saves and stops before the leak kills the job.

    ======================================================  ====================================================
    ``memory/``
    ======================================================  ====================================================
    ``gpu_peak_allocated_gib``, ``gpu_peak_reserved_gib``   torch's peaks
    ``gpu_headroom_gib``, ``gpu_outside_torch_gib``         what the peak left free, and what others hold
    ``gpu_alloc_retries``                                   how often the allocator had to empty its cache
    ``host_used_gib``, ``host_limit_gib``                   of the cgroup or machine, without reclaimable cache
    ``host_pinned_gib``                                     what torch's pinned allocator holds
    ``host_growth_mib_per_step``, ``host_steps_to_limit``   the second only while the growth is steady
    ======================================================  ====================================================

    Args:
        stop_before_limit: False only warns, as suits a machine whose swap would carry the run on.

    >>> trainer = Trainer(callbacks=[MemoryMonitor()])
    """

    def __init__(self, *, stop_before_limit: bool = True) -> None:
        super().__init__()
        require_flag("stop_before_limit", stop_before_limit)
        self.stop_before_limit = stop_before_limit

    @override
    def _forget(self) -> None:
        self._peaks: dict[str, float] = {}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"version": self._state_version, "peaks": dict(self._peaks)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._peaks = dict(state_dict["peaks"])

    @override
    def _begin(self, trainer: Trainer) -> None:
        self._footprint, self._own_trend, self._pool_trend = host_memory.Footprint(), Trend(), Trend()
        self._host, self._pool_name = socket.gethostname(), ""
        self._pool: host_memory.Pool | None = None
        self._worst: Node | None = None
        self._retries: list[float] = []
        self._reading: RankReport = {}
        self._peak, self._ranks_in_pool = UNKNOWN, trainer.world_size

    @override
    def _measure(self, step: Step) -> None:
        self._reading = self._host_report(step) | {"steps_left": steps_left(step.trainer), "pinned": UNKNOWN}

    @override
    def _is_due(self, step: Step) -> bool:
        return False

    @override
    def _has_news(self) -> bool:
        """Whether a warning or a stop could follow, if all ranks under this one's limit grow as it does."""
        own = self._reading
        if not own or not (steady_steps := max(own["steady_steps"], own["pool_steady_steps"])):
            return False
        of_ranks = own["rate"] * self._ranks_in_pool if own["steady_steps"] else 0.0
        rate = max(of_ranks, own["pool_rate"] if own["pool_steady_steps"] else 0.0)
        to_limit = (own["limit"] - own["recent_peak"]) / rate
        is_notable = to_limit < own["steps_left"] or (rate >= NOTABLE_RATE and not to_limit >= LONG_RUN_STEPS)
        return to_limit <= NEAR_STEPS or (is_notable and steady_steps >= PROOF_STEPS and not self._said["leak"])

    @override
    def _report(self, step: Step) -> RankReport:
        if not step.is_shared:
            return {}
        own, device = self._reading, step.trainer.strategy.root_device
        is_blind = math.isnan(own["limit"])
        level = 0 if is_blind else int(min(1, own["used"] / own["limit"]) * FULLNESS_LEVELS)
        report = {"fullness": level * POOL_NAMES + own["pool"], "is_blind": is_blind}
        if device.type == "cuda" and (step.is_logged or step.is_final):
            own["pinned"] = UNKNOWN if (pinned := pinned_bytes()) is None else pinned
            report |= gpu_memory(device)
        return own | report

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        if not reports:
            return
        grows = reports.highest("steady_steps") or reports.highest("pool_steady_steps")
        self._worst = node = self._most_endangered(reports) if grows else self._fullest(reports)
        self._peak = UNKNOWN
        if reports.highest("is_blind"):
            self._explain("a node's use and limit", f"rank {reports.highest_rank('is_blind')} cannot read its cgroup.")
        metrics = {
            "host_used_gib": node.used / GIB,
            "host_limit_gib": node.limit / GIB,
            "host_growth_mib_per_step": node.growth.rate / MIB,
            "host_steps_to_limit": node.steps_to_limit,
        }
        if "retries" in reports:
            metrics |= {"host_pinned_gib": node.pinned / GIB} | self._review_gpus(step, reports)
        highs = metrics | {"host_used_gib": node.peak / GIB}
        for key in ("host_used_gib", "gpu_peak_allocated_gib", "gpu_peak_reserved_gib"):
            if highs.get(key, UNKNOWN) > self._peaks.get(key, 0.0):
                self._peaks[key] = highs[key]
        step.metrics |= {f"memory/{key}": value for key, value in metrics.items()}
        if node.growth.steady_steps and not step.is_final:
            self._act_on_growth(step, node, steps_to_end=reports.lowest("steps_left"))

    @override
    def _summary(self) -> str | None:
        parts, peaks, node = [], self._peaks, self._worst
        if "gpu_peak_allocated_gib" in peaks:
            allocated, reserved = peaks["gpu_peak_allocated_gib"], peaks["gpu_peak_reserved_gib"]
            parts.append(f"GPU peak {allocated:.1f} GiB ({reserved:.1f} GiB reserved)")
        if node is not None and "host_used_gib" in peaks and math.isfinite(node.limit):
            parts.append(f"host peak {peaks['host_used_gib']:.1f} of {node.limit / GIB:.1f} GiB")
        if node is not None and node.growth.steady_steps >= PROOF_STEPS:
            parts.append(f"host memory growing by {node.growth.rate / MIB:.1f} MiB a step")
        return f"Memory: {', '.join(parts)}" if parts else None

    def _fullest(self, reports: Reports) -> Node:
        """A collective call, unless all ranks are under one limit. It names no ranks, since none is to blame."""
        assert self._hosts is not None
        if reports.lowest("pool") < reports.highest("pool"):
            is_in = self._reading["pool"] == reports.highest("fullness") % POOL_NAMES
            nothing = dict.fromkeys(self._reading, UNKNOWN) | {"rate": 0.0, "pinned": 0.0}
            (reports,) = Reports.share(self._hosts, [self._reading if is_in else nothing])
        used, peak, limit, recent_peak = map(reports.highest, ("used", "peak", "limit", "recent_peak"))
        pinned, growth = reports.total("pinned"), Growth(reports.total("rate"))
        return Node(np.empty(0, int), used, peak, limit, limit - recent_peak, pinned, growth, None)

    def _most_endangered(self, reports: Reports) -> Node:
        """Of the nodes that grow, and the fullest. A collective call."""
        columns = dict(zip(self._reading, reports.by_rank(*self._reading), strict=True))
        pools = columns["pool"]
        self._ranks_in_pool = int(np.sum(pools == self._reading["pool"]))
        is_suspect = columns["steady_steps"] + columns["pool_steady_steps"] > 0
        is_suspect[reports.highest_rank("fullness")] = True
        nodes = (Node.of(columns, np.flatnonzero(pools == pool)) for pool in dict.fromkeys(pools[is_suspect].tolist()))
        return min(nodes, key=_danger)

    def _host_report(self, step: Step) -> RankReport:
        self._own_trend.add(self._footprint.read())
        own, pooled = self._own_trend.growth() or Growth(UNKNOWN), None
        used = limit = recent_peak = UNKNOWN
        if (pool := self._read_pool(step)) is not None:
            if pool.name != self._pool_name:
                self._pool_name, self._pool_trend = pool.name, Trend()
            self._pool_trend.add(pool.used)
            used, limit, recent_peak = pool.used, pool.limit, self._pool_trend.recent_peak()
            self._peak = self._peak if self._peak > used else used  # since the last review
            pooled = self._pool_trend.growth() if pool.headroom < limit / 2 else None
        return {
            "pool": zlib.crc32(f"{self._host}:{self._pool_name}".encode()),
            "used": used,
            "peak": self._peak,
            "limit": limit,
            "recent_peak": recent_peak,
            **vars(own),
            **{f"pool_{name}": value for name, value in vars(pooled or Growth(UNKNOWN)).items()},
        }

    def _read_pool(self, step: Step) -> host_memory.Pool | None:
        has_room = self._pool is not None and self._pool.headroom > self._pool.limit / 2
        if has_room and not step.is_logged and step.number % ROOMY_INTERVAL:
            return self._pool
        try:
            if self._pool is None or step.number % SEARCH_INTERVAL == 0:
                self._cgroups = host_memory.limiting_cgroups()
            self._pool = host_memory.tightest_pool(self._cgroups)
        except host_memory.UNREADABLE as error:
            self._explain("a node's use and limit", f"the cgroup cannot be read ({error!r}).")
            self._pool = None
        return self._pool

    def _act_on_growth(self, step: Step, node: Node, steps_to_end: float) -> None:
        to_limit = node.steps_to_limit
        is_fatal = to_limit < steps_to_end
        coming = max(LAST_STEPS * node.growth.rate, node.growth.burst)
        is_imminent = node.headroom - coming < LAST_SHARE * node.limit and to_limit <= NEAR_STEPS
        is_proven = node.growth.steady_steps >= PROOF_STEPS or (is_fatal and to_limit <= WARNING_STEPS)
        is_notable = node.growth.rate >= NOTABLE_RATE and (to_limit < LONG_RUN_STEPS or math.isnan(node.limit))
        if is_proven and (is_fatal or is_notable):
            self._warn_once(step, "leak", f"{node.describe()} {REMEDY}")
        if is_fatal and is_imminent and self.stop_before_limit and step.stop is None:
            message = (
                f"Stopped after step {step.number}, before the host runs out of memory. {node.describe()} {REMEDY}"
            )
            step.stop = Stop("host_oom", node.ranks.tolist() if node.rank is None else [node.rank], message)

    def _review_gpus(self, step: Step, reports: Reports) -> dict[str, float]:
        most = reports.highest
        self._retries = [*self._retries[-2:], most("retries")]
        # A few retries at the start are normal. Ones that keep coming stall every rank, and come before an error.
        if len(self._retries) == 3 and self._retries[0] < self._retries[1] < self._retries[2]:
            self._warn_once(
                step,
                "retries",
                f"The GPU of rank {reports.highest_rank('retries')} is nearly full: its allocator has had to "
                f"empty its cache {most('retries'):.0f} times. Use a smaller micro-batch or activation "
                "checkpointing, or, if lengths vary, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            )
        return {
            "gpu_peak_allocated_gib": most("peak_allocated") / GIB,
            "gpu_peak_reserved_gib": most("peak_reserved") / GIB,
            "gpu_headroom_gib": reports.lowest("headroom") / GIB,
            "gpu_outside_torch_gib": most("outside_torch") / GIB,
            "gpu_alloc_retries": most("retries"),
        }


def _danger(node: Node) -> tuple[float, bool, float]:
    """Sorts first the node that will reach its limit soonest, then one that grows, then the fullest."""
    return node.steps_to_limit, not node.growth.steady_steps, 0.0 if math.isnan(node.limit) else -node.used / node.limit
