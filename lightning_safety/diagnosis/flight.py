"""The dumps of torch's flight recorder, in which each rank lists its last collectives, on NCCL or on gloo."""

import io
import json
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lightning_safety.diagnosis.evidence import Evidence, Weight
from lightning_safety.diagnosis.ranks import name_ranks

HOSTS_CHANNEL = "lightning_safety"  # the description of a group whose messages gloo numbers unlike on each rank
STUCK, WAITING = "has not reached a collective that its host has queued", "waits in a collective"
_PICKLED_DICT = b"\x80\x02}"
_RANK = re.compile(r"(?<!\d)(\d{1,7})(?:\.pkl|\.pickle)?$")
_DEFAULT_GROUP = "0"
_LARGEST = 2**28
_LAST = (0, float("inf"))  # after the crash records, which know more
_EQUAL_SIZES = re.compile("all_?reduce|broadcast|_base")  # the collectives to which all ranks give as much


@dataclass(frozen=True)
class Call:
    number: int
    what: str
    is_open: bool


@dataclass(frozen=True)
class Dump:
    """Of each group, a rank's open collectives and the last one before them."""

    rank: int
    calls: dict[str, list[Call]]
    members: dict[str, list[int]]  # NCCL's dumps have them
    gpu: str


def gpu_state(status: Mapping[str, Mapping[str, Any]]) -> str:
    """``STUCK``, ``WAITING`` or nothing, from the ``pg_status`` of a rank that stands still.

    A host queues collectives far ahead of its GPU, so only their starts show which GPU the others wait for.
    """
    stages = ("enqueued", "started", "completed")
    groups = [[int(group[f"last_{stage}_collective"]) for stage in stages] for group in status.values()]
    if any(started > completed for _, started, completed in groups):
        return WAITING
    return STUCK if any(enqueued > max(completed, 0) for enqueued, _, completed in groups) else ""


def stuck_gpus(states: Mapping[int, str]) -> list[int]:
    """Unless some GPU is seen to wait, the starts may simply not be recorded."""
    return sorted(rank for rank, state in states.items() if state == STUCK) if WAITING in states.values() else []


def untimed(states: Collection[str]) -> list[str]:
    """A line of evidence, if GPUs have open collectives and none is seen to have started one."""
    hint = "the GPUs have open collectives; with TORCH_NCCL_ENABLE_TIMING=1, one that is stuck would be named"
    return [hint] if STUCK in states and WAITING not in states else []


def laggards(begun: Mapping[int, Mapping[str, int]]) -> list[int] | None:
    """Who is waited for, by the collectives that each rank has begun in each group. None if all are level.

    A waiting rank has begun a collective that another has not. So the one at fault lags, and leads nowhere.
    """
    counts = defaultdict(list)
    for groups in begun.values():
        for group, count in groups.items():
            counts[group].append(count)
    spans = {group: (min(numbers), max(numbers)) for group, numbers in counts.items()}
    lagging = {rank for rank, groups in begun.items() if any(n < spans[group][1] for group, n in groups.items())}
    leading = {rank for rank, groups in begun.items() if any(n > spans[group][0] for group, n in groups.items())}
    return sorted(lagging - leading) if lagging else None


def is_dump(path: Path) -> bool:
    """The user chooses the start of its name, and torch adds the rank."""
    if not _RANK.search(path.name) or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(_PICKLED_DICT) and (b"version" in start or b"entries" in start)


def family(path: Path) -> Path:
    """The same for one backend's dumps of all ranks, whichever host's folder they are in."""
    return Path(_RANK.sub("", path.name))


def read_all(paths: list[Path], remark: Callable[[str], None]) -> list[Dump]:
    dumps = []
    for path in paths:
        try:
            dumps.append(_read(path))
        except Exception as error:  # a damaged pickle may raise anything
            remark(f"skipped {path}, which is torn or not a flight recorder's dump: {error!r}")
    return dumps


def examine(dumps: list[Dump]) -> list[Evidence]:
    """What one backend's dumps show. They show nothing if no collective is open."""
    waits = [(dump.rank, group, call) for dump in dumps for group, calls in dump.calls.items() for call in calls]
    if not (waits := [wait for wait in waits if wait[2].is_open]):
        return []
    if mismatch := _mismatch(dumps):
        return [mismatch]
    if behind := stuck_gpus({dump.rank: dump.gpu for dump in dumps}):
        why = f"the GPU of {name_ranks(behind)} {STUCK}"
    elif behind := laggards(_begun(dumps)) or []:
        why = f"{name_ranks(behind)} did not call it"
    else:
        expected = {rank for dump in dumps for rank in dump.members.get(waits[0][1], [])}
        missing = sorted(expected - {dump.rank for dump in dumps})
        behind = missing if len(missing) <= len(dumps) else []
        why = f"there is no dump of {name_ranks(behind)}" if behind else "no rank in these dumps is behind the others"
    _, group, call = next((wait for wait in waits if wait[0] not in behind), waits[0])
    waiting = sorted({rank for rank, other, at in waits if (other, at.number) == (group, call.number)} - set(behind))
    quote = f"flight recorder: collective {call.number} of group {group}, {call.what}, is open"
    quote += f" on {name_ranks(waiting)}\n{why}" if waiting else f"\n{why}"
    if behind:
        return [Evidence("hang", Weight.DEATH, quote, tuple(behind), _LAST)]
    quote = "\n".join([quote, *untimed({dump.gpu for dump in dumps})])
    return [Evidence("hang", Weight.OUTSIDE, quote, tuple(waiting), _LAST, waiting=True)]


def _begun(dumps: list[Dump]) -> dict[int, dict[str, int]]:
    """A rank that has yet to make a group's first call has no entry for it."""
    begun = {dump.rank: {group: calls[-1].number for group, calls in dump.calls.items()} for dump in dumps}
    members = {group: d.members[group] for d in dumps for group, calls in d.calls.items() if calls[-1].is_open}
    for group, ranks in members.items():
        for rank in begun.keys() & (begun if group == _DEFAULT_GROUP else ranks):
            begun[rank].setdefault(group, 0)
    return begun


def _mismatch(dumps: list[Dump]) -> Evidence | None:
    """The first open collective that is one thing on some ranks, and another on others. The fewer are blamed."""
    callers: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    for dump in dumps:
        for group, calls in dump.calls.items():
            for call in calls:
                callers[call.number, group][dump.rank] = call.what
    still_open = {(call.number, group) for d in dumps for group in d.calls for call in d.calls[group] if call.is_open}
    for (number, group), what in sorted(callers.items()):
        if (number, group) in still_open and len(kinds := Counter(what.values()).most_common()) > 1:
            sides = [f"{kind} on {name_ranks(sorted(r for r in what if what[r] == kind))}" for kind, _ in kinds[:3]]
            odd = sorted(rank for rank in what if what[rank] != kinds[0][0] or kinds[0][1] == kinds[1][1])
            quote = f"flight recorder: collective {number} of group {group} is {', but '.join(sides)}"
            return Evidence("collective_mismatch", Weight.ERROR, quote, tuple(odd), _LAST, explains=("hang",))
    return None


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, where a dump holds plain data alone")


def _read(path: Path) -> Dump:
    with path.open("rb") as file:
        stored = _PlainData(io.BytesIO(file.read(_LARGEST))).load()
    configs = {name: json.loads(config["ranks"]) for name, config in stored.get("pg_config", {}).items()}
    entries: dict[str, dict[int, Call]] = defaultdict(dict)  # coalesced calls share a number
    members: dict[str, list[int]] = {}
    for entry in stored["entries"]:
        if entry.get("is_p2p") or entry["process_group"][1] == HOSTS_CHANNEL:
            continue
        group, number = entry["process_group"][0], int(entry["collective_seq_id"])
        ranks = [int(rank) for rank in configs.get(group, [])]
        first = min(ranks, default=0)
        group = f"{group}@{first}" if first else str(group)  # disjoint groups may share a name
        # gloo leaves a finished collective "scheduled", and NCCL retires one that has timed out.
        is_done = entry["retired"] if entry["profiling_name"].startswith("gloo") else entry["state"] == "completed"
        entries[group][number], members[group] = Call(number, _describe(entry), not is_done), ranks
    calls = {group: _last_ones(sorted(by.values(), key=lambda call: call.number)) for group, by in entries.items()}
    found = _RANK.search(path.name)
    return Dump(int(found[1]) if found else 0, calls, members, gpu_state(stored.get("pg_status", {})))


def _last_ones(calls: list[Call]) -> list[Call]:
    first_open = next((index for index, call in enumerate(calls) if call.is_open), len(calls))
    return calls[max(0, first_open - 1) :]


def _describe(entry: Mapping[str, Any]) -> str:
    name = str(entry["profiling_name"]).partition(":")[2]
    return f"{name} of {entry['input_sizes']}" if _EQUAL_SIZES.search(name) and "barrier" not in name else name
