"""Each metric's lowest and highest value, kept so that a table need not read every history."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from guard.core import jsonio
from guard.metrics import history, names
from guard.metrics.history import Point
from guard.runs.records import SCHEMA_VERSION, Metrics
from guard.runs.run import METRIC_RANGES_FILE, METRICS_FILE, RunFolder

Range = tuple[int | float, int | float]  # the lowest and the highest


class Ranges(Struct, kw_only=True):
    """metric-ranges.json. It leaves out values that are superseded or not finite."""

    schema_version: int = SCHEMA_VERSION
    history_bytes: int = 0  # the size of the metrics.jsonl that it describes
    ranges: dict[str, Range] = {}

    def add(self, points: Iterable[Point]) -> None:
        ranges = self.ranges
        for point in points:
            for name, value in point.values.items():
                if math.isfinite(value):
                    low, high = ranges.get(name) or ranges.setdefault(name, (value, value))
                    if value < low:
                        ranges[name] = value, high
                    elif value > high:
                        ranges[name] = low, value

    def up_to_date(self, run: RunFolder) -> "Ranges":
        """These, or new ones if metrics.jsonl has changed without them, as in an older release."""
        size = 0
        with suppress(OSError):
            size = os.stat(f"{run.path}/{METRICS_FILE}").st_size
        if size == self.history_bytes:
            return self
        found = Ranges(history_bytes=size)
        found.add(history.read_history(run))
        return found


def read_ranges(run: RunFolder, last: Metrics) -> dict[str, Range]:
    """The range of each metric that was ever finite. `last` serves for one with no history."""
    recorded = Ranges()
    path = f"{run.path}/{METRIC_RANGES_FILE}"  # among thousands of runs, pathlib doubles the time
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
        recorded = jsonio.decode(file.read(), Ranges)
    found = recorded.up_to_date(run).ranges
    for name, value in last.items():
        if name not in found and not isinstance(value, str):
            found[name] = value, value
    return found


def best_end(name: str, values: Range) -> float:
    """The better end of a metric's range. Its name must have a direction."""
    return values[names.is_higher_better(name)]
