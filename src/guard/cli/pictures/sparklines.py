"""Series as rows of bars."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from guard.cli.layout import Cell

_BARS = "▁▂▃▄▅▆▇█"
_NO_READING = "·"
_NEAR_LIMIT = 0.9
_LATE_S = 3  # a new stretch is shown only once a reading can have come for it


def by_time(readings: Mapping[int, float], end_s: float, span_s: float, width: int) -> list[float]:
    """The highest reading in each of `width` stretches, or NaN.

    The stretches are fixed to the clock, so that the bars move along and do not flicker.
    """
    stretch_s, bins = span_s / width, [math.nan] * width
    first = int((end_s - _LATE_S) / stretch_s) - width + 1
    for at_s, value in readings.items():
        if (index := min(width - 1, int(at_s / stretch_s) - first)) >= 0:
            bins[index] = value if math.isnan(bins[index]) else max(bins[index], value)
    return bins


def gauge(values: Sequence[float], floor: float, limit: float | None) -> list[Cell]:
    """Only a value at the limit makes a full bar. With no limit, the highest does."""
    top = limit or max(filter(math.isfinite, values), default=floor)

    def bar(value: float) -> Cell:
        if not math.isfinite(value):
            return Cell(_NO_READING, "dim")
        share = (value - floor) / (top - floor) if top > floor else float(bool(limit))
        style = "red" if share >= 1 else "yellow" if share >= _NEAR_LIMIT else "green"
        return Cell(_bar(share), style if limit else "cyan")

    return _joined([bar(value) for value in values])


def curve(values: Sequence[float], width: int) -> list[Cell]:
    """From the lowest to the highest, in means if there are more values than bars."""
    count = min(width, len(values))
    parts = (
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    )
    means = [sum(value / len(part) for value in part) for part in parts]
    finite = [
        mean / 2 for mean in means if math.isfinite(mean)
    ]  # halved, so that no span overflows
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    bars = [
        Cell(_bar((mean / 2 - low) / (span or 1)), "cyan")
        if math.isfinite(mean)
        else Cell("!", "red")
        for mean in means
    ]
    return _joined([Cell(_NO_READING, "dim")] * (width - count) + bars)


def _bar(share: float) -> str:
    return _BARS[int(min(max(share, 0), 1) * (len(_BARS) - 1))]


def _joined(bars: list[Cell]) -> list[Cell]:
    alike = groupby(bars, key=lambda bar: bar.style)
    return [Cell("".join(bar.text for bar in group), style) for style, group in alike]
