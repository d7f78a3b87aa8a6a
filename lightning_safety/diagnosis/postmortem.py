"""What the records of one run say about its end."""

import re
import time
from dataclasses import replace

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.evidence import Evidence, Finding, JobSettings, Weight
from lightning_safety.diagnosis.flight import STUCK, laggards, stuck_gpus, untimed
from lightning_safety.diagnosis.hosts import Hosts, headline
from lightning_safety.diagnosis.logs.signatures import signatures_in
from lightning_safety.diagnosis.ranking import rank_findings
from lightning_safety.diagnosis.records import Record

_LIBRARY = re.compile(r"[/\\](?:(?:site|dist)-packages|lib[/\\]python3[.\d]*|lightning_safety)[/\\]|^<")
_DISTRIBUTED = re.compile(r"(?i:gloo|nccl|c10d)|torch[./\\](?:distributed|multiprocessing)")
_WAITING = re.compile(r"(?:torch|utilities|lightning_safety)[/\\]distributed\b")
_NEARLY_FULL = 0.95


def findings_in(records: list[Record]) -> list[Finding]:
    """The causes that a run's records show, without its logs."""
    job = JobSettings()
    return list(map(Hosts(records).locate, rank_findings(examine(records, job), job)))


def examine(records: list[Record], job: JobSettings, afterwards: bool = False) -> list[Evidence]:
    """The evidence in a run's records. Notes in ``job`` how the run was set up.

    ``afterwards``, every rank has had its chance to record the failure, so one that has not is dead.
    """
    if records:
        _note_settings(next((record for record in records if record.errors), records[0]), job)
    raised = [item for record in records if record.errors for item in read_errors(record)]
    if any(item.weight <= Weight.ERROR for item in raised):
        return raised  # whoever else died or stalled was waiting, or was killed by the launcher
    stalled = [record for record in records if record.stall]
    timed_out = {rank for item in raised if item.cause == "hang" for rank in item.ranks}
    hosts = Hosts(records)
    if (raised or stalled) and (lost := hosts.never_arrived() or hosts.cut_off()):
        return [lost]
    if dead := _first_to_die(records, bool(stalled or timed_out), is_over=afterwards and bool(raised)):
        return [*raised, *(_death(record, hosts) for record in dead)]
    if stalled:
        first = min(stalled, key=lambda record: (not record.blames, record.stall.get("time", 0)))
        return [*raised, stall(records, first.blames or find_behind(records), first)]
    if afterwards and any(item.cause in ("network", "hang") for item in raised) and (gone := hosts.unheard_of()):
        return [gone]
    if timed_out:
        return [stall(records, find_behind(records), next(record for record in records if record.rank in timed_out))]
    all_raised = bool(records) and sum(bool(record.errors) for record in records) == records[0].world_size
    if all_raised and all(item.weight >= Weight.ECHO for item in raised):
        first_echo = min((item for item in raised if item.weight is Weight.ECHO), key=lambda item: item.position)
        return [replace(first_echo, weight=Weight.FIRST_ECHO)]
    return raised


def read_errors(record: Record) -> list[Evidence]:
    """The signs in one rank's chain of exceptions. Past the first, only a root cause is more than clean-up."""
    headlines = dict.fromkeys(map(_headline, (record.errors[0], record.errors[-1])))
    quote = "\n".join([f"[rank{record.rank}]: {headline}" for headline in headlines] + _whereabouts(record))
    position = (0, record.time)
    if record.stopped_for in CAUSES:
        return [Evidence(record.stopped_for, Weight.ROOT, _headline(record.errors[-1]), tuple(record.blames), position)]
    # A loader polls its queue, so its errors come chained to an empty one.
    first, *later = [error for error in record.errors if not error.startswith("_queue.Empty")] or record.errors
    signatures = signatures_in(first)
    if not any(map(_DISTRIBUTED.search, [first, *record.stack[-1:]])):  # a data set or a logger has connections too
        signatures = [
            replace(found, weight=Weight.ERROR) if found.cause == "network" else found
            for found in signatures
            if found.weight is not Weight.ECHO or found.cause not in ("network", "exception")
        ]
    signatures += [found for error in later for found in signatures_in(error) if found.weight is Weight.ROOT]
    raised = Evidence("exception", Weight.ERROR, quote, (record.rank,), position, message="\n".join(record.errors))
    evidence = [replace(raised, cause=s.cause, weight=s.weight, explains=s.explains) for s in signatures]
    if all(item.weight is Weight.CLUE for item in evidence):
        evidence.append(raised)
    return evidence


def find_behind(records: list[Record]) -> list[int]:
    """The ranks that the others wait for, or none if the records do not tell."""
    newest = max((record.time for record in records), default=0)
    if frozen := [record.rank for record in records if record.is_silent_at(newest)]:
        return frozen
    if stuck := stuck_gpus({record.rank: record.gpu for record in records}):
        return stuck
    if (lagging := laggards({record.rank: record.collectives for record in records})) is not None:
        return lagging
    if not records or len(records) != records[0].world_size:
        return []
    # Each rank is stuck by itself, or waits in a call that is not counted, such as the barrier after prepare_data.
    still = [record for record in records if record.idle >= record.interval]
    return [r.rank for r in still if not _WAITING.search("".join(r.stack[-1:]))] or [record.rank for record in still]


def stall(records: list[Record], behind: list[int], witness: Record) -> Evidence:
    """A stall, as ``witness`` saw it."""
    lines = [f"{headline(witness)}; behind: {Hosts(records).name(behind)}" if behind else headline(witness)]
    shown = next((record for record in records if record.rank in behind), None)
    if shown and shown.is_silent_at(witness.stall.get("time", witness.time)):
        lines.append(f"rank {shown.rank} has fallen silent")
    elif shown and shown.rank in stuck_gpus({record.rank: record.gpu for record in records}):
        lines.append(f"the GPU of rank {shown.rank} {STUCK}")
    elif len(behind) in (0, len(records)):
        lines += untimed({record.gpu for record in records})
    lines += _whereabouts(shown or witness)
    return Evidence("hang", Weight.DEATH, "\n".join(lines), tuple(behind), (0, witness.time))


def is_dead(record: Record) -> bool:
    """Whether the rank's process is gone, as far as can be told from this host."""
    return record.process() is None if record.is_local else time.time() - record.time > 30 * record.interval


def _first_to_die(records: list[Record], needs_witness: bool, is_over: bool) -> list[Record]:
    """The ranks that died without a word, and before any other trouble: launchers kill the rest in the same way."""
    witnessed = {int(rank): when for record in records for rank, when in record.saw_die.items() if rank.isdecimal()}
    troubles = [record.time for record in records if record.errors]
    troubles += [record.stall.get("time", 0) for record in records if record.stall]
    trouble = min(troubles, default=float("inf"))
    silent = [record for record in records if not record.errors and record.time <= trouble]
    silent = [r for r in silent if r.rank in witnessed or is_dead(r) or (is_over and not r.is_local)]
    if needs_witness:  # a frozen rank is silent too, but nobody saw it die before the stall
        silent = [record for record in silent if witnessed.get(record.rank, trouble) < trouble]
    if crashed := [record for record in silent if record.fatal_signal not in ("", "Aborted")]:
        return crashed
    survivors = {record.host for record in records if record.errors or record.time > trouble}
    silent = [record for record in silent if record.host not in survivors] or silent  # a whole host, if there is one
    if seen := [record for record in silent if record.rank in witnessed]:
        return [min(seen, key=lambda record: witnessed[record.rank])]
    earliest = min((record.time for record in silent), default=0)
    return [record for record in silent if record.time <= earliest + 1.5 * record.interval]


def _death(record: Record, hosts: Hosts) -> Evidence:
    lines = [
        f"rank {record.rank} died without a word ({record.fatal_signal or 'SIGKILL, or an exit that skips Python'})"
    ]
    if hosts.count > 1:  # on this line, which is all that a reader of the log will quote
        lines[0] += f"; that is {hosts.name([record.rank])}"
    lines += _whereabouts(record)
    used, limit = record.memory.get("host_used_gib"), record.memory.get("host_limit_gib")
    cause = "shared_memory" if record.fatal_signal == "Bus error" else "killed"
    if used and limit and not record.fatal_signal:
        lines.append(f"its host last used {used:.1f} of {limit:.1f} GiB")
        cause = "host_oom" if used > _NEARLY_FULL * limit else cause
    # Native code aborts over a timeout or a CUDA fault, which it names only in the log.
    weight = Weight.ECHO if record.fatal_signal == "Aborted" else Weight.DEATH
    return Evidence(cause, weight, "\n".join(lines), (record.rank,), (0, record.time))


def _headline(error: str) -> str:
    """An error's first line; or its last, if it wraps the traceback of a loader's worker or another process."""
    lines = error.strip().splitlines() or [""]
    return lines[-1] if "Traceback (most recent call last)" in error else lines[0]


def _whereabouts(record: Record) -> list[str]:
    """The step and phase, the user's innermost call, and the innermost of all."""
    own = [frame for frame in record.stack if not _LIBRARY.search(frame)]
    frames = dict.fromkeys(own[-1:] + record.stack[-1:])
    return [f"rank {record.rank} was at step {record.step}, in {record.phase}", *(f"at {frame}" for frame in frames)]


def _note_settings(record: Record, job: JobSettings) -> None:
    job.world_size = record.world_size
    job.options_in_use = tuple(name for name, value in record.layout.items() if value is True or value not in (0, 1))
    if len(shape := record.batch.get("input_ids", [])) == 2:
        job.micro_batch_size, job.sequence_length = shape
