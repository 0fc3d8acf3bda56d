"""Putting runs in order by one metric, for `guard prune` and the message about a sweep."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from guard.core.errors import GuardError, UsageError
from guard.core.text import first_few
from guard.metrics import names
from guard.metrics.best import best_values
from guard.metrics.history import read_history
from guard.metrics.ranking import ranking_metric
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

Direction = Literal["lowest", "highest"]


class Ranking(NamedTuple):
    metric: str
    direction: Direction
    by_last: bool  # each run's last value counts, and not its best
    values: dict[RunFolder, float]  # the best first, of the runs that have a finite one

    def __str__(self) -> str:
        """As in `the lowest val_loss that each reached`."""
        verb = "ended with" if self.by_last else "reached"
        return f"the {self.direction} {self.metric} that each {verb}"


def rank_runs(
    runs: dict[RunFolder, Manifest],
    metric: str | None = None,
    direction: Direction | None = None,
    *,
    by_last: bool = False,
) -> Ranking:
    """The metric defaults to the one that RUN@best goes by, and the direction to its name's.

    Runs that tie keep their order. Raises GuardError if no run has a value.
    """
    metric = metric or _usual_metric(runs)
    usual: Direction = "highest" if names.is_higher_better(metric) else "lowest"
    values = {}
    for run, manifest in runs.items():
        if by_last or metric == "step":
            found = [manifest.metrics.get(metric)]
        elif names.has_direction(metric) and direction in (None, usual):
            found = [best_values(run, manifest).get(metric)]
        else:
            found = [point.values.get(metric) for point in read_history(run)]
        if finite := [v for v in found if isinstance(v, int | float) and math.isfinite(v)]:
            values[run] = max(finite) if (direction or usual) == "highest" else min(finite)
    if not values:
        raise GuardError(f"no completed run of these has a finite {metric}{_known(runs)}")
    if direction is None and not names.has_direction(metric):
        raise UsageError(f"which {metric} is best? Add --lowest or --highest")
    direction = direction or usual
    order = sorted(values, key=values.__getitem__, reverse=direction == "highest")
    return Ranking(metric, direction, by_last, {run: values[run] for run in order})


def _usual_metric(runs: dict[RunFolder, Manifest]) -> str:
    """Of the runs' own choices, a held-out one before any other, and then the most common."""
    counts = Counter(found.name for run in runs if (found := ranking_metric(run, min_values=1)))
    if not counts:
        raise GuardError(f"these runs logged no loss or score to rank them by{_known(runs)}")
    return max(counts, key=lambda name: (names.is_held_out(name), counts[name]))


def _known(runs: dict[RunFolder, Manifest]) -> str:
    known = sorted({name for manifest in runs.values() for name in manifest.metrics} - {"step"})
    return f"; --by takes {first_few(known)}" if known else ""
