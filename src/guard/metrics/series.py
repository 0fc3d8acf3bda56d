"""The writer of metrics.jsonl and its summaries, which merges several sources into one series.

A trainer often prints a value, logs it to TensorBoard and saves it with its state, each rounded and
named differently, and minutes apart. So in each attempt a metric is recorded only from the best
source that has it. The other sources are *fallbacks*: they keep its latest value fresh, and at the
end supply the trailing values that the best source never wrote.

After a resume, the points that were logged after its checkpoint are marked as *superseded*.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.metrics import history, names
from guard.metrics.history import SOURCES, Point
from guard.metrics.ranges import Ranges
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.records import Checkpoint, Manifest, Metrics
from guard.runs.run import RunFolder

MAX_NAMES = 1000
MAX_SUMMARY_NAMES = 48  # the status is written each second, and kept every five
_MAX_FALLBACK_POINTS = 500
_MAX_UNWRITTEN = 2000

_SAVE_SLACK_S = 1.0  # file times are coarse, and training may go on during a save


class _Value(NamedTuple):
    name: str
    value: float
    step: int | None
    time_s: float
    source: str
    file: str
    rounding: float | None = None  # what its source rounds it to, where that has been worked out


_Shape = tuple[object, ...]


def _shape(point: Point) -> _Shape:
    """A point's names, and whether it has a step."""
    return point.step is None, *point.values


def _put_last(last: dict[_Shape, Point], shape: _Shape, point: Point) -> None:
    """Make it the last point of its shape. `last` stays in order, oldest first."""
    last.pop(shape, None)
    last[shape] = point


class _Streak(Struct):
    """Points that come from one file, one after another, as nearly all do.

    Once a point has been recorded whole, so is the next of its shape. Only the last of each
    shape then matters to the latest values.
    """

    source: str
    file: str
    shapes: set[_Shape] = set()
    unsettled: dict[_Shape, Point] = {}  # oldest first


class Series:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._latest: dict[str, _Value] = {}  # by name
        self._recorded: dict[str, _Value] = {}  # this attempt's last, by `names.identity`
        self._fallback_points: deque[Point] = deque(maxlen=_MAX_FALLBACK_POINTS)
        self._unwritten: deque[Point] = deque(maxlen=_MAX_UNWRITTEN)
        self._outranked: set[str] = set()  # identities already written from a worse source
        self._previous: dict[str, Point] = {}  # each source's last
        self._streak = _Streak("", "")
        self._ranges = Ranges()
        self._has_fallbacks = False
        self.overflowed = False

    def load(self) -> None:
        """Read the latest values back from metrics.jsonl."""
        self._settle()
        self._latest.clear()
        for point in _without_overtaken(history.read_history(self._run)):
            for identity, value in _values(point, ""):
                self._set_latest(value)
                if point.attempt == self._attempt:
                    self._recorded.setdefault(identity, value)
                    if self._recorded[identity].source == value.source:
                        self._recorded[identity] = value

    def add(self, point: Point, file: str = "") -> Point:
        """Add a point read from `file`, and return those of its values that are new."""
        point.attempt, streak = self._attempt, self._streak
        previous, self._previous[point.source] = self._previous.get(point.source), point
        if previous and previous.step == point.step and _repeats(point, previous):
            return replace(point, values={})
        shape = _shape(point)
        if shape in streak.shapes and streak.file == file and streak.source == point.source:
            _put_last(streak.unsettled, shape, point)
            self._unwritten.append(point)
            return point

        self._settle()
        new = self._merge(point, file)
        if (streak.source, streak.file) != (point.source, file) or len(streak.shapes) > MAX_NAMES:
            streak = self._streak = _Streak(point.source, file)
        if len(new.values) == len(point.values) and self._is_best_for(point):
            streak.shapes.add(shape)
        return new

    def _is_best_for(self, point: Point) -> bool:
        return all(self._recorded[key].source == point.source for key, _ in _values(point, ""))

    def _settle(self) -> None:
        """Bring the latest values up to date with the streak."""
        for point in self._streak.unsettled.values():
            for identity, value in _values(point, self._streak.file):
                self._record(identity, value, self._recorded[identity])
        self._streak.unsettled.clear()

    def _merge(self, point: Point, file: str) -> Point:
        """Weigh each value against those of other sources and files. Returns the new ones."""
        kept, fallback, new = (replace(point, values={}) for _ in range(3))
        for identity, value in _values(point, file):
            if value.name not in self._latest and len(self._latest) >= MAX_NAMES:
                self.overflowed = True
                continue
            best = self._recorded.get(identity)
            if best and _rank(value.source) > _rank(best.source):
                fallback.values[value.name], self._has_fallbacks = value.value, True
                is_new = _is_ahead(value, best) and self._update_latest(
                    value._replace(name=best.name)
                )
            elif best and best.source == value.source and _is_duplicate(value, best):
                is_new = False
            else:
                kept.values[value.name] = value.value
                is_new = self._record(identity, value, best)
            if is_new:
                new.values[value.name] = value.value
        for part, queue in ((kept, self._unwritten), (fallback, self._fallback_points)):
            if part.values:
                queue.append(part)
        return new

    @property
    def is_behind(self) -> bool:
        """Whether `save` has anything to write."""
        return bool(self._unwritten or self._outranked)

    def save(self) -> None:
        """Write metrics.jsonl. On OSError, the newest points are kept for the next call."""
        self._settle()
        if self._unwritten:
            self._ranges.history_bytes += history.append(self._run, self._unwritten)
            self._ranges.add(self._unwritten)
            self._unwritten.clear()
        if self._outranked:
            history.rewrite(self._run, map(self._without_outranked, history.read_all(self._run)))
            self._outranked.clear()
            self._has_fallbacks = True

    def save_latest(self, *, sync: bool) -> None:
        """Write metrics.json and metric-ranges.json."""
        self._settle()
        if self._latest or self._run.latest_metrics_file.exists():
            data = jsonio.encode(self._last_values(list(self._latest)), pretty=True)
            write_atomic(self._run.latest_metrics_file, data, sync=sync)
            self._ranges = self._ranges.up_to_date(self._run)
            write_atomic(self._run.metric_ranges_file, jsonio.encode(self._ranges), sync=False)

    def finalize(self) -> None:
        """Record the fallback values that come after the best source's last one."""
        self.save()
        fallbacks = list(self._fallback_points)
        self._fallback_points.clear()
        for source in SOURCES:
            points = sorted((p for p in fallbacks if p.source == source), key=lambda p: p.time_s)
            self._unwritten.extend(self._trailing(points))
        self.save()
        if self._has_fallbacks or self._attempt > 1:  # or else the latest values are the file's
            self.load()

    def summary(self) -> Metrics:
        """The latest values. If there are too many, losses and then other results are preferred."""
        self._settle()
        ranked = sorted(self._latest, key=lambda n: (not names.is_loss(n), not names.is_result(n)))
        chosen = set(ranked[:MAX_SUMMARY_NAMES])
        return self._last_values([name for name in self._latest if name in chosen])

    def _last_values(self, chosen: list[str]) -> Metrics:
        steps = [value.step for value in self._latest.values() if value.step is not None]
        values = {name: self._latest[name].value for name in chosen}
        last: Metrics = jsonio.to_plain(({"step": max(steps)} if steps else {}) | values)
        return last

    def _record(self, identity: str, value: _Value, best: _Value | None) -> bool:
        self._recorded[identity] = value
        if best and best.source != value.source:
            self._outranked.add(identity)
            if latest := self._latest.pop(best.name, None):
                self._latest[value.name] = latest._replace(name=value.name)
        return self._update_latest(value)

    def _update_latest(self, value: _Value) -> bool:
        """Make it the latest value, unless another source is at a later step. True if it was."""
        latest = self._latest.get(value.name)
        if latest and latest.source != value.source and _steps_ahead(latest, value) > 0:
            return False
        self._set_latest(value)
        return True

    def _set_latest(self, value: _Value) -> None:
        if value.step is None and (latest := self._latest.get(value.name)):
            value = value._replace(step=latest.step)  # it has come at least that far
        self._latest[value.name] = value

    def _without_outranked(self, point: Point) -> Point:
        """The point without the values that a better source now has. They become fallbacks."""
        if point.attempt != self._attempt:
            return point
        fallback = {
            value.name: point.values.pop(value.name)
            for identity, value in list(_values(point, ""))
            if identity in self._outranked and self._recorded[identity].source != point.source
        }
        if fallback:
            self._fallback_points.append(replace(point, values=fallback))
        return point

    def _trailing(self, points: list[Point]) -> Iterator[Point]:
        """The values in one source's fallback points that follow each metric's last record."""
        rounded = _with_rounding(points)
        last_match = {
            identity: index
            for index, row in enumerate(rounded)
            for identity, value in row
            if (best := self._recorded.get(identity)) and _is_same_number(value, best)
        }
        recorded = dict(self._recorded)
        for index, point in enumerate(points):
            values = {}
            for identity, value in rounded[index]:
                best = recorded.get(identity, value)
                if identity in last_match and None in (value.step, best.step):
                    # A saved history's time is that of the save, and says nothing of its values.
                    is_later = value.time_s >= best.time_s or best.source == "trainer_state"
                    is_trailing = is_later and index > last_match[identity]
                else:
                    is_trailing = _is_ahead(value, best)
                if is_trailing:
                    values[best.name] = value.value
                    self._recorded[identity] = value._replace(name=best.name)
            if values:
                yield replace(point, values=values)


def _repeats(point: Point, previous: Point) -> bool:
    """As when a progress bar is redrawn, or every rank logs the same. NaN equals itself here."""
    may_repeat = point.step is not None or point.source == "output"
    return may_repeat and repr(point.values) == repr(previous.values)


def _without_overtaken(points: Iterator[Point]) -> Iterator[Point]:
    """Of each streak, only the last point of each shape."""
    for _, streak in groupby(points, key=attrgetter("attempt", "source")):
        last: dict[_Shape, Point] = {}
        for point in streak:
            shape = _shape(point)
            if shape not in last:
                yield point  # so that names keep their order
            _put_last(last, shape, point)
            if len(last) > MAX_NAMES:
                yield last.pop(next(iter(last)))
        yield from last.values()


def _values(point: Point, file: str) -> Iterator[tuple[str, _Value]]:
    in_summary = "train_runtime" in point.values
    for name, value in point.values.items():
        identity = names.identity(name, in_summary=in_summary)
        yield identity, _Value(name, value, point.step, point.time_s, point.source, file)


def _rank(source: str) -> int:
    return SOURCES.index(source) if source in SOURCES else len(SOURCES)


def _steps_ahead(value: _Value, other: _Value) -> int:
    return 0 if value.step is None or other.step is None else value.step - other.step


def _is_duplicate(value: _Value, best: _Value) -> bool:
    """Whether another file of the same source, such as another rank's, already gave this step."""
    known = value.step is not None and best.step is not None and value.name == best.name
    return known and best.file not in ("", value.file) and _steps_ahead(value, best) <= 0


def _with_rounding(points: list[Point]) -> list[list[tuple[str, _Value]]]:
    """The values of each of one source's points, with what they were rounded to.

    0.5 may have been printed as 0.500, which most of a metric's values show: it has a fixed number
    of either decimals or digits.
    """
    rows = [list(_values(point, "")) for point in points]
    places = defaultdict(list)
    for identity, value in (pair for row in rows for pair in row):
        places[identity].append(_places(value.value))
    usual = {
        identity: (
            sorted(last for _, last in found)[(len(found) - 1) // 2],
            sorted(first - last for first, last in found)[len(found) // 2],
        )
        for identity, found in places.items()
    }

    def rounded(identity: str, value: _Value) -> tuple[str, _Value]:
        (usual_last, usual_length), (first, last) = usual[identity], _places(value.value)
        place = max(usual_last, first - usual_length) if value.value else usual_last
        return identity, value._replace(rounding=10.0 ** min(place, last))

    return [[rounded(*pair) for pair in row] for row in rows]


def _places(number: float) -> tuple[int, int]:
    """The powers of ten of a number's first and last digits: -1 and -3 for 0.125."""
    if not math.isfinite(number):
        return 0, 0
    digits, _, exponent = repr(number).lstrip("-").partition("e")
    whole, _, decimals = digits.partition(".")
    last = int(exponent or 0) - len(decimals)
    return last + max(len((whole + decimals).lstrip("0")), 1) - 1, last


def _is_same_number(value: _Value, best: _Value) -> bool:
    """Whether the two values are equal, apart from the rounding of the first."""
    if not (math.isfinite(value.value) and math.isfinite(best.value)):
        return repr(value.value) == repr(best.value)
    rounding = value.rounding or 10.0 ** _places(value.value)[1]
    return math.isclose(value.value, best.value, rel_tol=1e-6, abs_tol=rounding * 0.51)


def _is_ahead(value: _Value, best: _Value) -> bool:
    """Whether `value` was logged after `best`."""
    if value.step is None or best.step is None:
        return value.time_s > best.time_s and not _is_same_number(value, best)
    # Lightning's loggers count steps from 0, and a script's own prints often from 1.
    return value.step > best.step + _is_same_number(value, best)


class AttemptChain:
    """The attempts whose work the newest one continues, and the checkpoint taken from each."""

    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._run = run
        self._kept_whole = {manifest.attempts[-1].number}  # attempts with nothing superseded
        # By attempt: its checkpoint that was resumed from, and the attempt that did so.
        self._resume_points: dict[int, tuple[Checkpoint, int]] = {}
        self._first_steps: dict[tuple[int, str], int] = {}  # by attempt and name
        self.undecided: set[str] = set()  # names whose next value may change the marks
        self.checkpoint: Checkpoint | None = None  # that the newest attempt resumed from
        if manifest.attempts[-1].resumed_from is not None or manifest.attempts[-1].from_snapshot:
            self._trace(manifest)

    def mark_superseded(self) -> None:
        """Bring `superseded` up to date in metrics.jsonl.

        Resuming from a checkpoint of an abandoned attempt clears the marks on that attempt's
        points.
        """
        for point in history.read_all(self._run):
            if point.step is not None:
                for name in point.values:
                    self._first_steps.setdefault((point.attempt, name), point.step)
        self.undecided = set()
        if sum(self._is_superseded(p) != p.superseded for p in history.read_all(self._run)):
            history.rewrite(self._run, self._marked())

    def _trace(self, manifest: Manifest) -> None:
        checkpoints = {c.number: c for c in recorded_checkpoints(self._run, manifest)}
        attempts = {attempt.number: attempt for attempt in manifest.attempts}
        attempt = manifest.attempts[-1]
        self.checkpoint = attempt.from_snapshot or checkpoints.get(attempt.resumed_from or 0)
        while attempt.resumed_from is not None or attempt.from_snapshot:
            checkpoint = attempt.from_snapshot or checkpoints.get(attempt.resumed_from or 0)
            if checkpoint is None or not 0 < checkpoint.attempt < attempt.number:
                self._kept_whole.update(range(attempt.number))  # nothing says where to cut
                return
            self._resume_points[checkpoint.attempt] = checkpoint, attempt.number
            attempt = attempts[checkpoint.attempt]

    def _marked(self) -> Iterator[Point]:
        return (replace(p, superseded=self._is_superseded(p)) for p in history.read_all(self._run))

    def _is_superseded(self, point: Point) -> bool:
        if point.attempt not in self._resume_points:
            return point.attempt not in self._kept_whole
        checkpoint, next_attempt = self._resume_points[point.attempt]
        after_s = point.time_s - clock.epoch_s(checkpoint.written_at)
        if point.step is None:
            return after_s > 0
        beyond = checkpoint.step is not None and point.step > checkpoint.step
        if (after_s > 0) == beyond:
            return beyond
        # Time and step disagree: it was read late, or one of the two counts epochs, or from 0.
        # The first step at which the next attempt logged the metric decides.
        keys = [key for name in point.values if (key := (next_attempt, name)) in self._first_steps]
        if keys:
            return all(point.step >= self._first_steps[key] for key in keys)
        self.undecided.update(point.values)
        return checkpoint.step is None or (beyond and after_s > -_SAVE_SLACK_S)
