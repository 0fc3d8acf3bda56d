"""The format of metrics.jsonl, and reading a run's metrics back from it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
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


def read_all(run: RunFolder) -> Iterator[Point]:
    """Every point, including the superseded."""
    for record in jsonio.read_lines(run.metrics_file, dict[str, Any]):
        with suppress(KeyError, TypeError, ValueError):
            yield from_record(record)


def rewrite(run: RunFolder, points: Iterable[Point]) -> None:
    with replacing(run.metrics_file) as file:
        file.writelines(jsonio.encode(to_record(point)) for point in points if point.values)
