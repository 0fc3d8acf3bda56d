"""Groups of runs as rows: how many completed, and each metric's mean and deviation over those."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from guard.core.text import first_few, plural
from guard.views.table.columns import Column
from guard.views.table.result import Group, Heading, sort_order
from guard.views.table.rows import Row, Value, comparable

COUNTS = ("n", "incomplete")
SUFFIXES = ("_sd", "_n")


class Groups:
    """The runs that agree in `keys`, in the order of those values.

    A replay would count the same training twice, so it is left out if its original is there.
    """

    def __init__(self, rows: Sequence[Row], keys: Sequence[Column]) -> None:
        members = defaultdict(list)
        ids = {row.summary.run_id for row in rows}
        counted = [row for row in rows if row.replay_of not in ids]
        self._replays = len(rows) - len(counted)
        for row in counted:
            members[tuple([comparable(key.value(row)) for key in keys])].append(row)
        found = list(members.values())
        order = sort_order([(values, False) for values in zip(*members, strict=True)], len(found))
        self._keys, self._members = keys, [found[number] for number in order]
        self._completed = [[row for row in group if row.is_completed] for group in self._members]

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, number: int) -> Group:
        rows = self._members[number]
        return Group(
            {key.name: key.value(rows[0]) for key in self._keys}, [r.summary for r in rows]
        )

    def varies(self, column: Column) -> bool:
        """Whether some mean is taken over several values of it."""
        return any(len({comparable(column.value(r)) for r in g}) > 1 for g in self._completed)

    def cells(
        self, columns: Sequence[Column], asked: Sequence[Column]
    ) -> dict[Heading, list[Value]]:
        """Each heading's values, one for each group. The counts follow the settings."""
        measures = [column for column in columns if column.has_mean and column not in self._keys]
        generated = {*COUNTS, *(c.name + suffix for c in measures for suffix in SUFFIXES)}
        named = {c: c.full_name if c.name in generated else c.name for c in (*self._keys, *columns)}
        found: dict[Heading, list[Value]] = {}
        for column, name in named.items():
            if column not in measures:
                heading = Heading(name, "setting", name, column in asked)
                found[heading] = list(self._shared_values(column))
        found[Heading("n", "count", "n", True)] = [len(group) for group in self._completed]
        found[Heading("incomplete", "count", "incomplete", True)] = [
            len(group) - len(completed)
            for group, completed in zip(self._members, self._completed, strict=True)
        ]
        for column in measures:
            for suffix, values in self._statistics(column).items():
                name = named[column]
                found[Heading(name + suffix, "metric", name, column in asked)] = values
        return found

    def notes(self, columns: Sequence[Column]) -> Iterator[str]:
        """What the means are taken over, among these columns, and which runs they leave out."""
        if varied := [column.name for column in columns if self.varies(column)]:
            yield f"averaged over {first_few(varied)}"
        states = Counter(r.field("state") for g in self._members for r in g if not r.is_completed)
        if states:
            counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
            yield f"incomplete, and so in no mean: {counts}"
        if self._replays:
            yield f"left out, so that no run counts twice: {plural(self._replays, 'replay')}"

    def _shared_values(self, column: Column) -> Iterator[Value]:
        """A group's value is that of the runs in its means; it has none if they disagree."""
        for members, completed in zip(self._members, self._completed, strict=True):
            values = [column.value(row) for row in completed or members]
            yield values[0] if len(set(map(comparable, values))) == 1 else None

    def _statistics(self, column: Column) -> dict[str, list[Value]]:
        """By suffix. `_n` is there only if some mean is of fewer values than its group's `n`."""
        samples = [
            cast(list[float], [value for value in map(column.value, group) if value is not None])
            for group in self._completed
        ]
        pairs = [mean_and_deviation(values) for values in samples]
        found: dict[str, list[Value]] = {"": [p[0] for p in pairs], "_sd": [p[1] for p in pairs]}
        if any(0 < len(s) < len(g) for s, g in zip(samples, self._completed, strict=True)):
            found["_n"] = [len(values) for values in samples]
        return found


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, or None where there are too few values.

    `statistics` takes seconds over thousands of groups, and raises on NaN.
    """
    if len(values) < 2:
        return (values[0] if values else None), None
    if not math.isfinite(total := sum(values)):
        return total, math.nan
    is_constant = values.count(values[0]) == len(values)  # rounding must not give it a deviation
    mean = values[0] if is_constant else math.fsum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1)
