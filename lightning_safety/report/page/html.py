"""Filling in the page. Its template escapes every text, and the page runs no script and loads nothing."""

from dataclasses import dataclass, replace
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path

from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.diagnosis.rendering import printable
from lightning_safety.report import summary
from lightning_safety.report.accounting import goodput, time_spent
from lightning_safety.report.page import verdict
from lightning_safety.report.reading import TROUBLES, Run, read_run
from lightning_safety.report.restarts import GAVE_UP

WIDTHS = (10.0, 4.0)  # inches: a chart for wide windows, and one for narrow ones
MOST_ROWS, LONGEST_MESSAGE = 200, 1500


@dataclass(frozen=True)
class _Row:
    step: int
    kind: str
    message: str


def write_page(path: Path, output: Path | None = None) -> tuple[Path, str]:
    """The page of the latest run under ``path``. Returns where it is, and its headline."""
    whole = read_run(path.absolute())
    run = replace(whole, attempts=[each for each in whole.attempts if each.outcome != GAVE_UP] or whole.attempts)
    try:
        jinja2, charts = import_module("jinja2"), import_module("lightning_safety.report.page.charts")
    except ImportError as error:
        raise ImportError(f"The report needs {error.name}, which is missing: pip install matplotlib jinja2") from error
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters.update(text=_text, duration=_duration, ranks=name_ranks)
    judged, spent, rows = verdict.judge(run), time_spent(run), _history(run)
    page = templates.get_template("page.html").render(
        name=run.folder.parents[1].name,
        began=_clock(run.attempts[0].start.time),
        heard=_clock(run.attempts[-1].last_heard[1]),
        verdict=judged,
        gave_up=whole.attempts[-1].outcome == GAVE_UP,
        loss=verdict.loss_levels(run),
        on_the_way=verdict.on_the_way(run),
        resume=summary.where_to_resume(run) if judged.state in ("stopped", "failed") else "",
        health=summary.health(run),
        causes=CAUSES,
        spent={use: seconds for use, seconds in spent.items() if seconds > 0},
        total=sum(spent.values()),
        goodput=goodput(spent),
        timeline=charts.timeline(run, WIDTHS),
        experts=charts.expert_loads(run, WIDTHS),
        slow_ranks=verdict.slow_ranks(run),
        rows=rows if len(rows) <= MOST_ROWS else [*rows[: MOST_ROWS // 2], None, *rows[-MOST_ROWS // 2 :]],
        left_out=len(rows) - MOST_ROWS,
    )
    output = output or path / "report.html"
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    return output, judged.headline


def _history(run: Run) -> list[_Row]:
    """The troubles and restarts, in the order in which they came."""
    rows = []
    for number, attempt in enumerate(run.attempts, 1):
        if number > 1:
            checkpoint = attempt.start.fields.get("checkpoint")
            begins = f"Attempt {number} began at {_clock(attempt.start.time)}, from {checkpoint or 'no checkpoint'}."
            rows.append(_Row((attempt.last("train") or attempt.start).step, "restart", begins))
        rows += [_Row(event.step, event.kind, event.message) for event in attempt.events if event.kind in TROUBLES]
        if number < len(run.attempts) and attempt.outcome != "finished":
            ending = end.message if (end := attempt.last("end")) else "It ended without a word."
            rows.append(_Row(attempt.last_heard[0] + 1, attempt.outcome or "killed", ending))
    return rows


def _text(text: object) -> str:
    lines = "\n".join(map(printable, str(text)[:LONGEST_MESSAGE].split("\n")))
    return lines + "…" * (len(str(text)) > LONGEST_MESSAGE)


def _clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
