"""A run's whole history as series: its readings, metrics, pauses and energy."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct

from guard.core import clock, jsonio
from guard.metrics import names
from guard.metrics.history import read_history
from guard.runs.records import Gpu, Peaks, highest
from guard.runs.run import RunFolder
from guard.views.status import RunView

_GAP_S = 60.0  # a reading comes each 5 s: after this long without, guard was not watching
_HELD_STATES = ("paused", "parked")
_JOULES_PER_KWH = 3.6e6


class _Line(Struct):
    """The fields of status.jsonl that are drawn, which are quicker to read than all."""

    time: str
    attempt: int
    state: str
    ram_bytes: int | None = None
    gpus: list[Gpu] = []
    peaks: Peaks | None = None


class Curve:
    """Points in order. Those of different pieces are never joined."""

    def __init__(self) -> None:
        self.x, self.values, self.peaks, self.pieces = (array("d") for _ in range(4))

    def add(self, x: float, value: float, piece: int, peak: float | None = None) -> None:
        self.x.append(x)
        self.values.append(value)
        self.peaks.append(value if peak is None else max(value, peak))
        self.pieces.append(piece)


@dataclass
class Timeline:
    """Times are in seconds since the run's first start."""

    start_s: float  # since the epoch
    end_s: float = 0.0
    readings: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    by_time: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    by_step: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    pauses: list[tuple[float, float]] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)
    energy_kwh: float | None = None
    cards: dict[str, Gpu] = field(default_factory=dict)


def read_timeline(seen: RunView) -> Timeline:
    attempts = seen.manifest.attempts
    timeline = Timeline(clock.epoch_s(seen.manifest.started_at))
    with suppress(IndexError, ValueError):  # a job's wait in the queue is no part of its run
        timeline.start_s = clock.epoch_s(attempts[0].started_at)
    _add_readings(timeline, seen.run)
    for point in read_history(seen.run):
        timeline.end_s = max(timeline.end_s, point.time_s - timeline.start_s)
        for name, value in point.values.items():
            timeline.by_time[name].add(point.time_s - timeline.start_s, value, point.attempt)
            if point.step is not None:
                timeline.by_step[name].add(point.step, value, 0)
    return timeline


def leading_metric(metrics: Iterable[str]) -> str | None:
    """The one to show if there is room for only one."""
    return min((name for name in metrics if name != "step"), key=prominence, default=None)


def prominence(name: str) -> tuple[bool, bool, bool]:
    """A key that sorts the training loss first, and then other results."""
    return not names.is_loss(name), not names.is_result(name), names.is_held_out(name)


def _add_readings(timeline: Timeline, run: RunFolder) -> None:
    before: tuple[float, _Line] | None = None
    piece = 0
    for at_s, line in _lines(run, timeline.start_s):
        if before:
            then_s, last = before
            if line.attempt != last.attempt or not 0 <= at_s - then_s <= _GAP_S:
                piece += 1
                timeline.gaps += [(then_s, at_s)] * (at_s > then_s)
            else:
                _add_stretch(timeline, then_s, last, at_s, line)
        for name, value, peak in _quantities(line):
            if value is not None:
                timeline.readings[name].add(at_s, value, piece, peak)
            elif (series := timeline.readings.get(name)) and not math.isnan(series.values[-1]):
                series.add(at_s, math.nan, piece)  # an unknown reading is a hole, never a zero
        timeline.cards |= {gpu.uuid: gpu for gpu in line.gpus}
        timeline.end_s, before = max(timeline.end_s, at_s), (at_s, line)


def _lines(run: RunFolder, start_s: float) -> Iterator[tuple[float, _Line]]:
    for line in jsonio.read_lines(run.history_file, _Line):
        with suppress(ValueError):
            if line.state != "queued":
                yield clock.epoch_s(line.time) - start_s, line


def _add_stretch(timeline: Timeline, from_s: float, first: _Line, to_s: float, last: _Line) -> None:
    if first.state in _HELD_STATES:
        goes_on = bool(timeline.pauses) and timeline.pauses[-1][1] == from_s
        timeline.pauses.append((timeline.pauses.pop()[0] if goes_on else from_s, to_s))
    watts = _power_w(first), _power_w(last)
    if watts[0] is not None and watts[1] is not None:
        joules = (watts[0] + watts[1]) / 2 * (to_s - from_s)
        timeline.energy_kwh = (timeline.energy_kwh or 0) + joules / _JOULES_PER_KWH


def _quantities(line: _Line) -> Iterator[tuple[str, float | None, float | None]]:
    """Of several cards: the hottest, the fullest, and the power of them all."""
    peaks, gpus = line.peaks or Peaks(), line.gpus
    yield "temperature", highest(*(gpu.temperature_c for gpu in gpus)), peaks.temperature_c
    yield "ram", line.ram_bytes, peaks.ram_bytes
    yield "vram", highest(*(gpu.vram_bytes for gpu in gpus)), peaks.vram_bytes
    yield "card_vram", highest(*(gpu.vram_used_bytes for gpu in gpus)), None
    yield "power", _power_w(line), peaks.power_w


def _power_w(line: _Line) -> float | None:
    known = [gpu.power_w for gpu in line.gpus if gpu.power_w is not None]
    return sum(known) if known else None
