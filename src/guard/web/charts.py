"""What a chart shows, whoever draws it: runs or means laid over each other, limits and marks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from guard.core import clock
from guard.core.text import first_few
from guard.core.units import format_duration
from guard.metrics import names
from guard.policy.gpu import temperatures
from guard.policy.limits import vram_limit_bytes
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.good import is_healthy
from guard.runs.run import RecordError, RunFolder
from guard.views.run_view import RunView
from guard.web.curves import MAX_BINS, Curve, Floats, Span, Values, aligned, mean_of
from guard.web.timeline import Axis, MetricCurves, ReadingCurves, Timelines, start_of

_TIMING_WORDS = {"runtime", "second", "seconds", "time"}

Windows = Mapping[Axis, Span]  # the part of each axis to show; all of one that is absent
LineKind = Literal["run", "mean", "apart"]  # `apart` is a run that its group's mean leaves out
MarkKind = Literal["pause", "gap", "attempt", "saved", "torn"]


class Subject(NamedTuple):
    """What one line is of."""

    label: str
    colour: str
    runs: Sequence[RunFolder]
    kind: LineKind = "run"


class Line(NamedTuple):
    subject: Subject
    values: Values


class Mark(NamedTuple):
    kind: MarkKind
    start: float
    end: float


@dataclass
class Chart:
    title: str
    axis: Axis
    x: Floats
    width: float  # of a bin, or 0 if each x is exact
    lines: list[Line]
    unit: str | None = None  # of a reading; a metric has none
    limit: float | None = None
    marks: list[Mark] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def worth_drawing(logged: Iterable[str]) -> list[str]:
    """The metrics in order: the most important first, and counters and timings last."""
    found = dict.fromkeys(name for name in logged if name != "step")
    return sorted(found, key=lambda name: (_is_counter_or_timing(name), names.importance(name)))


def _is_counter_or_timing(name: str) -> bool:
    return names.is_epoch(name) or not _TIMING_WORDS.isdisjoint(names.words(name))


def metric_charts(
    timelines: Timelines,
    subjects: Sequence[Subject],
    metrics: Sequence[str],
    axis: Axis,
    windows: Windows,
) -> list[Chart]:
    """One for each metric that any has logged. It is by time if some run gave it no step."""
    found = {}
    for run in (run for subject in subjects for run in subject.runs if metrics):
        with suppress(RecordError, ValueError, OverflowError):  # one damaged run hides no other
            found[run] = timelines.metrics(run, metrics, axis, windows.get(axis))
    by_time = [
        name
        for name in metrics
        if any(name in one.without_steps and not one.curves[name] for one in found.values())
    ]
    others = metric_charts(timelines, subjects, by_time, "time", windows) if by_time else []
    charts = {chart.title: chart for chart in others}
    return [
        chart
        for name in metrics
        if (chart := charts.get(name) or _metric_chart(name, axis, subjects, found))
    ]


def _metric_chart(
    name: str, axis: Axis, subjects: Sequence[Subject], found: Mapping[RunFolder, MetricCurves]
) -> Chart | None:
    curves = {run: one.curves[name] for run, one in found.items() if one.curves[name]}
    if not curves:
        return None
    x, width, each = aligned(list(curves.values()))
    by_run, chart, not_finite = (
        dict(zip(curves, each, strict=True)),
        Chart(name, axis, x, width, []),
        [],
    )
    for subject in subjects:
        if runs := [run for run in subject.runs if run in by_run]:
            own = [by_run[run] for run in runs]
            chart.lines.append(Line(subject, mean_of(x, own) if subject.kind == "mean" else own[0]))
        firsts = [at for run in runs if (at := found[run].first_not_finite.get(name)) is not None]
        if firsts:
            place = f"step {min(firsts):,.0f}" if axis == "step" else format_duration(min(firsts))
            not_finite.append(f"{place} in {subject.label}" if len(subjects) > 1 else place)
    if any(name in found[run].without_steps for run in curves):
        chart.notes.append(f"Some values of {name} have no step, and show only by time.")
    if not_finite:
        chart.notes.append(f"{name} is first NaN or infinite at {first_few(not_finite)}.")
    return chart


def reading_charts(view: RunView, readings: ReadingCurves, subject: Subject) -> list[Chart]:
    """The run's temperature, RAM, VRAM and power, as far as they are known, each with its limit."""
    limits, cards = view.manifest.limits, readings.cards.values()
    pause_c = min((temperatures(limits, card).pause_c or 0 for card in cards), default=0)
    vram_limits = (vram_limit_bytes(limits, card.vram_total_bytes) or 0 for card in cards)
    quantities = {
        "temperature": ("GPU temperature", "°C", pause_c),
        "ram": ("RAM", "bytes", limits.max_ram_bytes),
        "vram": ("VRAM", "bytes", min(vram_limits, default=0)),
        "card_vram": ("VRAM of the whole card", "bytes", None),
        "power": ("GPU power", "W", None),
    }
    if "vram" in readings.curves:
        del quantities["card_vram"]
    return [
        _reading_chart(title, unit, limit or None, readings.curves[name], subject)
        for name, (title, unit, limit) in quantities.items()
        if name in readings.curves
    ]


def _reading_chart(
    title: str, unit: str, limit: float | None, curve: Curve, subject: Subject
) -> Chart:
    x, width, [values] = aligned([curve])
    return Chart(title, "time", x, width, [Line(subject, values)], unit, limit)


def add_marks(
    charts: Iterable[Chart], view: RunView, readings: ReadingCurves, windows: Windows
) -> None:
    """Mark the run's pauses, attempts and checkpoints on each of its charts."""
    marks: dict[Axis, list[Mark]] = {"step": [], "time": []}
    for kind, start_s, end_s, step in _happenings(view, readings):
        marks["time"].append(Mark(kind, start_s, end_s))
        if step is not None:
            marks["step"].append(Mark(kind, step, step))
    for chart in charts:
        first, last = windows.get(chart.axis) or (chart.x[0], chart.x[-1])
        chart.marks = _thinned(marks[chart.axis], 3 * (last - first) / MAX_BINS)


def _happenings(
    view: RunView, readings: ReadingCurves
) -> Iterator[tuple[MarkKind, float, float, float | None]]:
    """Each one's kind, its start and end in time, and its step if that is known."""
    yield from (("pause", *pause) for pause in readings.pauses)
    yield from (("gap", *gap, None) for gap in readings.gaps)
    start_s, checkpoints = start_of(view.manifest), recorded_checkpoints(view.run, view.manifest)
    steps = {checkpoint.number: checkpoint.step for checkpoint in checkpoints}
    for attempt in view.manifest.attempts[1:]:
        at_s, step = clock.epoch_s(attempt.started_at) - start_s, attempt.resumed_step
        yield "attempt", at_s, at_s, steps.get(attempt.resumed_from or 0) if step is None else step
    for checkpoint in checkpoints:
        at_s = max(0, clock.epoch_s(checkpoint.written_at) - start_s)
        is_bad = checkpoint.state == "torn" or not is_healthy(checkpoint)
        yield "torn" if is_bad else "saved", at_s, at_s, checkpoint.step


def _thinned(marks: list[Mark], least_gap: float) -> list[Mark]:
    """Where marks of a kind are too close to tell apart, spans are joined and points dropped."""
    kept: list[Mark] = []
    for mark in sorted(marks):
        if not (kept and kept[-1].kind == mark.kind and mark.start - kept[-1].end <= least_gap):
            kept.append(mark)
        elif mark.end > mark.start:
            kept[-1] = kept[-1]._replace(end=max(mark.end, kept[-1].end))
    return kept
