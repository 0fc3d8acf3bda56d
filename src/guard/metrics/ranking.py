"""Which of a run's metrics says how good a checkpoint is, and that metric's values."""

import math
from collections import Counter
from typing import NamedTuple

from guard.metrics import history, names
from guard.metrics.history import Point
from guard.runs.run import RunFolder

_WORDS_OF_A_TOTAL = {"loss", "total", "epoch", "lm", *names.AVERAGES}


class Value(NamedTuple):
    value: float
    step: int | None
    epoch: float | None
    time_s: float
    source: str
    attempt: int


class Metric(NamedTuple):
    name: str
    values: list[Value]  # in the order logged, with those that a resume superseded

    def badness(self, value: Value) -> float:
        """A sort key that puts the best value first."""
        return -value.value if names.is_higher_better(self.name) else value.value

    def phrase(self, value: Value) -> str:
        """As in `the lowest val_loss, 0.3 at epoch 2`."""
        extreme = "highest" if names.is_higher_better(self.name) else "lowest"
        text = f"the {extreme} {self.name}, {value.value:.6g}"
        if value.step is not None:
            return f"{text} at step {value.step}"
        return text if value.epoch is None else f"{text} at epoch {value.epoch:g}"


def ranking_metric(run: RunFolder, min_values: int) -> Metric | None:
    """The fittest metric among those with at least `min_values` values, if there is one."""
    counts: Counter[str] = Counter()
    apart: set[str] = set()  # logged at least once apart from a training step's loss
    for point in history.read_all(run):
        counts.update(point.values.keys())
        if point.step is None or not any(map(names.is_whole_loss, point.values)):
            apart.update(point.values)
    fit = [n for n, count in counts.items() if count >= min_values and names.has_direction(n)]
    if not fit:
        return None
    name = min(fit, key=lambda name: _preference(name, name in apart))
    points = (point for point in history.read_all(run) if name in point.values)
    return Metric(name, [_value(point, name) for point in points])


def _preference(name: str, is_logged_apart: bool) -> tuple[object, ...]:
    """Validation before test before the rest; in each, a whole loss, then a score, then a part.

    Outside validation a score comes before the loss, unless it is a training batch's own.
    """
    words = names.words(name)
    rank = names.score_rank(name)
    if names.is_held_out(name):
        is_total = all(word in _WORDS_OF_A_TOTAL or names.is_held_out(word) for word in words)
        order = int("test" in words), 1 if rank is not None else 0 if is_total else 2
    elif rank is not None:
        order = 2, 0 if is_logged_apart and "train" not in words else 2
    else:
        order = 2, 1
    is_average = not names.AVERAGES.isdisjoint(words)  # of the batches that are printed too
    return order, rank or 0, "step" in words, not is_average, len(words), name


def _value(point: Point, name: str) -> Value:
    epochs = (v for key, v in point.values.items() if names.is_epoch(key) and math.isfinite(v))
    return Value(
        point.values[name],
        point.step,
        next(epochs, None),
        point.time_s,
        point.source,
        point.attempt,
    )
