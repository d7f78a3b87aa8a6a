"""Which host a rank ran on, and what the records say of whole hosts: one never came, was cut off, or left nothing."""

import os
import re
from dataclasses import replace
from itertools import product

from lightning_safety.diagnosis.evidence import Evidence, Finding, Weight
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.diagnosis.records import Record

_MOST_NAMED = 8
_JOINED = re.compile(r"(\d{1,5})/(\d{1,5}) clients joined")
_WAITED = re.compile(r"torchelastic/assigned_ranks/(\d{1,5})")


class Hosts:
    """The nodes of a run, each of which has equally many ranks."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        size = max((record.world_size for record in records), default=1)
        nodes = records[0].layout.get("nodes") if records else 1
        self.count = nodes if isinstance(nodes, int) and 0 < nodes <= size <= 2**20 else 1
        self._ranks_each = max(1, size // self.count)
        self._names = {node: name for record in records for node, name in enumerate(record.hosts)}
        self._names |= {self.node_of(record.rank): record.host for record in records}

    def node_of(self, rank: int) -> int:
        return rank // self._ranks_each

    def ranks_of(self, nodes: set[int]) -> list[int]:
        return [node * self._ranks_each + place for node in sorted(nodes) for place in range(self._ranks_each)]

    def name(self, ranks: list[int]) -> str:
        """``rank 9 on gpu7 (node 1)``, or only the ranks in a job on one node."""
        if self.count == 1:
            return name_ranks(ranks)
        nodes = sorted({self.node_of(rank) for rank in ranks})
        names = [f"{self._names[node]} (node {node})" if node in self._names else f"node {node}" for node in nodes]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f"{name_ranks(ranks)} on {', '.join(names[:_MOST_NAMED])}{more}"

    def locate(self, finding: Finding) -> Finding:
        """The finding, with the hosts of its ranks in its evidence."""
        if self.count == 1 or not finding.ranks or (where := self.name(finding.ranks)) in finding.evidence:
            return finding
        return replace(finding, evidence=f"{finding.evidence}\nthat is {where}")

    def never_arrived(self) -> Evidence | None:
        came = {record.rank for record in self.records}
        for witness in sorted(self.records, key=lambda record: -record.time):
            if absent := sorted(set(witness.absent) - came):
                quote = f"{headline(witness)}; never arrived: {self.name(absent)}"
                return Evidence("launch_config", Weight.DEATH, quote, tuple(absent), (0, witness.time))
        return None

    def cut_off(self) -> Evidence | None:
        """The job's store is on node 0, so each rank knows whether it can reach that node."""
        if self.count == 1:
            return None
        newest = max(self.records, key=lambda record: record.time)
        witness = next((record for record in self.records if record.cut_off), newest)
        heard_of = {self.node_of(record.rank) for record in self.records}
        lost = {self.node_of(record.rank) for record in self.records if record.cut_off} - {0}
        in_touch = {self.node_of(r.rank) for r in self.records if not r.is_silent_at(newest.time)} - lost
        verdict, weight = "cut off", Weight.DEATH
        if len(lost) > 1 and in_touch <= {0}:
            lost, why = {0}, "no other node could reach it"
        elif not lost and in_touch == {0} and len(heard_of) == self.count > 2 and not newest.saw_die:
            lost, why = {0}, "all other nodes fell silent"
        elif lost and (0 in in_touch or 0 not in heard_of):
            why = f"it could not reach {self.name([0])}, where the job's store is"
            if not in_touch:  # it may just as well be node 0 that is gone
                verdict, weight = "out of touch", Weight.SUSPECT
        else:
            return None
        ranks = self.ranks_of(lost)
        quote = f"{headline(witness)}; {verdict}: {self.name(ranks)}\n{why}"
        return Evidence("network", weight, quote, tuple(ranks), (0, witness.time))

    def unheard_of(self) -> Evidence | None:
        """The few nodes of which there is no record. A host that dies may take its disk with it."""
        missing = set(range(self.count)) - {self.node_of(record.rank) for record in self.records}
        if not missing or 2 * len(missing) > self.count:
            return None
        ranks = self.ranks_of(missing)
        quote = f"the other ranks lost touch, and there is no record of {self.name(ranks)}"
        return Evidence("killed", Weight.SUSPECT, quote, tuple(ranks))


def headline(witness: Record) -> str:
    return f"Watchdog: no progress for {witness.stall.get('seconds', witness.idle):.0f} s"


def missing_nodes(evidence: list[Evidence]) -> list[Evidence]:
    """torchrun starts no rank until all nodes have come. Node 0 counts them, and the others may give their number."""
    counted = next((item for item in evidence if _JOINED.search(item.quote)), None)
    if counted is None or not (count := _JOINED.search(counted.quote)):
        return []
    came = {0} | {int(node) for item in evidence for node in _WAITED.findall(item.quote)}
    joined, expected = int(count[1]), int(count[2])
    if len(came) != joined or not (joined > 1 and (missing := sorted(set(range(expected)) - came))):
        return []
    quote = f"{counted.quote}\nnever arrived: {name_ranks(missing).replace('rank', 'node')}, by torchrun's --node-rank"
    return [replace(counted, weight=Weight.DEATH, quote=quote, ranks=())]


def scheduled_hosts(nodes: int, node: int, host: str) -> list[str]:
    """The names of the job's nodes by SLURM's word, if its order is the job's. It knows those that never start, too."""
    listed = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    names = [name for entry in re.findall(r"(?:[^,\[]|\[[\d,-]+\])+", listed) for name in _spell_out(entry)]
    return names if len(names) == nodes and names[node].partition(".")[0] == host.partition(".")[0] else []


def _spell_out(entry: str) -> list[str]:
    """``gpu[08-10,12]`` stands for four names."""
    parts = re.split(r"\[(.*?)\]", entry)
    choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(pieces) for pieces in product(*choices)]


def _numbers(spans: str) -> list[str]:
    ends = re.findall(r"(\d+)(?:-(\d+))?", spans)
    return [str(n).zfill(len(first)) for first, last in ends for n in range(int(first), int(last or first) + 1)]
