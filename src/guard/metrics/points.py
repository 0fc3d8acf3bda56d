"""Values that were logged together, and their line in metrics.jsonl."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from guard.core import clock
from guard.metrics import names
from guard.runs.records import SCHEMA_VERSION

# Best first: exact and named by the user, then exact, then rare, then rounded for the eye.
SOURCES = ("logged", "csv", "tensorboard", "trainer_state", "output")

_OWN_FIELDS = ("schema_version", "time", "attempt", "source", "step", "superseded")
_LARGEST_WHOLE = 2**63 - 1
_DEEPEST_NESTING = 4


class Point(Struct, kw_only=True):
    step: int | None
    values: dict[str, float]  # NaN and the infinities are floats here
    time_s: float  # since the epoch; never before it was logged, and often a little after
    source: str
    attempt: int = 1
    superseded: bool = False


def point_of(fields: Iterable[tuple[str, object]], source: str, time_s: float) -> Point:
    """The numbers among `fields`, with the step set apart."""
    point = Point(step=None, values={}, time_s=time_s, source=source)
    for name, given in _flattened(fields, _DEEPEST_NESTING):
        if (value := number(given)) is None or not names.is_recordable(name):
            continue
        whole = abs(value) <= _LARGEST_WHOLE and value == int(value)
        if whole and names.is_step(name) and (point.step is None or "global" in name.lower()):
            point.step = int(value)
        else:
            point.values[f"{name}_" if name in _OWN_FIELDS else name] = value
    return point


def number(given: object) -> float | None:
    if isinstance(given, bool) or not isinstance(given, int | float | str):
        return None
    try:
        value = float(given)
    except (ValueError, OverflowError):
        return None
    whole = isinstance(given, int) or (isinstance(given, str) and given.lstrip("+-").isdecimal())
    return int(given) if whole and math.fabs(value) < _LARGEST_WHOLE else value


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
    """Raises KeyError, TypeError or ValueError if guard did not write it."""
    numbers = ((name, number(value)) for name, value in record.items() if name not in _OWN_FIELDS)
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
