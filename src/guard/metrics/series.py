"""The writer of metrics.jsonl and metrics.json, which makes one series of several sources.

A trainer often prints a value, logs it to TensorBoard and saves it with its state, each rounded and
named differently, and minutes apart. So in each attempt a metric is recorded from the best source
that has it. The others keep its last value fresh, and at the end supply what that one never wrote.

Marking the metrics that a resume has made void: those from after its checkpoint.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.metrics import history, names
from guard.metrics.history import SOURCES, Point, to_record
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.records import Checkpoint, Manifest, Metrics
from guard.runs.run import RunFolder

MAX_NAMES = 1000
_MAX_SHOWN = 48  # a status is written each second, and kept each five
_MAX_UNDERSTUDIES = 500
_MAX_UNWRITTEN = 2000

_SAVE_S = 1.0  # a file is dated by a coarse clock, and training may go on while it is written


class _Value(NamedTuple):
    name: str
    value: float
    step: int | None
    time_s: float
    source: str
    file: str


class Series:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._latest: dict[str, _Value] = {}  # by name
        self._recorded: dict[str, _Value] = {}  # this attempt's last, by identity
        self._understudies: deque[Point] = deque(maxlen=_MAX_UNDERSTUDIES)
        self._unwritten: deque[Point] = deque(maxlen=_MAX_UNWRITTEN)
        self._outranked: set[str] = set()  # identities that the file has from a worse source
        self._previous: dict[str, str] = {}
        self.overflowed = False

    def load(self) -> None:
        """Take the last values from what is recorded."""
        self._latest.clear()
        for point in history.read_history(self._run):
            for identity, value in _values(point, ""):
                self._set_latest(value)
                if point.attempt == self._attempt:
                    self._recorded.setdefault(identity, value)
                    if self._recorded[identity].source == value.source:
                        self._recorded[identity] = value

    def add(self, point: Point, file: str = "") -> Point:
        """Take a point in, and return the part of it that is news."""
        point = replace(point, attempt=self._attempt)
        spelled = repr((point.step, point.values))  # as text, a NaN equals itself
        repeated = self._previous.get(point.source) == spelled
        self._previous[point.source] = spelled
        kept, spare, news = (replace(point, values={}) for _ in range(3))
        if repeated and (point.step is not None or point.source == "output"):
            return news  # a bar was drawn again, or each rank said the same
        for identity, value in _values(point, file):
            if value.name not in self._latest and len(self._latest) >= MAX_NAMES:
                self.overflowed = True
                continue
            best = self._recorded.get(identity)
            if best and _rank(value.source) > _rank(best.source):
                spare.values[value.name] = value.value
                is_news = _is_ahead(value, best) and self._show(value._replace(name=best.name))
            elif best and best.source == value.source and _is_replay(value, best):
                is_news = False
            else:
                kept.values[value.name] = value.value
                is_news = self._record(identity, value, best)
            if is_news:
                news.values[value.name] = value.value
        for part, queue in ((kept, self._unwritten), (spare, self._understudies)):
            if part.values:
                queue.append(part)
        return news

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten or self._outranked)

    def save(self) -> None:
        """Raises OSError, and then keeps the newest points for the next try."""
        if self._unwritten:
            jsonio.append_line(self._run.metrics_file, *map(to_record, self._unwritten))
            self._unwritten.clear()
        if self._outranked:
            history.rewrite(self._run, map(self._without_outranked, history.read_all(self._run)))
            self._outranked.clear()

    def save_latest(self, *, sync: bool) -> None:
        if self._latest or self._run.latest_metrics_file.exists():
            data = jsonio.encode(self._last_values(list(self._latest)), pretty=True)
            write_atomic(self._run.latest_metrics_file, data, sync=sync)

    def conclude(self) -> None:
        """Record what the other sources have from after the best one's last value."""
        self.save()
        spares = list(self._understudies)
        self._understudies.clear()
        for source in SOURCES:
            points = sorted((p for p in spares if p.source == source), key=lambda p: p.time_s)
            self._unwritten.extend(self._sequel(points))
        self.save()
        self.load()

    def summary(self) -> Metrics:
        """The last values, results first if they are too many."""
        ranked = sorted(self._latest, key=lambda n: (not names.is_loss(n), not names.is_result(n)))
        chosen = set(ranked[:_MAX_SHOWN])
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
            if shown := self._latest.pop(best.name, None):
                self._latest[value.name] = shown._replace(name=value.name)
        return self._show(value)

    def _show(self, value: _Value) -> bool:
        """Make it the last value, unless a prompter source has gone further."""
        shown = self._latest.get(value.name)
        if shown and shown.source != value.source and _steps_ahead(shown, value) > 0:
            return False
        self._set_latest(value)
        return True

    def _set_latest(self, value: _Value) -> None:
        if value.step is None and (shown := self._latest.get(value.name)):
            value = value._replace(step=shown.step)  # it has come at least that far
        self._latest[value.name] = value

    def _without_outranked(self, point: Point) -> Point:
        if point.attempt != self._attempt:
            return point
        spare = {
            value.name: point.values.pop(value.name)
            for identity, value in list(_values(point, ""))
            if identity in self._outranked and self._recorded[identity].source != point.source
        }
        if spare:
            self._understudies.append(replace(point, values=spare))
        return point

    def _sequel(self, points: list[Point]) -> Iterator[Point]:
        """Of one source's spare points, what follows the last recorded value of each metric."""
        echoes = {
            identity: index
            for index, point in enumerate(points)
            for identity, value in _values(point, "")
            if (best := self._recorded.get(identity)) and _is_echo(value, best)
        }
        recorded = dict(self._recorded)
        for index, point in enumerate(points):
            values = {}
            for identity, value in _values(point, ""):
                best = recorded.get(identity, value)
                by_order = identity in echoes and None in (value.step, best.step)
                if index > echoes[identity] if by_order else _is_ahead(value, best):
                    values[best.name] = value.value
                    self._recorded[identity] = value._replace(name=best.name)
            if values:
                yield replace(point, values=values)


def _values(point: Point, file: str) -> Iterator[tuple[str, _Value]]:
    in_summary = "train_runtime" in point.values
    for name, value in point.values.items():
        identity = names.identity(name, in_summary=in_summary)
        yield identity, _Value(name, value, point.step, point.time_s, point.source, file)


def _rank(source: str) -> int:
    return SOURCES.index(source) if source in SOURCES else len(SOURCES)


def _steps_ahead(value: _Value, other: _Value) -> int:
    return 0 if value.step is None or other.step is None else value.step - other.step


def _is_replay(value: _Value, best: _Value) -> bool:
    """Whether another file of the same kind, as each rank may write, has told of this step."""
    known = value.step is not None and best.step is not None and value.name == best.name
    return known and best.file not in ("", value.file) and _steps_ahead(value, best) <= 0


def _is_echo(value: _Value, best: _Value) -> bool:
    """Whether the two are one number, but for rounding."""
    if not (math.isfinite(value.value) and math.isfinite(best.value)):
        return repr(value.value) == repr(best.value)
    digits, _, exponent = repr(value.value).partition("e")
    last_place = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    rounding = min(last_place * 0.51, abs(best.value) / 20)
    return math.isclose(value.value, best.value, rel_tol=1e-6, abs_tol=rounding)


def _is_ahead(value: _Value, best: _Value) -> bool:
    if value.step is None or best.step is None:
        return value.time_s > best.time_s and not _is_echo(value, best)
    # Lightning's loggers count steps from 0, and a script's own prints often from 1.
    return value.step > best.step + _is_echo(value, best)


class Lineage:
    """The attempts whose work the newest one carries on, and where each was left."""

    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._run = run
        self._whole = {manifest.attempts[-1].number}
        self._exits: dict[int, tuple[Checkpoint, int]] = {}  # and the attempt that took it
        self._first_steps: dict[tuple[int, str], int] = {}
        self.doubtful: set[str] = set()  # names whose next value tells whether the marks are right
        self.checkpoint: Checkpoint | None = None  # that the newest attempt resumed from
        if manifest.attempts[-1].resumed_from is not None:
            self._trace(manifest)

    def mark(self) -> None:
        """Bring the marks in metrics.jsonl up to date. Going back to an abandoned branch of the
        run clears that branch's."""
        for point in history.read_all(self._run):
            if point.step is not None:
                for name in point.values:
                    self._first_steps.setdefault((point.attempt, name), point.step)
        self.doubtful = set()
        if sum(self._is_void(p) != p.superseded for p in history.read_all(self._run)):
            history.rewrite(self._run, self._marked())

    def _trace(self, manifest: Manifest) -> None:
        checkpoints = {c.number: c for c in recorded_checkpoints(self._run, manifest)}
        attempts = {attempt.number: attempt for attempt in manifest.attempts}
        attempt = manifest.attempts[-1]
        self.checkpoint = checkpoints.get(attempt.resumed_from or 0)
        while attempt.resumed_from is not None:
            checkpoint = checkpoints.get(attempt.resumed_from)
            if checkpoint is None or not 0 < checkpoint.attempt < attempt.number:
                self._whole.update(range(attempt.number))  # nothing says where to cut
                return
            self._exits[checkpoint.attempt] = checkpoint, attempt.number
            attempt = attempts[checkpoint.attempt]

    def _marked(self) -> Iterator[Point]:
        return (replace(p, superseded=self._is_void(p)) for p in history.read_all(self._run))

    def _is_void(self, point: Point) -> bool:
        if point.attempt not in self._exits:
            return point.attempt not in self._whole
        checkpoint, heir = self._exits[point.attempt]
        after_s = point.time_s - clock.epoch_s(checkpoint.written_at)
        if point.step is None:
            return after_s > 0
        beyond = checkpoint.step is not None and point.step > checkpoint.step
        if (after_s > 0) == beyond:
            return beyond
        # Time and step disagree: it was read late, or one of the two counts epochs, or from 0.
        # The step at which the heir took the metric up settles it.
        keys = [key for name in point.values if (key := (heir, name)) in self._first_steps]
        if keys:
            return all(point.step >= self._first_steps[key] for key in keys)
        self.doubtful.update(point.values)
        return checkpoint.step is None or (beyond and after_s > -_SAVE_S)
