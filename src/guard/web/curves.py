"""Series of any length, thinned to what a chart can show without losing a spike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Span = tuple[float, float]

MAX_BINS = 600  # along the x axis: about one for each pixel
MAX_VALUE = 1e150  # past this, an axis's arithmetic overflows


class _Bins(NamedTuple):
    """Points that are merged, in order of x. A bin with no known value is a gap."""

    x: Floats  # of its first point
    known: Floats  # how many finite values it has
    total: Floats
    low: Floats
    high: Floats

    def merged(self, width: float) -> "_Bins":
        keys = _keys(self.x, width)
        starts = np.flatnonzero(np.diff(keys, prepend=-math.inf))
        ways = np.fmin, np.add, np.add, np.fmin, np.fmax
        return _Bins(
            *(way.reduceat(column, starts) for way, column in zip(ways, self, strict=True))
        )

    @property
    def mean(self) -> Floats:
        return self.total / np.where(self.known, self.known, math.nan)


class Curve:
    """Takes points in any order, and keeps at most `MAX_BINS` bins of them.

    A short curve stays whole. A bin's width is a power of two, so that bins can be merged again as
    the curve grows. Outside a `window`, only the nearest point on each side is kept.
    """

    def __init__(self, window: Span | None = None) -> None:
        self._window, self.width = window, 0.0
        self.bins = _Bins(*np.empty((5, 0)))

    def __len__(self) -> int:
        return len(self.bins.x)

    @property
    def highest(self) -> float | None:
        return float(np.nanmax(self.bins.high)) if self.bins.known.any() else None

    def add(self, x: ArrayLike, values: ArrayLike, peaks: ArrayLike = math.nan) -> None:
        """A value that is not finite is a gap. A peak is the highest since the point before."""
        values = np.asarray(values, float)
        known = np.abs(values) <= MAX_VALUE
        low = np.where(known, values, math.nan)
        high = np.maximum(low, np.fmax(low, np.asarray(peaks, float)))
        new = np.asarray(x, float), known, np.nan_to_num(low), low, high
        columns = np.concatenate([self.bins, new], axis=1)
        columns = columns[:, np.argsort(columns[0], kind="stable")]
        if self._window:
            first = np.searchsorted(columns[0], self._window[0])
            last = np.searchsorted(columns[0], self._window[1], side="right")
            columns = columns[:, max(0, first - 1) : last + 1]
        self.width = _fitting_width(columns[0], self.width)
        self.bins = _Bins(*columns).merged(self.width)


class Values(NamedTuple):
    """A line and its band, with an item for each x of a chart. NaN where there is none."""

    middle: Floats
    low: Floats
    high: Floats
    is_point: NDArray[np.bool_]  # the line passes over the others, but a NaN here is a gap
    counts: Floats | None = None  # for a mean: how many runs it is of


def aligned(curves: Sequence[Curve]) -> tuple[Floats, float, list[Values]]:
    """One x axis for all, the width of its bins, and each curve's means and extremes in those."""
    x = np.sort(np.concatenate([curve.bins.x for curve in curves]))
    width = _fitting_width(x, max(curve.width for curve in curves))
    keys, firsts = np.unique(_keys(x, width), return_index=True)
    found = []
    for bins in (curve.bins.merged(width) for curve in curves):
        places = np.searchsorted(keys, _keys(bins.x, width))
        columns, is_point = np.full((3, len(keys)), math.nan), np.zeros(len(keys), bool)
        columns[:, places], is_point[places] = (bins.mean, bins.low, bins.high), True
        found.append(Values(columns[0], columns[1], columns[2], is_point))
    return x[firsts], width, found


def mean_of(x: Floats, runs: Sequence[Values]) -> Values:
    """The mean of the runs that reach each x, between minus and plus one sample deviation.

    A run counts between its own points by linear interpolation, and makes a gap where it has one.
    """
    rows = np.array([np.interp(x, x[run.is_point], run.middle[run.is_point]) for run in runs])
    spans = (x[run.is_point][[0, -1]] for run in runs)
    reaches = np.array([(first <= x) & (x <= last) for first, last in spans])
    counts = reaches.sum(axis=0).astype(float)
    mean = rows.sum(axis=0, where=reaches) / np.where(counts, counts, math.nan)
    squares = ((rows - mean) ** 2).sum(axis=0, where=reaches)
    deviation = np.sqrt(squares / np.where(counts > 1, counts - 1, math.nan))
    is_point = np.any([run.is_point for run in runs], axis=0)
    mean[~is_point] = math.nan
    return Values(mean, mean - deviation, mean + deviation, is_point, counts)


def _keys(x: Floats, width: float) -> Floats:
    return np.floor(x / width) if width else x


def _fitting_width(sorted_x: Floats, width: float) -> float:
    """The least width, from this one up, at which these fill no more than `MAX_BINS`."""
    while np.count_nonzero(steps := np.diff(_keys(sorted_x, width))) >= MAX_BINS:
        width = 2 * width or 2.0 ** math.floor(math.log2(np.median(steps[steps > 0])))
    return width
