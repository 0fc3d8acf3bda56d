"""JSON lines that the script appends to GUARD_METRICS_FILE."""

import json
import time
from collections.abc import Iterator
from io import BufferedReader

from guard.metrics.following import Source, lines, modified_s
from guard.metrics.points import Point, point_of


class Logged(Source):
    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if not self.bookmark.holds(file):
            self.bookmark.offset = 0
        written_s = modified_s(file)
        for line in lines(file, self.bookmark, final=final):
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError):
                fields = None
            if isinstance(fields, dict):
                yield logged_point(fields, written_s)
            elif line.strip():
                self.problem = (
                    f"the line that ends at byte {self.bookmark.offset} is not a JSON object like "
                    '{"step": 1, "loss": 0.5}. Such lines are skipped'
                )


def logged_point(fields: dict[str, object], written_s: float) -> Point:
    """`_time` is when it was logged, which places it exactly before or after a checkpoint."""
    time_s = fields.pop("_time", None)
    if isinstance(time_s, float) and 0 < time_s <= time.time():
        written_s = time_s
    return point_of(fields.items(), "logged", written_s)
