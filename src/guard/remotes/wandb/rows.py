"""Turning a run's events, metrics and readings into W&B rows, each of them only once."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from msgspec import Struct

from guard.core import clock, jsonio
from guard.core.text import printable
from guard.metrics.history import Point, from_record
from guard.runs.records import Event, Manifest, Status
from guard.runs.run import RunFolder

# The prefixes of guard's keys, which keep them apart from those that the script logs.
METRICS = "guard/"
READINGS = "guard_readings/"
RUN = "guard_run/"

STEP = f"{METRICS}step"
ATTEMPT = f"{METRICS}attempt"
ELAPSED = f"{READINGS}elapsed_s"
EVENT = f"{RUN}event"
ROW = f"{RUN}row"
TIME = "_timestamp"  # W&B's own

Row = dict[str, Any]

_RUN_READINGS = ("ram_bytes", "system_ram_fraction", "cpu_percent", "disk_free_bytes", "paused_s")
_GPU_READINGS = ("temperature_c", "vram_bytes", "vram_used_bytes", "power_w", "utilization_percent")


class _SeriesPosition(Struct, array_like=True):
    """How much has been taken of one metric, in one attempt, from one source."""

    count: int = 0
    time_s: float = 0.0
    step: int | None = None


class RowsTaken(Struct):
    """Which records have been turned into rows. It is stored in wandb.json.

    These are counts and not offsets, because metrics.jsonl is sometimes rewritten.
    """

    first_attempt: int = 1
    events: int = 0
    readings: int = 0
    metrics: dict[str, dict[str, _SeriesPosition]] = {}  # by "ATTEMPT NAME", then by source


class _LineReader:
    """Iterates over the complete lines that were added to a file since the last time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BufferedReader | None = None  # held open, so that its inode is not used again
        self.count = 0

    def reopen_if_replaced(self) -> bool:
        """Open the file if it is new or was replaced, and return whether it was."""
        with suppress(FileNotFoundError):
            if not self._file or os.fstat(self._file.fileno()).st_ino != self._path.stat().st_ino:
                replaced, self._file, self.count = self._file, self._path.open("rb"), 0
                if replaced:
                    replaced.close()
                return True
        return False

    def __iter__(self) -> Iterator[bytes]:
        while self._file and (line := self._file.readline()):
            if not line.endswith(b"\n"):
                self._file.seek(-len(line), os.SEEK_CUR)
                return
            self.count += 1
            yield line


class RowReader:
    """Reads a run's new rows, and updates `taken` with each one that it yields."""

    def __init__(self, run: RunFolder, manifest: Manifest, taken: RowsTaken) -> None:
        self._taken, self._attempts = taken, manifest.attempts
        self._events, self._statuses = _LineReader(run.events_file), _LineReader(run.history_file)
        self._points = _LineReader(run.metrics_file)
        self._seen: Counter[tuple[str, str]] = Counter()
        self._superseded: dict[int, tuple[int, int]] = {}  # by attempt: first and last step
        self._stepped: set[str] = set()  # the keys to plot against the step

    def new(self) -> Iterator[Row]:
        for rows in (self._new_events(), self._new_metrics(), self._new_readings()):
            yield from (row for row in rows if row[ATTEMPT] >= self._taken.first_attempt)

    def facts(self, manifest: Manifest) -> dict[str, Any]:
        """The id, name, config and summary to send with the rows so far."""
        about = ("command", "seed", "git_sha", "git_dirty", "parent", "limits", "hardware")
        config = {"config": manifest.config} | {name: getattr(manifest, name) for name in about}
        superseded = (
            f"attempt {attempt}: steps {first} to {last}"
            for attempt, (first, last) in sorted(self._superseded.items())
        )
        summary = {
            "state": manifest.state,
            "reason": manifest.reason.message if manifest.reason else "",
            "attempts": len(manifest.attempts),
            "superseded": "; ".join(superseded),
        }
        facts: dict[str, Any] = _sanitized(
            {
                "id": manifest.run_id,
                "name": manifest.name,
                "config": jsonio.to_plain(config),
                "summary": {RUN + name: value for name, value in summary.items()},
                "stepped": sorted(self._stepped),
            }
        )
        return facts

    def _new_events(self) -> Iterator[Row]:
        self._events.reopen_if_replaced()
        for line in self._events:
            if self._events.count > self._taken.events:
                self._taken.events = self._events.count
                with suppress(ValueError):
                    event = jsonio.decode(line, Event)
                    text = printable(f"{event.event}: {event.message}")
                    yield {EVENT: text, ATTEMPT: event.attempt, TIME: clock.epoch_s(event.time)}

    def _new_readings(self) -> Iterator[Row]:
        self._statuses.reopen_if_replaced()
        for line in self._statuses:
            if self._statuses.count > self._taken.readings:
                self._taken.readings = self._statuses.count
                with suppress(ValueError):
                    yield self._readings(jsonio.decode(line, Status))

    def _readings(self, status: Status) -> Row:
        values = {name: getattr(status, name) for name in _RUN_READINGS}
        for gpu in status.gpus:
            card = f"gpu{gpu.index}" if gpu.index is not None else gpu.uuid
            values |= {f"{card}_{name}": getattr(gpu, name) for name in _GPU_READINGS}
        before_s = sum(a.duration_s or 0 for a in self._attempts if a.number < status.attempt)
        return {READINGS + name: value for name, value in values.items() if value is not None} | {
            ELAPSED: round(before_s + status.elapsed_s, 1),
            ATTEMPT: status.attempt,
            TIME: clock.epoch_s(status.time),
        }

    def _new_metrics(self) -> Iterator[Row]:
        if self._points.reopen_if_replaced():
            self._seen.clear()
            self._superseded.clear()
        for line in self._points:
            try:
                point = from_record(jsonio.decode(line, dict[str, Any]))
            except (KeyError, TypeError, ValueError):
                continue
            keys = {name: METRICS + printable(name) for name in point.values}
            row: Row = {keys[n]: v for n, v in point.values.items() if self._take(point, n)}
            if point.step is not None:
                self._stepped.update(keys.values())
                if point.superseded:
                    steps = (point.step, *self._superseded.get(point.attempt, ()))
                    self._superseded[point.attempt] = min(steps), max(steps)
            if row:
                step = {} if point.step is None else {STEP: point.step}
                yield row | step | {ATTEMPT: point.attempt, TIME: point.time_s}

    def _take(self, point: Point, name: str) -> bool:
        """Mark this value as taken, and return whether it is new to W&B."""
        series = f"{point.attempt} {name}"
        self._seen[series, point.source] += 1
        count = self._seen[series, point.source]
        positions = self._taken.metrics.setdefault(series, {})
        own = positions.get(point.source, _SeriesPosition())
        if point.superseded or (count <= own.count and point.time_s <= own.time_s):
            return False
        # A better source replaces a worse one's values in the file, but W&B has those already.
        if any(
            _covers(position, point)
            for source, position in positions.items()
            if source != point.source
        ):
            return False
        positions[point.source] = _SeriesPosition(
            max(count, own.count), max(point.time_s, own.time_s), point.step
        )
        return True


def _covers(position: _SeriesPosition, point: Point) -> bool:
    if position.step is None or point.step is None:
        return point.time_s <= position.time_s
    return point.step <= position.step


def _sanitized(value: Any) -> Any:
    if isinstance(value, dict):
        return {_sanitized(key): _sanitized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_sanitized(item) for item in value]
    if not isinstance(value, str):
        return value
    # The SDK refuses an artifact's address inside a config, and a file's name that is not UTF-8.
    text = value.replace("wandb-artifact://", "wandb-artifact:")
    return text.encode(errors="backslashreplace").decode()
