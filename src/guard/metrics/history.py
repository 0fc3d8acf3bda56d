"""The format of metrics.jsonl, and reading a run's metrics back from it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from guard.core import clock, jsonio
from guard.core.atomic import replacing
from guard.metrics import names
from guard.runs.records import SCHEMA_VERSION
from guard.runs.run import RunFolder

# Best first. What the script logs is exact and named by the user; CSV and TensorBoard are exact,
# as is what the agent sees a framework log; trainer_state.json is written only at saves; printed
# output is rounded.
SOURCES = ("logged", "csv", "tensorboard", "agent", "trainer_state", "output")

_RESERVED_FIELDS = {"schema_version", "time", "attempt", "source", "step", "superseded"}
_MAX_INTEGER, _EXACT_INTEGER = 2**63 - 1, 2**53
_MAX_NESTING = 4

# Points that were read together have the same time.
_stamp, _epoch_s = lru_cache(maxsize=1)(clock.stamp), lru_cache(maxsize=1)(clock.epoch_s)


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
    _add_fields(point, fields, _MAX_NESTING)
    return point


def _add_fields(point: Point, fields: Iterable[tuple[str, object]], depth: int) -> None:
    for name, given in fields:
        recorded_as, is_step = _meaning(name)
        if recorded_as is None:
            continue
        if (value := number(given)) is None:
            if depth and isinstance(given, dict):
                _add_fields(point, ((f"{name}/{k}", v) for k, v in given.items()), depth - 1)
        elif is_step and _is_integer(value) and (point.step is None or "global" in name.lower()):
            point.step = int(value)
        else:
            point.values[recorded_as] = value


@lru_cache(maxsize=2048)
def _meaning(name: str) -> tuple[str | None, bool]:
    """The name that it is recorded as, if it may be, and whether it is a step's."""
    recorded_as = f"{name}_" if name in _RESERVED_FIELDS else name
    return recorded_as if names.is_recordable(name) else None, names.is_step(name)


def _is_integer(value: float) -> bool:
    return abs(value) <= _MAX_INTEGER and value == int(value)


def number(given: object) -> float | None:
    """`given` as an int or a float; None if it is neither a number nor the text of one."""
    if type(given) is float or (type(given) is int and abs(given) < _EXACT_INTEGER):
        return given
    if isinstance(given, bool) or not isinstance(given, (int, float, str)):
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
    record: dict[str, object] = {"step": point.step, **point.values, "time": _stamp(point.time_s)}
    record["attempt"], record["source"] = point.attempt, point.source
    if point.superseded:
        record["superseded"] = True
    record["schema_version"] = SCHEMA_VERSION
    return record


def _to_line(point: Point) -> bytes:
    return jsonio.encode_quickly(to_record(point), point.values.values())


def from_record(record: Mapping[str, Any]) -> Point:
    """The point in a line of metrics.jsonl. Raises KeyError, TypeError or ValueError if invalid."""
    values = {
        name: value
        for name, given in record.items()
        if name not in _RESERVED_FIELDS and (value := number(given)) is not None
    }
    return Point(
        step=None if record["step"] is None else int(record["step"]),
        values=values,
        time_s=_epoch_s(record["time"]),
        source=str(record["source"]),
        attempt=int(record["attempt"]),
        superseded=bool(record.get("superseded")),
    )


def read_history(run: RunFolder) -> Iterator[Point]:
    """The points that no resume has superseded, oldest first for each name."""
    return (point for point in read_all(run) if not point.superseded)


def read_all(run: RunFolder) -> Iterator[Point]:
    """Every point, including the superseded."""
    for record in jsonio.read_lines(run.metrics_file, dict[str, Any]):
        try:
            yield from_record(record)
        except (KeyError, TypeError, ValueError):
            continue


def append(run: RunFolder, points: Iterable[Point]) -> int:
    """Returns the number of bytes that they take."""
    lines = b"".join(map(_to_line, points))
    jsonio.append_encoded(run.metrics_file, lines)
    return len(lines)


def rewrite(run: RunFolder, points: Iterable[Point]) -> None:
    with replacing(run.metrics_file) as file:
        file.writelines(_to_line(point) for point in points if point.values)
