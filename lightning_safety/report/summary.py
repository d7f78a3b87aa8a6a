"""What a run's record has to add to the cause of its end."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.rendering import printable
from lightning_safety.report.reading import TROUBLES, Run, read_folder, run_folders
from lightning_safety.report.restarts import GAVE_UP

MOST_EVENTS = 10


def background(folder: Path) -> list[str]:
    """For ``diagnose``, of a ``default_root_dir`` or of a folder of crash records in one. Empty without a record."""
    folder = folder.absolute()
    is_one_attempt = folder.parent.name == records.FOLDER
    root = folder.parents[1] if is_one_attempt else folder.parent if folder.name == records.FOLDER else folder
    for run in map(read_folder, run_folders(root)):
        names = [attempt.path.stem for attempt in run.attempts]
        if names and (not is_one_attempt or folder.name in names):
            until_then = replace(run, attempts=run.attempts[: names.index(folder.name) + 1]) if is_one_attempt else run
            gave_up = ["The job has stopped trying."] * (run.attempts[-1].outcome == GAVE_UP)
            return [*troubles(until_then), *health(until_then), *gave_up, where_to_resume(run)]
    return []


def checkpoints(run: Run) -> Iterator[tuple[str, int | None]]:
    """What the run could go on from, the latest first, each with the steps that it holds if the record tells.

    One that a rollback has gone back past is as good as any: had it been in doubt, a later save would have followed.
    """
    steps = {str(event.fields.get("path")): event.step + 1 for event in run.events if event.kind == "save"}
    named = set()
    for event in reversed(run.events):
        path = event.fields.get("path" if event.kind == "save" else "checkpoint")
        if event.kind not in ("save", "start") or not isinstance(path, str) or path in named:
            continue
        named.add(path)  # an earlier save under this name is gone
        if (event.kind == "start" or event.fields.get("resumable")) and _is_there(path):
            yield path, steps.get(path)


def where_to_resume(run: Run) -> str:
    for path, steps in checkpoints(run):
        held = "" if steps is None else f", after {steps:,} steps"
        return f"Resume with trainer.fit(..., ckpt_path={path!r}){held}."
    return "This run has no checkpoint to resume from."


def troubles(run: Run) -> list[str]:
    """The last skips, spikes, rollbacks and restarts, the earliest first."""
    lines: list[str] = []
    for number, attempt in enumerate(run.attempts, 1):
        lines += [f"step {each.step}, {each.kind}: {each.message}" for each in attempt.events if each.kind in TROUBLES]
        if attempt is not run.attempts[-1] and (end := attempt.last("end")) and attempt.outcome != "finished":
            first_line = end.message.partition("\n")[0]
            lines.append(f"after step {end.step}, attempt {number} ended ({attempt.outcome}): {first_line}")
    if not lines:
        return []
    heading = "Before that:" if len(lines) <= MOST_EVENTS else f"Before that, the last {MOST_EVENTS} of {len(lines):,}:"
    return [heading, *(printable(f"  {line}") for line in lines[-MOST_EVENTS:])]


def health(run: Run) -> list[str]:
    """The monitors' summary, as it was last recorded."""
    last = next((event for event in reversed(run.events) if event.kind == "summary"), None)
    return [printable(line) for line in last.message.splitlines()] if last else []


def _is_there(path: str) -> bool:
    """A folder of ours that has data and no manifest is a save that was cut short. A store is not asked."""
    if "://" in path:
        return True
    return Path(path).exists() and (Path(path, "checkpoint.json").exists() or not any(Path(path).glob("data-*")))
