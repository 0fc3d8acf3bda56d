"""A run's metrics as recorded in metrics.jsonl."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from guard.core import clock, jsonio
from guard.core.atomic import replacing
from guard.metrics.points import Point, from_record, to_record
from guard.runs.folder import RunFolder
from guard.runs.records import Checkpoint, Metrics


def read_history(run: RunFolder) -> Iterator[Point]:
    """The series that led to where the run is now, oldest first for each name."""
    return (point for point in read_all(run) if not point.superseded)


def metrics_at(run: RunFolder, step: int) -> Metrics:
    """The last value of each metric that was logged with a step of at most `step`."""
    return _last_values(p for p in read_history(run) if p.step is not None and p.step <= step)


def metrics_at_checkpoint(run: RunFolder, checkpoint: Checkpoint) -> Metrics:
    """The last value of each as of that save: by step if both have one, or else by time."""
    written_s = clock.epoch_s(checkpoint.written_at)

    def came_first(point: Point) -> bool:
        if point.step is None or checkpoint.step is None:
            return point.time_s <= written_s
        return point.step <= checkpoint.step

    return _last_values(filter(came_first, read_history(run)))


def read_all(run: RunFolder) -> Iterator[Point]:
    """Superseded points too."""
    for record in jsonio.read_lines(run.metrics_file, dict[str, Any]):
        with suppress(KeyError, TypeError, ValueError):
            yield from_record(record)


def rewrite(run: RunFolder, points: Iterable[Point]) -> None:
    with replacing(run.metrics_file) as file:
        file.writelines(jsonio.encode(to_record(point)) for point in points if point.values)


def _last_values(points: Iterable[Point]) -> Metrics:
    values: dict[str, float] = {}
    reached: dict[str, int] = {}
    for point in points:
        values |= point.values
        if point.step is not None:
            reached["step"] = max(point.step, reached.get("step", point.step))
    last: Metrics = jsonio.to_plain(reached | values)
    return last
