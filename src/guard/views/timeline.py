"""What `guard report` reads of a run: its readings, metrics, pauses and energy over time."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct

from guard.core import clock, jsonio
from guard.metrics.history import read_history
from guard.provenance.fingerprints import redact_output
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.records import Checkpoint, Event, Gpu, Peaks, highest
from guard.runs.run import RunFolder
from guard.runs.tails import last_output
from guard.views.run_view import RunView, view_run

COLOURS = ("#3b82f6", "#d946a8", "#14a3a3", "#8b5cf6", "#f0703c", "#84a818", "#a97155", "#8190a5")

_GAP_S = 60.0  # readings are 5 s apart, so a longer silence means that guard was not watching
_PAUSED_STATES = ("paused", "parked")
_JOULES_PER_KWH = 3.6e6
_OUTPUT_LINES = 40


class _StatusLine(Struct):
    """The fields of a line of status.jsonl that are plotted. Decoding only these is faster."""

    time: str
    attempt: int
    state: str
    ram_bytes: int | None = None
    gpus: list[Gpu] = []
    peaks: Peaks | None = None


class Curve:
    """A series of points, each with a value and a peak. A plot breaks the line between segments."""

    def __init__(self) -> None:
        self.x, self.values, self.peaks, self.segments = (array("d") for _ in range(4))

    def add(self, x: float, value: float, segment: int, peak: float | None = None) -> None:
        self.x.append(x)
        self.values.append(value)
        self.peaks.append(value if peak is None else max(value, peak))
        self.segments.append(segment)


@dataclass
class Timeline:
    """A run's history as curves. Times are in seconds since its first attempt started."""

    start_s: float  # since the epoch
    end_s: float = 0.0
    readings: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    by_time: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    by_step: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    pauses: list[tuple[float, float]] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)
    energy_kwh: float | None = None
    cards: dict[str, Gpu] = field(default_factory=dict)


@dataclass
class ReportedRun:
    """Everything that the report shows of one run."""

    view: RunView
    label: str
    colour: str
    timeline: Timeline
    checkpoints: list[Checkpoint]
    events: list[Event]  # without checkpoint events, which the plots show
    output: list[str]


def read_reported_runs(runs: list[RunFolder]) -> list[ReportedRun]:
    """Read each run, and label it with its name, or with its id if two share a name."""
    views = [view_run(run) for run in runs]
    names = [view.manifest.name for view in views]
    return [
        _read_reported_run(view, name if names.count(name) == 1 else view.run.id, colour)
        for view, name, colour in zip(views, names, COLOURS, strict=False)
    ]


def _read_reported_run(view: RunView, label: str, colour: str) -> ReportedRun:
    events = jsonio.read_lines(view.run.events_file, Event)
    # The log on disk is not redacted, and a report is meant to be shared.
    output = redact_output(view.run, "\n".join(last_output(view.run, _OUTPUT_LINES)))
    return ReportedRun(
        view=view,
        label=label,
        colour=colour,
        timeline=read_timeline(view),
        checkpoints=recorded_checkpoints(view.run),
        events=[event for event in events if event.event != "checkpoint"],
        output=output.split("\n") if output else [],
    )


def read_timeline(view: RunView) -> Timeline:
    attempts = view.manifest.attempts
    timeline = Timeline(clock.epoch_s(view.manifest.started_at))
    with suppress(IndexError, ValueError):  # leave out the time spent in the queue
        timeline.start_s = clock.epoch_s(attempts[0].started_at)
    _add_readings(timeline, view.run)
    for point in read_history(view.run):
        timeline.end_s = max(timeline.end_s, point.time_s - timeline.start_s)
        for name, value in point.values.items():
            timeline.by_time[name].add(point.time_s - timeline.start_s, value, point.attempt)
            if point.step is not None:
                timeline.by_step[name].add(point.step, value, 0)
    return timeline


def _add_readings(timeline: Timeline, run: RunFolder) -> None:
    before: tuple[float, _StatusLine] | None = None
    segment = 0
    for at_s, line in _status_lines(run, timeline.start_s):
        if before:
            then_s, last = before
            if line.attempt != last.attempt or not 0 <= at_s - then_s <= _GAP_S:
                segment += 1
                if at_s > then_s:
                    timeline.gaps.append((then_s, at_s))
            else:
                _add_interval(timeline, then_s, last, at_s, line)
        for name, value, peak in _quantities(line):
            if value is not None:
                timeline.readings[name].add(at_s, value, segment, peak)
            elif (series := timeline.readings.get(name)) and not math.isnan(series.values[-1]):
                series.add(at_s, math.nan, segment)  # an unknown reading is a hole, never a zero
        timeline.cards |= {gpu.uuid: gpu for gpu in line.gpus}
        timeline.end_s, before = max(timeline.end_s, at_s), (at_s, line)


def _status_lines(run: RunFolder, start_s: float) -> Iterator[tuple[float, _StatusLine]]:
    for line in jsonio.read_lines(run.history_file, _StatusLine):
        with suppress(ValueError):
            if line.state != "queued":
                yield clock.epoch_s(line.time) - start_s, line


def _add_interval(
    timeline: Timeline, from_s: float, first: _StatusLine, to_s: float, last: _StatusLine
) -> None:
    """Add the pause and the energy between two consecutive readings."""
    if first.state in _PAUSED_STATES:
        continues = bool(timeline.pauses) and timeline.pauses[-1][1] == from_s
        timeline.pauses.append((timeline.pauses.pop()[0] if continues else from_s, to_s))
    watts = _power_w(first), _power_w(last)
    if watts[0] is not None and watts[1] is not None:
        joules = (watts[0] + watts[1]) / 2 * (to_s - from_s)
        timeline.energy_kwh = (timeline.energy_kwh or 0) + joules / _JOULES_PER_KWH


def _quantities(line: _StatusLine) -> Iterator[tuple[str, float | None, float | None]]:
    """Each reading's name, value and peak. Over cards: the highest, but the sum for power."""
    peaks, gpus = line.peaks or Peaks(), line.gpus
    yield "temperature", highest(*(gpu.temperature_c for gpu in gpus)), peaks.temperature_c
    yield "ram", line.ram_bytes, peaks.ram_bytes
    yield "vram", highest(*(gpu.vram_bytes for gpu in gpus)), peaks.vram_bytes
    yield "card_vram", highest(*(gpu.vram_used_bytes for gpu in gpus)), None
    yield "power", _power_w(line), peaks.power_w


def _power_w(line: _StatusLine) -> float | None:
    known = [gpu.power_w for gpu in line.gpus if gpu.power_w is not None]
    return sum(known) if known else None
