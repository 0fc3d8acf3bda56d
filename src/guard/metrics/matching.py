"""Which save followed each value of a metric, within one attempt.

A log and its checkpoints often count differently: one from 0 and one from 1, or one in epochs and
one in steps. So counters are used only where they fit each other, and time otherwise.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from guard.core import clock
from guard.metrics.ranking import Value
from guard.runs.good import is_whole
from guard.runs.pick import name_pattern, numbers_in_names
from guard.runs.records import Checkpoint

Matches = list[tuple[Value, Checkpoint]]

_DATED_SOURCES = ("output", "tensorboard")  # in the others, a value's time may be a little late
_CLEARLY_NEARER = 4  # times


class _Counters(NamedTuple):
    """The values and the saves that have a counter, by that counter. Neither is empty."""

    values: dict[float, Value]
    saves: dict[float, Checkpoint]

    def coincidences(self, offset: int) -> list[float]:
        """For each value with a save at its counter plus `offset`, the seconds between the two."""
        pairs = ((value, self.saves.get(at + offset)) for at, value in self.values.items())
        return [abs(written_s(save) - value.time_s) for value, save in pairs if save]

    def offset(self) -> int:
        """By how much the saves count ahead: what fits most of them, or else is clearly nearest."""

        def misfit(offset: int) -> tuple[int, float]:
            gaps_s = self.coincidences(offset)
            return -len(gaps_s), median(gaps_s or [0]) * (_CLEARLY_NEARER if offset else 1)

        return min((0, 1, -1), key=misfit)

    def share_that_fits(self) -> float:
        return len(self.coincidences(self.offset())) / min(len(self.values), len(self.saves))

    def end_together(self) -> bool:
        return abs(max(self.values) - max(self.saves)) <= 1

    def are_in_one_unit(self) -> bool:
        """For steps. Either side may be epochs under that name, as TensorBoard's often are."""
        lower, higher = sorted((max(self.values), max(self.saves)))
        are_apart = all(after - before > 2 for before, after in pairwise(self.values))
        return (
            self.end_together()
            or higher < 2 * lower
            or (are_apart and self.share_that_fits() > 0.5)
        )


def written_s(save: Checkpoint) -> float:
    return clock.epoch_s(save.written_at)


def match(values: list[Value], saves: list[Checkpoint]) -> Matches | None:
    """Each value that a save followed, with that save; None if nothing shows their order.

    `saves` are in the order written. One made just before its validation counts as following it.
    """
    if not (values and saves):
        return []
    steps, epochs = _by_step(values), _by_epoch(values)
    saved_steps = _counted((save.step, save) for save in saves)
    saved_epochs = _counted((save.epoch, save) for save in saves)
    numbers = numbers_in_names(saves)
    in_names = _counted((numbers.get(save.number), save) for save in saves)
    if steps and saved_steps and _Counters(steps, saved_steps).are_in_one_unit():
        return _by_counters(_Counters(steps, saved_steps), saves)
    if epochs and saved_epochs:
        return _by_counters(_Counters(epochs, saved_epochs), saves)

    unlike = [
        _Counters(logged, saved)
        for logged in (epochs, steps)
        for saved in (saved_epochs, in_names, saved_steps)
        if logged and saved
    ]
    fittest = max(unlike, key=_Counters.share_that_fits, default=None)
    series = _longest_series(saves)
    has_times = len({value.time_s for value in values}) >= min(len(values), len(series))
    has_exact_times = has_times and all(value.source in _DATED_SOURCES for value in values)
    if (
        fittest
        and fittest.share_that_fits() > 0.5
        and (fittest.end_together() or not has_exact_times)
    ):
        return _by_counters(fittest, saves)
    if len(series) == len(values) and not has_exact_times:
        return list(zip(values, series, strict=True))
    return _by_time(values, saves) if has_times else None


def _by_step(values: list[Value]) -> dict[float, Value]:
    """The first value of each step; none if it starts again with each epoch, or stands still."""
    stepped = [(value.step, value) for value in values if value.step is not None]
    for (step, value), (next_step, next_value) in pairwise(stepped):
        if next_step < step or (next_step == step and next_value.epoch != value.epoch):
            return {}
    firsts: dict[float, Value] = dict(reversed(stepped))
    return dict(sorted(firsts.items())) if 2 * len(firsts) > len(stepped) else {}


def _by_epoch(values: list[Value]) -> dict[float, Value]:
    """The last value of each epoch, since a progress bar shows the previous epoch's until then."""
    counted = [(value.epoch, value) for value in values if value.epoch is not None]
    goes_back = any(after[0] < before[0] for before, after in pairwise(counted))
    return {} if goes_back else dict(counted)


def _counted(pairs: Iterable[tuple[int | None, Checkpoint]]) -> dict[float, Checkpoint]:
    """The first save at each counter; none if it goes back or mostly stands still in a series."""
    counted: dict[float, Checkpoint] = {}
    by_series = defaultdict(list)
    for counter, save in pairs:
        if counter is not None:
            counted.setdefault(counter, save)
            by_series[name_pattern(save)].append(counter)
    for counters in by_series.values():
        if counters != sorted(counters) or 2 * len(set(counters)) <= len(counters):
            return {}
    return dict(sorted(counted.items()))


def _longest_series(saves: list[Checkpoint]) -> list[Checkpoint]:
    ((pattern, _),) = Counter(map(name_pattern, saves)).most_common(1)
    return [save for save in saves if name_pattern(save) == pattern]


def _by_counters(counters: _Counters, saves: list[Checkpoint]) -> Matches:
    offset, reached = counters.offset(), list(counters.saves)
    counted = {save.number for save in counters.saves.values()}
    uncounted = [s for s in saves if s.number not in counted and s.step is s.epoch is None]
    matches = []
    for counter, value in counters.values.items():
        save = counters.saves.get(counter + offset)
        if save is None:
            index = bisect_left(reached, counter + offset)
            before = counters.saves[reached[index - 1]] if index else None
            after = counters.saves[reached[index]] if index < len(reached) else None
            save = _uncounted_between(before, after, value, uncounted) or after
        if save:
            matches.append((value, save))
    return matches


def _uncounted_between(
    before: Checkpoint | None, after: Checkpoint | None, value: Value, uncounted: list[Checkpoint]
) -> Checkpoint | None:
    """A save whose counter could not be read, or a final model that has none."""
    start_s = written_s(before) if before else -math.inf
    end_s = written_s(after) if after else math.inf
    for save in (save for save in uncounted if start_s < written_s(save) < end_s):
        if not is_whole(save) or (after is None and written_s(save) >= value.time_s):
            return save
    return None


def _by_time(values: Sequence[Value], saves: list[Checkpoint]) -> Matches:
    """The next save, unless the previous one is nearer, and is not the previous value's."""
    times_s = list(map(written_s, saves))
    matches, last_value_s = [], -math.inf
    for _, repeats in groupby(values, key=lambda value: value.value):  # as a bar shows it again
        value = next(repeats)
        index = bisect_left(times_s, value.time_s)
        next_s = times_s[index] if index < len(saves) else math.inf
        if index:
            previous_s = times_s[index - 1]
            if value.time_s - previous_s < min(next_s - value.time_s, previous_s - last_value_s):
                index -= 1
        if index < len(saves):
            matches.append((value, saves[index]))
        last_value_s = value.time_s
    return matches
