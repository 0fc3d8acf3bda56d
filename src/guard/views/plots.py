"""The report's plots, as SVG drawn by matplotlib."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from guard.core import clock
from guard.core.text import printable
from guard.core.units import GIB, MIB
from guard.metrics.names import is_loss
from guard.policy.gpu import temperatures
from guard.policy.limits import vram_limit_bytes
from guard.runs.good import is_healthy
from guard.views.text import clipped
from guard.views.timeline import Curve, ReportedRun
from guard.views.wording import leading_metric

Floats = NDArray[np.float64]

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
BINS = 300  # along the x axis: about one for every two pixels
_MAX_VALUE = 1e150  # past this, an axis's arithmetic overflows


class _Panel(NamedTuple):
    """One row of the timeline figures: a quantity or a metric, for every run."""

    title: str
    series: list[Curve | None]  # for each run
    unit: float = 1
    quantity: str | None = None  # its key in `Timeline.readings`; None for a metric


class Downsampled(NamedTuple):
    """A curve reduced to what a plot can show. NaN marks a break in the line."""

    x: Floats
    mean: Floats
    low: Floats
    high: Floats


def timelines(runs: Sequence[ReportedRun], per_row: int) -> list[str]:
    """An SVG for each run. All have the same panels and scales, to be read side by side."""
    panels = [panel for panel in _panels(runs) if any(panel.series)]
    with _style():
        figures = [_timeline(s, n, panels, per_row) for n, s in enumerate(runs)] if panels else []
        for row, panel in enumerate(panels):
            _share_scale([figure.axes[row] for figure in figures], panel)
        return [_svg(figure) for figure in figures]


def metric_chart(name: str, runs: Sequence[ReportedRun], per_row: int) -> str:
    """An SVG of one metric in all the runs: by step if all logged steps, or else by time."""
    with_metric = [run for run in runs if name in run.timeline.by_time]
    by_step = all(name in run.timeline.by_step for run in with_metric)
    unit_s, unit = _time_unit(max(run.timeline.end_s for run in with_metric))
    with _style():
        figure = Figure((_PAGE_INCHES / per_row, 2.3), layout="constrained")
        axes = figure.subplots()
        for run in with_metric:
            series = (run.timeline.by_step if by_step else run.timeline.by_time)[name]
            _draw(axes, downsample(series), run.colour, 1 if by_step else unit_s, 1)
        axes.set_title(_label(name, 120 // per_row))
        axes.set_xlabel("step" if by_step else f"{unit} since the start")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=by_step))
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        _share_scale([axes], _Panel(name, []))
        return _svg(figure)


def _panels(runs: Sequence[ReportedRun]) -> Iterator[_Panel]:
    lines = [run.timeline for run in runs]

    def panel(title: str, quantity: str, unit: float = 1) -> _Panel:
        return _Panel(title, [line.readings.get(quantity) for line in lines], unit, quantity)

    def memory(title: str, quantity: str) -> _Panel:
        series = filter(None, panel(title, quantity).series)
        is_large = any(np.nanmax(each.peaks) >= GIB for each in series)
        return panel(f"{title}, {'GiB' if is_large else 'MiB'}", quantity, GIB if is_large else MIB)

    if metric := leading_metric(name for line in lines for name in line.by_time):
        yield _Panel(metric, [line.by_time.get(metric) for line in lines])
    yield panel("GPU temperature, °C", "temperature")
    yield memory("RAM", "ram")
    own = memory("VRAM", "vram")
    yield own if any(own.series) else memory("VRAM of the whole card", "card_vram")
    yield panel("GPU power, W", "power")


def _timeline(run: ReportedRun, number: int, panels: list[_Panel], per_row: int) -> Figure:
    timeline = run.timeline
    unit_s, unit = _time_unit(timeline.end_s)
    height = _PANEL_INCHES * len(panels) + 0.5
    figure = Figure((_PAGE_INCHES / per_row, height), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        axes.set_title(_label(panel.title, 120 // per_row))
        if series := panel.series[number]:
            _draw(axes, downsample(series), run.colour, unit_s, panel.unit)
            _mark_limit(axes, run, panel)
        else:
            axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", va="center")
        _shade(axes, timeline.pauses, timeline.end_s, unit_s, _AMBER, "pauses")
        _shade(axes, timeline.gaps, timeline.end_s, unit_s, _GREY, "gaps")
    _mark_checkpoints(column[0], run, unit_s)
    end = (timeline.end_s or 1) / unit_s
    column[-1].set(xlim=(-0.01 * end, 1.01 * end), xlabel=f"{unit} since the start")
    column[-1].xaxis.set_major_formatter(FuncFormatter(_tick))
    return figure


def downsample(series: Curve) -> Downsampled:
    """The mean, low and high of each bin, so that no peak is lost. A short curve stays whole."""
    columns = [
        np.array(column) for column in (series.x, series.values, series.peaks, series.segments)
    ]
    order = np.lexsort((columns[0], columns[3]))
    x, values, peaks, segments = (column[order] for column in columns)
    known = np.abs(values) <= _MAX_VALUE
    values, peaks = np.where(known, values, np.nan), np.where(known, peaks, np.nan)
    bins = np.arange(len(x), dtype=float)
    if len(x) > BINS:
        bins = np.floor((x - x.min()) / (np.ptp(x) or 1) * BINS).clip(max=BINS - 1)
    starts = np.flatnonzero(np.r_[True, (np.diff(bins) != 0) | (np.diff(segments) != 0)])
    counts = np.add.reduceat(known.astype(float), starts)
    binned = (
        np.add.reduceat(x, starts) / np.diff(np.r_[starts, len(x)]),
        np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan),
        np.fmin.reduceat(values, starts),
        np.fmax.reduceat(peaks, starts),
    )
    breaks = np.flatnonzero(np.diff(segments[starts])) + 1
    return Downsampled(*(np.insert(column, breaks, np.nan) for column in binned))


def _merge_close_spans(
    spans: Iterable[tuple[float, float]], length: float
) -> list[tuple[float, float]]:
    """Join the spans that are less than a bin apart on an axis of this length."""
    kept: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if kept and start - kept[-1][1] < length / BINS:
            kept[-1] = (kept[-1][0], max(end, kept[-1][1]))
        else:
            kept.append((start, end))
    return kept


def _one_per_bin(marks: Iterable[float], length: float) -> list[float]:
    """Keep one mark in each bin that has any."""
    return list({int(mark / (length or 1) * BINS): mark for mark in marks}.values())


def _draw(axes: Axes, points: Downsampled, colour: str, x_unit: float, y_unit: float) -> None:
    x, mean, low, high = points.x / x_unit, *(y / y_unit for y in points[1:])
    if np.any(high > low):
        axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
    drawn = np.r_[False, np.isfinite(mean), False]
    alone = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]  # a line would not show these
    axes.plot(x, mean, color=colour, marker="o", markersize=2.5, markevery=list(alone))


def _mark_limit(axes: Axes, run: ReportedRun, panel: _Panel) -> None:
    limits, cards = run.view.manifest.limits, run.timeline.cards.values()
    vram_limits = (vram_limit_bytes(limits, card.vram_total_bytes) or 0 for card in cards)
    by_quantity: dict[str | None, float | None] = {
        "temperature": min((temperatures(limits, card).pause_c or 0 for card in cards), default=0),
        "ram": limits.max_ram_bytes,
        "vram": min(vram_limits, default=limits.max_vram_bytes),
    }
    if limit := by_quantity.get(panel.quantity):
        axes.axhline(limit / panel.unit, color=_RED, linewidth=0.9, linestyle=(0, (4, 3)))
        axes.update_datalim([(0, limit / panel.unit)])


def _shade(
    axes: Axes,
    spans: list[tuple[float, float]],
    end_s: float,
    unit_s: float,
    colour: str,
    kind: str,
) -> None:
    """Shade `spans` of time, such as pauses. `kind` becomes their id in the SVG."""
    min_s = end_s / 600  # or a short pause in a long run would not show
    edges = [(a / unit_s, max(b, a + min_s) / unit_s) for a, b in _merge_close_spans(spans, end_s)]
    if corners := [[(a, 0), (a, 1), (b, 1), (b, 0)] for a, b in edges]:
        bars = PolyCollection(corners, facecolor=colour, alpha=0.2, linewidth=0, zorder=0)
        bars.set(transform=axes.get_xaxis_transform(), gid=kind)
        axes.add_collection(bars, autolim=False)


def _mark_checkpoints(axes: Axes, run: ReportedRun, unit_s: float) -> None:
    timeline, times = run.timeline, {True: list[float](), False: list[float]()}
    for checkpoint in run.checkpoints:
        with suppress(ValueError):
            at_s = clock.epoch_s(checkpoint.written_at) - timeline.start_s
            is_bad = checkpoint.state == "torn" or not is_healthy(checkpoint)
            times[is_bad].append(min(max(at_s, 0), timeline.end_s))
    for is_bad, marks in times.items():
        if x := [at_s / unit_s for at_s in _one_per_bin(marks, timeline.end_s)]:
            axes.plot(
                *(x, [0.97] * len(x), "x" if is_bad else "v"),
                color=_RED if is_bad else _GREEN,
                markersize=4.5,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                gid="torn" if is_bad else "checkpoints",
            )


def _share_scale(row: list[Axes], panel: _Panel) -> None:
    """Give the same panel of every run the same y axis."""
    ends = np.array([axes.dataLim.intervaly for axes in row])
    ends = ends[np.isfinite(ends)]
    low, high = (float(ends.min()), float(ends.max())) if ends.size else (0.0, 1.0)
    is_logarithmic = is_loss(panel.title) and 0 < low < high / _LOGARITHMIC_FROM
    if panel.quantity not in (None, "temperature"):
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
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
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
