"""The charts, as SVG that takes its text's colour from the page. Their size does not grow with the run."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator
from numpy.lib.stride_tricks import sliding_window_view

from lightning_safety.diagnosis.rendering import printable
from lightning_safety.report.reading import Run, Series

COLUMNS = 600  # a longer series is drawn as the lowest, the mean and the highest value of each
BLUE, ORANGE, RED, PURPLE, GREEN, GREY = "#3b82d6", "#e08a1e", "#e5484d", "#9b6bdf", "#2f9e6e", "#8b929c"
MARKS = {"restart": ("D", GREY), "save": ("s", GREEN), "rollback": ("<", PURPLE), "spike": ("^", ORANGE)}
MARKS["skip"] = ("x", RED)

_INK = "#010203"  # stands for the page's own
_HEAT = LinearSegmentedColormap.from_list(
    "heat", [to_rgba(BLUE, 0.03), to_rgba(BLUE, 0.45), to_rgba(ORANGE), to_rgba(RED)], 64
)
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], _INK),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], GREY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "text.parse_math", "legend.frameon"], False),
    **{"svg.fonttype": "none", "font.size": 9, "axes.titlesize": 10, "axes.titlelocation": "left", "grid.alpha": 0.2},
    **{"axes.titlepad": 5, "axes.linewidth": 0.6, "lines.linewidth": 1.1, "path.simplify": False},
}
_CURVES = {  # each panel's title, and its series with their legends
    "Loss": {"loss": "training", "validation_loss": "validation"},
    "Learning rate": {"lr": ""},
    "Gradient norm": {"grad/norm": ""},
    "Tokens per second": {"throughput/tokens_per_sec": ""},
    "Samples per second": {"throughput/samples_per_sec": ""},
    "Seconds per step": {"seconds": ""},
    "GPU memory in GiB": {"memory/gpu_peak_allocated_gib": "allocated", "memory/gpu_peak_reserved_gib": "reserved"},
    "Host memory in GiB": {"memory/host_used_gib": ""},
}
_USUAL = 30  # columns
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_LEFT, _RIGHT, _GAP, _BOTTOM = 0.85, 0.15, 0.5, 0.45  # inches


@dataclass(frozen=True)
class _Panel:
    title: str
    inches: float
    draw: Callable[[Axes], None]


@dataclass(frozen=True)
class _Axis:
    """The steps that all panels share."""

    first: float
    last: float

    @property
    def columns(self) -> int:
        return min(COLUMNS, round(self.last - self.first))

    def column_of(self, steps: np.ndarray) -> np.ndarray:
        return ((steps - self.first) / (self.last - self.first) * self.columns).astype(int).clip(0, self.columns - 1)

    @property
    def middles(self) -> np.ndarray:
        return self.first + (np.arange(self.columns) + 0.5) * (self.last - self.first) / self.columns

    def extreme(self, series: Series, pick: np.ufunc) -> np.ndarray:
        """Of each column, and NaN where it has no value."""
        found = np.full(self.columns, np.nan)
        pick.at(found, self.column_of(series.steps), series.values)
        return found


def timeline(run: Run, widths: tuple[float, ...]) -> list[str]:
    """All that changes with the step, on one axis, once for each width in inches. Empty before the first step."""
    if not (steps := [each.steps for each in run.series.values()]):
        return []
    axis = _Axis(min(each.min() for each in steps) - 0.5, max(each.max() for each in steps) + 1.5)
    marks = {kind: [event.step for event in run.events if event.kind == kind] for kind in MARKS}
    marks["restart"] = [event.step for event in run.events if event.kind == "train"][1:] if run.attempts[1:] else []
    marks = {kind: at for kind, at in marks.items() if at}
    panels = [_Panel("Events", 0.19 * len(marks), partial(_draw_marks, axis, marks))] if marks else []
    lost = _lost(run, axis)
    for title, legends in _CURVES.items():
        if title == "Samples per second" and "throughput/tokens_per_sec" in run.series:
            continue
        if curves := [(legends[name], _curve(run.series[name], axis)) for name in legends if name in run.series]:
            inches = 1.5 if title == "Loss" else 1.1 if title == "Gradient norm" else 0.7
            panels.append(_Panel(title, inches, partial(_draw_curves, curves, lost, from_zero=title != "Loss")))
        if title == "Gradient norm":
            panels += _map(run, axis, "grad/block_norm/", "Each block's norm over its usual", is_relative=True)
    panels += _map(run, axis, "moe/max_load/", "Busiest expert over an even share", is_relative=False)
    return [_render(panels, width, "step", (axis.first, axis.last)) for width in widths] if panels else []


def expert_loads(run: Run, widths: tuple[float, ...]) -> list[str]:
    """The load of every expert in every layer, as it was last recorded."""
    last = next((event for event in reversed(run.events) if event.kind == "expert_loads"), None)
    if last is None or not (loads := last.fields.get("loads")):
        return []
    image = np.full((len(loads), max(map(len, loads.values()))), np.nan)
    for row, layer in zip(image, loads.values(), strict=True):
        row[: len(layer)] = layer
    span = (-0.5, image.shape[1] - 0.5)
    draw = partial(_draw_map, image, list(loads), span, Normalize(0, max(3.0, np.nanmax(image))))
    panel = _Panel("Load over an even share", _map_inches(len(loads)), draw)
    return [_render([panel], width, f"expert, at step {last.step:,}", span) for width in widths]


def _curve(series: Series, axis: _Axis) -> list[np.ndarray]:
    """Steps and values, with a gap between attempts. For a long series: the columns' mean, lowest and highest."""
    if len(series.steps) <= 2 * COLUMNS:
        gaps = np.flatnonzero(np.diff(series.attempts)) + 1
        return [np.insert(each.astype(float), gaps, np.nan) for each in (series.steps, series.values)]
    finite = np.isfinite(series.values)
    columns = axis.column_of(series.steps[finite])
    counts = np.bincount(columns, minlength=axis.columns)
    mean = np.bincount(columns, series.values[finite], axis.columns) / counts.clip(1)
    return [
        each[counts > 0] for each in (axis.middles, mean, axis.extreme(series, np.fmin), axis.extreme(series, np.fmax))
    ]


def _lost(run: Run, axis: _Axis) -> list[tuple[float, float]]:
    """The start and width of each stretch whose updates were thrown away."""
    if (series := run.series.get("seconds")) is None:
        return []
    is_lost = np.bincount(axis.column_of(series.steps[~series.kept]), minlength=axis.columns) > 0
    width = (axis.last - axis.first) / axis.columns
    edges = np.flatnonzero(np.diff(is_lost, prepend=False, append=False)).reshape(-1, 2)
    return [(axis.first + start * width, (end - start) * width) for start, end in edges]


def _map(run: Run, axis: _Axis, prefix: str, title: str, is_relative: bool) -> list[_Panel]:
    rows = {}
    for name, series in run.series.items():
        if name.startswith(prefix) and (known := np.flatnonzero((highest := axis.extreme(series, np.fmax)) > 0)).size:
            values = highest[known] / (_usual(highest[known]) if is_relative else 1)
            nearest = np.interp(np.arange(axis.columns), known, np.arange(len(known)), right=len(known)).round()
            rows[name.removeprefix(prefix)] = np.append(values, np.nan)[nearest.astype(int)]
    if not rows:
        return []
    image = np.array(list(rows.values()))
    scale = LogNorm(1 / 3, 9, clip=True) if is_relative else Normalize(1, max(3.0, np.nanmax(image)))
    return [
        _Panel(title, _map_inches(len(rows)), partial(_draw_map, image, list(rows), (axis.first, axis.last), scale))
    ]


def _usual(values: np.ndarray) -> np.ndarray:
    """For each value, the median of the last few, so that what came later does not colour it."""
    padded = np.concatenate([np.full(_USUAL - 1, np.median(values[:_USUAL])), values])
    return np.median(sliding_window_view(padded, _USUAL), axis=1)


def _map_inches(rows: int) -> float:
    return min(2.0, max(0.5, 0.16 * rows))


def _draw_marks(axis: _Axis, marks: dict[str, list[int]], axes: Axes) -> None:
    for row, (kind, steps) in enumerate(marks.items()):
        _, apart = np.unique(axis.column_of(np.array(steps)), return_index=True)
        marker, colour = MARKS[kind]
        at = np.array(steps)[apart].clip(axis.first, axis.last)
        axes.plot(at, np.full(len(at), row), marker, color=colour, markersize=5, clip_on=False)
    axes.set(yticks=range(len(marks)), yticklabels=list(marks), ylim=(-0.6, len(marks) - 0.4))
    axes.grid(axis="y")


def _draw_curves(
    curves: list[tuple[str, list[np.ndarray]]], lost: list[tuple[float, float]], axes: Axes, from_zero: bool
) -> None:
    axes.broken_barh(lost, (0, 1), transform=axes.get_xaxis_transform(), color=PURPLE, alpha=0.16, linewidth=0)
    for (legend, (steps, values, *extremes)), colour in zip(curves, (BLUE, ORANGE), strict=False):
        if extremes:  # a stroke for each column, so that one step's spike is as wide as any
            strokes = np.column_stack([*extremes, np.full(len(steps), np.nan)]).ravel()
            axes.plot(steps.repeat(3), strokes, color=colour, alpha=0.55, linewidth=1.2, solid_capstyle="butt")
        axes.plot(steps, values, color=colour, label=legend, marker="." if len(steps) < 40 else "", markersize=4)
    drawn = np.concatenate([values for _, (_, *parts) in curves for values in parts])
    drawn = drawn[np.isfinite(drawn)]
    if drawn.size and drawn.min() > 0 and drawn.max() > 30 * np.median(drawn):
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4))
        if from_zero and drawn.size:  # or noise would look like a trend
            axes.set_ylim(0, 1.1 * drawn.max() or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
    axes.grid(axis="y")
    if len(curves) > 1:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, borderpad=0, handlelength=1)


def _draw_map(image: np.ndarray, names: list[str], span: tuple[float, float], scale: Normalize, axes: Axes) -> None:
    extent = (*span, len(names) - 0.5, -0.5)
    axes.imshow(image, cmap=_HEAT, norm=scale, aspect="auto", interpolation="none", extent=extent)
    rows = np.unique(np.linspace(0, len(names) - 1, min(len(names), 12)).round().astype(int))
    labels = [printable(re.sub(r".*?([^.]+(\.\d+)?)$", r"\1", names[row])) for row in rows]  # as in "layers.3"
    axes.set_yticks(rows, [label if len(label) <= 12 else f"…{label[-11:]}" for label in labels], fontsize=7.5)
    key = axes.inset_axes((1 - 0.9 / axes.bbox.width * axes.figure.dpi, 1, 0.7 / axes.bbox.width * axes.figure.dpi, 1))
    key.imshow(np.linspace(0, 1, 64)[None], cmap=_HEAT, interpolation="none", extent=(0, 1, 0, 1), aspect="auto")
    inch = axes.figure.dpi / axes.bbox.height
    key.set(ylim=(-0.7, 1 / (0.09 * inch) - 0.7), xlim=(0, 1))
    key.set_axis_off()
    for at, side, value in ((-0.05, "right", scale.vmin), (1.05, "left", scale.vmax)):
        key.text(at, 0.45, f"{value:.2g}", ha=side, va="center", fontsize=7.5)


def _short(value: float) -> str:
    return EngFormatter(sep="")(value) if 1e3 <= abs(value) < 1e12 else f"{value:.3g}"


def _render(panels: list[_Panel], width: float, unit: str, span: tuple[float, float]) -> str:
    """Every panel has its place in inches, since matplotlib's own layouts take longer than all the rest."""
    top = height = sum(panel.inches + _GAP for panel in panels) + _BOTTOM
    # Two charts in one page must not share the names of their clip paths.
    with style.context(["default", _STYLE, {"svg.hashsalt": f"{unit}{width}"}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser sets the text
        figure = Figure((width, height))
        for panel in panels:
            top -= _GAP + panel.inches
            axes = figure.add_axes((_LEFT / width, top / height, 1 - (_LEFT + _RIGHT) / width, panel.inches / height))
            panel.draw(axes)
            axes.set_title(panel.title, x=-_LEFT / (width - _LEFT - _RIGHT), y=1)  # clear of a narrow map's key
            axes.set_xlim(span)
            axes.xaxis.set_major_locator(MaxNLocator(round(width), integer=True))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
            axes.tick_params(length=2, labelbottom=panel is panels[-1] or panel.title == "Loss")
        axes.set_xlabel(unit)
        figure.savefig(drawing := io.StringIO(), format="svg", transparent=True, metadata=_NO_METADATA)
    return "<svg" + drawing.getvalue().partition("<svg")[2].replace(_INK, "currentColor")
