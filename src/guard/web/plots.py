"""The report's charts, as SVG drawn by matplotlib."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from guard.core.text import printable
from guard.core.units import GIB, MIB
from guard.metrics.names import is_loss
from guard.views.text import clipped
from guard.web.charts import Chart, Line
from guard.web.curves import Floats

# Each is legible on both white and black.
_GREY, _AMBER, _RED, _GREEN = "#7d8590", "#e3a008", "#e5484d", "#2f9e6b"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a metric's name is not TeX
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "guard",
    "font.size": 9,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    "axes.grid": True,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "grid.linewidth": 0.6,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlepad": 5,
    "axes.axisbelow": True,
    "lines.linewidth": 1.3,
}
_PAGE_INCHES = 11.6
_PANEL_INCHES = 1.08
_TIME_UNITS = ((3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"))
_LOGARITHMIC_FROM = 50  # a loss that spans this factor gets a log scale


def overlay(chart: Chart, per_row: int) -> str:
    """An SVG of one metric, with all its lines laid over each other."""
    unit_s, unit = _time_unit(chart.x[-1])
    by_step = chart.axis == "step"
    with _style():
        figure = Figure((_PAGE_INCHES / per_row, 2.6), layout="constrained")
        axes = figure.subplots()
        for line in reversed(chart.lines):  # so that the first is on top
            _draw(axes, chart.x / (1 if by_step else unit_s), line, 1)
        axes.set_title(_label(chart.title, 120 // per_row))
        axes.set_xlabel("step" if by_step else f"{unit} since the start")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=by_step))
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        _share_scale([axes], [chart])
        return _svg(figure)


def side_by_side(runs: Sequence[list[Chart]], per_row: int) -> list[str]:
    """An SVG of each run's charts by time. All have the same panels and scales."""
    panels: dict[str, list[Chart]] = {}  # by title
    for chart in sorted((c for charts in runs for c in charts), key=lambda c: c.unit is not None):
        panels.setdefault(chart.title, []).append(chart)
    with _style():
        figures = [_panels_figure(charts, panels, per_row) for charts in runs] if panels else []
        for row, charts in enumerate(panels.values()):
            _share_scale([figure.axes[row] for figure in figures], charts)
        return [_svg(figure) for figure in figures]


def _panels_figure(charts: list[Chart], panels: dict[str, list[Chart]], per_row: int) -> Figure:
    own, end_s = {c.title: c for c in charts}, max((c.x[-1] for c in charts), default=0) or 1
    unit_s, unit = _time_unit(end_s)
    height = _PANEL_INCHES * len(panels) + 0.5
    figure = Figure((_PAGE_INCHES / per_row, height), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, alike) in zip(column, panels.items(), strict=True):
        y_unit, y_name = _y_unit(alike)
        axes.set_title(_label(f"{title}, {y_name}" if y_name else title, 120 // per_row))
        if (chart := own.get(title)) is None:
            axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", va="center")
            continue
        _draw(axes, chart.x / unit_s, chart.lines[0], y_unit)
        _shade(axes, chart, end_s, unit_s)
        if chart.limit:
            axes.axhline(chart.limit / y_unit, color=_RED, linewidth=0.9, linestyle=(0, (4, 3)))
            axes.update_datalim([(0, chart.limit / y_unit)])
    if charts:
        _mark_checkpoints(column[0], charts[0], end_s, unit_s)
    end = end_s / unit_s
    column[-1].set(xlim=(-0.01 * end, 1.01 * end), xlabel=f"{unit} since the start")
    column[-1].xaxis.set_major_formatter(FuncFormatter(_tick))
    return figure


def _y_unit(charts: list[Chart]) -> tuple[int, str | None]:
    if charts[0].unit != "bytes":
        return 1, charts[0].unit
    is_large = any(np.any(chart.lines[0].values.high >= GIB) for chart in charts)
    return (GIB, "GiB") if is_large else (MIB, "MiB")


def _draw(axes: Axes, x: Floats, line: Line, y_unit: float) -> None:
    (_, colour, _, kind), values = line
    x, (middle, low, high) = x[values.is_point], (y[values.is_point] / y_unit for y in values[:3])
    if np.any(high > low):
        axes.fill_between(x, low, high, color=colour, alpha=0.22, linewidth=0)
    drawn = np.r_[False, np.isfinite(middle), False]
    alone = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]  # a line would not show these
    apart: dict[str, Any] = {"linestyle": "dashed", "linewidth": 0.8} if kind == "apart" else {}
    axes.plot(x, middle, color=colour, marker="o", markersize=2.5, markevery=list(alone), **apart)


def _shade(axes: Axes, chart: Chart, end_s: float, unit_s: float) -> None:
    """Shade the pauses, and the times with no record."""
    least_s = end_s / 600  # or a short pause in a long run would not show
    for kind, colour in (("pause", _AMBER), ("gap", _GREY)):
        spans = (mark[1:] for mark in chart.marks if mark.kind == kind)
        edges = [(start / unit_s, max(end, start + least_s) / unit_s) for start, end in spans]
        if corners := [[(a, 0), (a, 1), (b, 1), (b, 0)] for a, b in edges]:
            bars = PolyCollection(corners, facecolor=colour, alpha=0.2, linewidth=0, zorder=0)
            bars.set(transform=axes.get_xaxis_transform(), gid=f"{kind}s")
            axes.add_collection(bars, autolim=False)


def _mark_checkpoints(axes: Axes, chart: Chart, end_s: float, unit_s: float) -> None:
    for kind, marker, colour in (("saved", "v", _GREEN), ("torn", "x", _RED)):
        if x := [min(mark.start, end_s) / unit_s for mark in chart.marks if mark.kind == kind]:
            axes.plot(
                *(x, [0.97] * len(x), marker),
                color=colour,
                markersize=4.5,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                gid=kind,
            )


def _share_scale(row: list[Axes], charts: list[Chart]) -> None:
    """Give all of these charts of one quantity the same y axis."""
    ends = np.array([axes.dataLim.intervaly for axes in row])
    ends = ends[np.isfinite(ends)]
    low, high = (float(ends.min()), float(ends.max())) if ends.size else (0.0, 1.0)
    is_logarithmic = is_loss(charts[0].title) and 0 < low < high / _LOGARITHMIC_FROM
    if charts[0].unit not in (None, "°C"):
        low = 0
    room = (high - low) * 0.12 or abs(high) * 0.12 or 1
    for axes in row:
        if is_logarithmic:
            factor = (high / low) ** 0.12 if low > high * 1e-100 else 10
            axes.set(yscale="log", ylim=(low / factor**0.5, high * factor))
            axes.yaxis.set_major_locator(LogLocator(numticks=5))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(low - room / 3, high + room)
            axes.yaxis.set_major_locator(
                MaxNLocator(5 if len(row) == 1 else 4, steps=[1, 2, 5, 10])
            )
        axes.yaxis.set_major_formatter(FuncFormatter(_tick))


def _time_unit(length_s: float) -> tuple[int, str]:
    fitting = ((unit_s, name) for min_s, unit_s, name in _TIME_UNITS if length_s >= min_s)
    return next(fitting, (1, "seconds"))


def _tick(value: float, position: int | None) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 and value == int(value) else f"{value:g}"


def _label(text: str, room: int) -> str:
    return clipped(printable(text), room)


@contextmanager
def _style() -> Iterator[None]:
    """Apply guard's style over matplotlib's defaults, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    # matplotlib gives six decimals of a point, and one is as much as can be seen.
    return re.sub(r'<path d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), svg)
