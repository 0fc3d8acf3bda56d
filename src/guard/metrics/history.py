"""The format of metrics.jsonl, and reading a run's metrics back from it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from guard.core import clock, jsonio
from guard.core.atomic import replacing
from guard.core.errors import GuardError
from guard.metrics import names
from guard.runs.records import SCHEMA_VERSION, Checkpoint, Metrics
from guard.runs.run import RunFolder

# Best first. What the script logs is exact and named by the user; CSV and TensorBoard are exact;
# trainer_state.json is written only at saves; printed output is rounded.
SOURCES = ("logged", "csv", "tensorboard", "trainer_state", "output")

_RESERVED_FIELDS = ("schema_version", "time", "attempt", "source", "step", "superseded")
_MAX_INTEGER = 2**63 - 1
_MAX_NESTING = 4


class Point(Struct, kw_only=True):
    """Values that were logged together: one line of metrics.jsonl."""

    step: int | None
    values: dict[str, float]  # NaN and the infinities are floats here
    time_s: float  # since the epoch; never before it was logged, and often a little after
    source: str
    attempt: int = 1
    superseded: bool = False


def make_point(fields: Iterable[tuple[str, object]], source: str, time_s: float) -> Point:
    """A point of the numbers among `fields`. Nested dicts are flattened, and the step set apart."""
    point = Point(step=None, values={}, time_s=time_s, source=source)
    for name, given in _flattened(fields, _MAX_NESTING):
        if (value := number(given)) is None or not names.is_recordable(name):
            continue
        is_integer = abs(value) <= _MAX_INTEGER and value == int(value)
        if is_integer and names.is_step(name) and (point.step is None or "global" in name.lower()):
            point.step = int(value)
        else:
            point.values[f"{name}_" if name in _RESERVED_FIELDS else name] = value
    return point


def number(given: object) -> float | None:
    """`given` as an int or a float; None if it is neither a number nor the text of one."""
    if isinstance(given, bool) or not isinstance(given, int | float | str):
        return None
    try:
        value = float(given)
    except (ValueError, OverflowError):
        return None
    is_integer = isinstance(given, int) or (
        isinstance(given, str) and given.lstrip("+-").isdecimal()
    )
    return int(given) if is_integer and math.fabs(value) < _MAX_INTEGER else value


def to_record(point: Point) -> dict[str, object]:
    return {
        "step": point.step,
        **point.values,
        "time": clock.stamp(point.time_s),
        "attempt": point.attempt,
        "source": point.source,
        **({"superseded": True} if point.superseded else {}),
        "schema_version": SCHEMA_VERSION,
    }


def from_record(record: Mapping[str, Any]) -> Point:
    """The point in a line of metrics.jsonl. Raises KeyError, TypeError or ValueError if invalid."""
    numbers = (
        (name, number(value)) for name, value in record.items() if name not in _RESERVED_FIELDS
    )
    return Point(
        step=None if record["step"] is None else int(record["step"]),
        values={name: value for name, value in numbers if value is not None},
        time_s=clock.epoch_s(record["time"]),
        source=str(record["source"]),
        attempt=int(record["attempt"]),
        superseded=bool(record.get("superseded")),
    )


def _flattened(fields: Iterable[tuple[str, object]], depth: int) -> Iterator[tuple[str, object]]:
    for name, value in fields:
        if not isinstance(value, dict):
            yield name, value
        elif depth and names.is_recordable(name):
            yield from _flattened(((f"{name}/{k}", v) for k, v in value.items()), depth - 1)


def read_history(run: RunFolder) -> Iterator[Point]:
    """The points that no resume has superseded, oldest first for each name."""
    return (point for point in read_all(run) if not point.superseded)


def metrics_at(run: RunFolder, step: int) -> Metrics:
    """The last value of each metric that was logged with a step of at most `step`."""
    return _last_values(p for p in read_history(run) if p.step is not None and p.step <= step)


def metrics_at_checkpoint(run: RunFolder, checkpoint: Checkpoint) -> Metrics:
    """The last value of each metric as of that save."""
    return _last_values(filter(_logged_before(checkpoint), read_history(run)))


def _logged_before(checkpoint: Checkpoint) -> Callable[[Point], bool]:
    """A test of whether a point precedes the save: by step if both have one, or else by time."""
    written_s = clock.epoch_s(checkpoint.written_at)

    def precedes(point: Point) -> bool:
        if point.step is None or checkpoint.step is None:
            return point.time_s <= written_s
        return point.step <= checkpoint.step

    return precedes


class Losses(NamedTuple):
    name: str  # of the metric
    by_checkpoint: dict[int, float]  # by its number; NaN where none had been logged yet


def checkpoint_losses(run: RunFolder, checkpoints: Iterable[Checkpoint]) -> Losses:
    """Each checkpoint's validation loss, or else training loss. Raises GuardError if neither."""
    name = _loss_name({name for point in read_history(run) for name in point.values})
    if name is None:
        raise GuardError(f"{run.id} logged no loss, so none is best; pick a step, or last")
    points = [point for point in read_history(run) if name in point.values]
    return Losses(name, {c.number: _loss_at(c, name, points) for c in checkpoints})


def _loss_name(logged: Iterable[str]) -> str | None:
    """The loss to rank by: held-out first, validation before test, then the shortest name."""

    def order(name: str) -> tuple[bool, bool, int, str]:
        words = names.words(name)
        return not names.is_held_out(name), "test" in words, len(words), name

    return min(filter(names.is_loss, logged), key=order, default=None)


def _loss_at(checkpoint: Checkpoint, name: str, points: list[Point]) -> float:
    precedes = _logged_before(checkpoint)
    return next((point.values[name] for point in reversed(points) if precedes(point)), math.nan)


def read_all(run: RunFolder) -> Iterator[Point]:
    """Every point, including the superseded."""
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
