import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.web.curves import MAX_BINS, Curve, aligned, mean_of

nan = math.nan


def curve(x, values, window=None):
    made = Curve(window)
    made.add(x, values)
    return made


@given(st.integers(0, 10**6), st.integers(1, 20), st.sampled_from([1e-3, 1, 1e9]))
def test_however_points_arrive_few_are_kept_and_no_spike_or_weight_is_lost(seed, parts, scale):
    random = np.random.default_rng(seed)
    x, values = random.permutation(20_000) * scale, random.normal(size=20_000)
    thinned = Curve()
    for some in np.array_split(np.arange(20_000), parts):
        thinned.add(x[some], values[some])
    at, _, [line] = aligned([thinned])
    assert MAX_BINS / 2 <= len(at) <= MAX_BINS
    assert (line.low.min(), line.high.max()) == (values.min(), values.max())
    assert 0 <= x[values.argmax()] - at[line.high.argmax()] < thinned.width
    assert thinned.bins.total.sum() == pytest.approx(values.sum())


def test_short_curves_stay_whole_and_only_a_bad_value_is_a_gap():
    x, _, (one, other) = aligned([curve([0, 2, 4], [1, math.inf, 3]), curve([1, 2], [5, 6])])
    assert x.tolist() == [0, 1, 2, 4]
    np.testing.assert_equal([one.middle, other.middle], [[1, nan, nan, 3], [nan, 5, 6, nan]])
    assert one.is_point.tolist() == [True, False, True, True]


def test_a_window_is_kept_whole_with_one_neighbour_on_each_side():
    zoomed = Curve((5000, 5010))
    for first in range(0, 100_000, 1000):
        zoomed.add(range(first, first + 1000), range(1000))
    assert zoomed.bins.x.tolist() == list(range(4999, 5012))


def test_a_mean_is_of_the_runs_that_reach_each_step():
    runs = curve([0, 1, 2, 3], [1, 2, 3, nan]), curve([0, 2, 3, 4], [3, 7, 7, 9]), curve([0], [8])
    x, _, each = aligned(runs)
    mean = mean_of(x, each)
    np.testing.assert_equal(mean.middle, [4, 3.5, 5, nan, 9])
    assert mean.counts.tolist() == [3, 2, 2, 2, 1]
    deviation = statistics.stdev([1, 3, 8])
    assert (mean.low[0], mean.high[0]) == pytest.approx((4 - deviation, 4 + deviation))
    assert math.isnan(mean.high[4])
