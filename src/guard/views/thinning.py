"""Cutting a long series down to what a plot can show, without losing a peak."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guard.views.timeline import Curve

Floats = NDArray[np.float64]

STRETCHES = 300  # about one for each two pixels
_LARGEST = 1e150  # past this, an axis's arithmetic overflows


class Thinned(NamedTuple):
    """NaN stands wherever the line must break."""

    x: Floats
    mean: Floats
    low: Floats
    high: Floats


def thin(series: Curve) -> Thinned:
    """The mean, lowest and highest of each stretch. A short series keeps its every point."""
    columns = [
        np.array(column) for column in (series.x, series.values, series.peaks, series.pieces)
    ]
    order = np.lexsort((columns[0], columns[3]))
    x, values, peaks, pieces = (column[order] for column in columns)
    known = np.abs(values) <= _LARGEST
    values, peaks = np.where(known, values, np.nan), np.where(known, peaks, np.nan)
    stretch = np.arange(len(x), dtype=float)
    if len(x) > STRETCHES:
        stretch = np.floor((x - x.min()) / (np.ptp(x) or 1) * STRETCHES).clip(max=STRETCHES - 1)
    starts = np.flatnonzero(np.r_[True, (np.diff(stretch) != 0) | (np.diff(pieces) != 0)])
    counts = np.add.reduceat(known.astype(float), starts)
    thinned = (
        np.add.reduceat(x, starts) / np.diff(np.r_[starts, len(x)]),
        np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan),
        np.fmin.reduceat(values, starts),
        np.fmax.reduceat(peaks, starts),
    )
    breaks = np.flatnonzero(np.diff(pieces[starts])) + 1
    return Thinned(*(np.insert(column, breaks, np.nan) for column in thinned))


def merged(spans: Iterable[tuple[float, float]], length: float) -> list[tuple[float, float]]:
    """Spans that a plot of that length could not show apart, as one."""
    kept: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        is_near = bool(kept) and start - kept[-1][1] < length / STRETCHES
        kept.append((kept[-1][0], max(end, kept.pop()[1])) if is_near else (start, end))
    return kept


def spaced(marks: Iterable[float], length: float) -> list[float]:
    """One mark for each stretch that has any."""
    return list({int(mark / (length or 1) * STRETCHES): mark for mark in marks}.values())
