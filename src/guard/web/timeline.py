"""A run's metrics and readings as thinned curves, which can be brought up to date cheaply.

Times are in seconds since the run's first attempt started.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import filterfalse, repeat
from operator import attrgetter, is_not
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct, defstruct

from guard.core import clock, jsonio
from guard.runs.records import Gpu, Int64, Manifest, Peaks, highest
from guard.runs.run import RunFolder
from guard.runs.tails import GrowingFile
from guard.web.curves import MAX_VALUE, Curve, Floats, Span

Axis = Literal["step", "time"]
_Value: Any = float | Literal["NaN", "Infinity", "-Infinity"] | None

_GAP_S = 60.0  # readings are 5 s apart, so a longer silence means that guard was not watching
_PAUSED_STATES = ("paused", "parked")
_JOULES_PER_KWH = 3.6e6


def start_of(manifest: Manifest) -> float:
    """In seconds since the epoch. It leaves out the time spent in the queue."""
    return clock.epoch_s((manifest.attempts[0] if manifest.attempts else manifest).started_at)


class _MetricsDecoder:
    """Parses only some fields of metrics.jsonl, with no loop in Python: it may have a million."""

    def __init__(self, names: Sequence[str], axis: Axis) -> None:
        self.fields = {name: f"_metric_{number}" for number, name in enumerate(names)}
        # msgspec takes no key that JSON must escape, so those are replaced in the text.
        self._escaped = {
            jsonio.encode(name).rstrip() + b":": f'"{field}":'.encode()
            for name, field in self.fields.items()
            if _is_escaped(name)
        }
        keys = {field: name for name, field in self.fields.items() if not _is_escaped(name)}
        place: Any = (
            [("step", float | None)] if axis == "step" else [("time", datetime), ("attempt", int)]
        )
        values = [(field, _Value, None) for field in self.fields.values()]
        fields = [*place, ("superseded", bool, False), *values]
        self._record = defstruct("Record", fields, rename=keys, gc=False)

    def decode(self, lines: bytes) -> list[Any]:
        """The records that no resume has superseded."""
        for key, field in self._escaped.items():
            lines = lines.replace(key, field)
        records = jsonio.decode_lines(lines, self._record)
        return list(filterfalse(attrgetter("superseded"), records))


def _is_escaped(name: str) -> bool:
    return b"\\" in jsonio.encode(name)


class MetricCurves:
    """Some metrics of one run, along one axis, without what a resume has superseded."""

    def __init__(
        self, run: RunFolder, names: Sequence[str], axis: Axis, window: Span | None = None
    ) -> None:
        self._run, self._names, self._axis, self._window = run, names, axis, window
        self._file, self._decoder = GrowingFile(run.metrics_file), _MetricsDecoder(names, axis)
        self._clear()

    def _clear(self) -> None:
        self.curves = {name: Curve(self._window) for name in self._names}
        self.without_steps: set[str] = set()  # those that were ever logged with no step
        self.first_not_finite: dict[str, float] = {}  # the x at which each first was
        self._last: dict[str, tuple[float, float]] = {}  # each one's time and attempt
        self._start_s: float | None = None

    def update(self) -> "MetricCurves":
        """Read what has been added. Raises RecordError."""
        for lines in self._file.new_lines(self._clear):
            records = self._decoder.decode(lines)
            x, attempts = self._places(records)
            for name, field in self._decoder.fields.items():
                given = list(map(attrgetter(field), records))
                has = np.fromiter(map(is_not, given, repeat(None)), bool)
                if has.any():
                    self._add(name, x[has], _floats(given)[has], attempts[has])
        return self

    def _places(self, records: list[Any]) -> tuple[Floats, Floats]:
        """Each one's x and attempt. A line by step goes on across attempts, so there all are 0."""
        if self._axis == "step":
            return _floats(map(attrgetter("step"), records)), np.zeros(len(records))
        self._start_s = self._start_s or start_of(self._run.read_manifest())
        times = map(datetime.timestamp, map(attrgetter("time"), records))
        return _floats(times) - self._start_s, _floats(map(attrgetter("attempt"), records))

    def _add(self, name: str, x: Floats, values: Floats, attempts: Floats) -> None:
        if not (has_x := np.isfinite(x)).all():
            self.without_steps.add(name)
            x, values = x[has_x], values[has_x]
        if len(not_finite := x[~(np.abs(values) <= MAX_VALUE)]):
            self.first_not_finite.setdefault(name, not_finite[0])
        if self._axis == "time":  # the line breaks between attempts
            last_s, last_attempt = self._last.get(name, (x[0], attempts[0]))
            changes = np.diff(attempts, prepend=last_attempt) != 0
            breaks = (np.r_[last_s, x[:-1]] + x)[changes] / 2
            self._last[name] = x[-1], attempts[-1]
            x, values = np.r_[x, breaks], np.r_[values, breaks * math.nan]
        if len(x):
            self.curves[name].add(x, values)


def _floats(values: Iterable[Any]) -> Floats:
    """None, and the text "NaN", become NaN."""
    return np.fromiter(values, float)


class _StepMetric(Struct):
    step: float | str | None = None


class _StatusLine(Struct):
    """The fields of a line of status.jsonl that are plotted. Decoding only these is faster."""

    time: str
    attempt: int
    state: str
    step: Int64 | None = None
    metrics: _StepMetric | None = None
    ram_bytes: Int64 | None = None
    gpus: list[Gpu] = []
    peaks: Peaks | None = None


class Pause(NamedTuple):
    start_s: float
    end_s: float
    step: float | None


class ReadingCurves:
    """A run's readings by time, and the pauses and the energy that they show."""

    def __init__(self, run: RunFolder, window: Span | None = None) -> None:
        self._run, self._window, self._file = run, window, GrowingFile(run.history_file)
        self._clear()

    def _clear(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.pauses: list[Pause] = []
        self.gaps: list[Span] = []  # between attempts, or while guard was not watching
        self.energy_kwh: float | None = None
        self.cards: dict[str, Gpu] = {}
        self._before: tuple[float, _StatusLine] | None = None

    def update(self) -> "ReadingCurves":
        """Read what has been added. Raises RecordError."""
        for lines in self._file.new_lines(self._clear):
            start_s, points = start_of(self._run.read_manifest()), defaultdict(list)
            for line in jsonio.decode_lines(lines, _StatusLine):
                with suppress(ValueError):
                    for name, *point in self._points(clock.epoch_s(line.time) - start_s, line):
                        points[name].append(point)
            for name, found in points.items():
                x, values, peaks = np.array(found, float).T
                if name in self.curves or np.isfinite(values).any():
                    self.curves.setdefault(name, Curve(self._window)).add(x, values, peaks)
        return self

    def _points(
        self, at_s: float, line: _StatusLine
    ) -> Iterator[tuple[str, float, float | None, float | None]]:
        """Each reading's name, time, value and peak. An unknown one is a gap, never a zero."""
        if line.state == "queued":
            return
        quantities = list(_quantities(line))
        if self._before:
            then_s, last = self._before
            if line.attempt == last.attempt and 0 <= at_s - then_s <= _GAP_S:
                self._add_interval(then_s, last, at_s, line)
            elif at_s > then_s:
                self.gaps.append((then_s, at_s))
                yield from ((name, (then_s + at_s) / 2, None, None) for name, _, _ in quantities)
        yield from ((name, at_s, value, peak) for name, value, peak in quantities)
        self.cards |= {gpu.uuid: gpu for gpu in line.gpus}
        self._before = at_s, line

    def _add_interval(
        self, from_s: float, first: _StatusLine, to_s: float, last: _StatusLine
    ) -> None:
        """Add the pause and the energy between two consecutive readings."""
        if first.state in _PAUSED_STATES:
            if self.pauses and self.pauses[-1].end_s == from_s:
                self.pauses[-1] = self.pauses[-1]._replace(end_s=to_s)
            else:
                self.pauses.append(Pause(from_s, to_s, _step(first)))
        watts = _power_w(first), _power_w(last)
        if watts[0] is not None and watts[1] is not None:
            joules = (watts[0] + watts[1]) / 2 * (to_s - from_s)
            self.energy_kwh = (self.energy_kwh or 0) + joules / _JOULES_PER_KWH


def _step(line: _StatusLine) -> float | None:
    """The one that the script logged, since its metrics are drawn by that, or else the agent's."""
    logged = line.metrics.step if line.metrics else None
    return logged if isinstance(logged, float) else line.step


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


class Timelines:
    """Keeps the curves that were last asked for, so that asking again reads only what is new."""

    _MAX_CURVES = 1500  # of at most 24 kB each

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], MetricCurves | ReadingCurves] = {}  # oldest first

    def metrics(
        self, run: RunFolder, names: Sequence[str], axis: Axis, window: Span | None
    ) -> MetricCurves:
        key = run, frozenset(names), axis, window
        found = self._known.pop(key, None)
        found = found if isinstance(found, MetricCurves) else MetricCurves(run, names, axis, window)
        self._known[key] = found.update()
        return found

    def readings(self, run: RunFolder, window: Span | None) -> ReadingCurves:
        found = self._known.pop(key := (run, window), None)
        found = found if isinstance(found, ReadingCurves) else ReadingCurves(run, window)
        self._known[key] = found.update()
        return found

    def forget_oldest(self) -> None:
        excess = sum(len(found.curves) + 1 for found in self._known.values()) - self._MAX_CURVES
        while excess > 0:
            excess -= len(self._known.pop(next(iter(self._known))).curves) + 1
