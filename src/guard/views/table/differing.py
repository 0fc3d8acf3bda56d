"""Which settings tell some runs apart, and so deserve a column."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from guard.command.places import is_output_option
from guard.views.table.columns import Column, Columns
from guard.views.table.rows import Row, Value, comparable

_LOG_PATH = re.compile(r"(^|[_.])log(s|ging)?_?(dir|file|path)$")


def differing_settings(rows: Sequence[Row], columns: Columns) -> list[Column]:
    """The keys of the runs' grids, and then each other setting that differs and says something new.

    Only in a completed run does a setting's absence count: another may have ended, or be waiting,
    before its script reported any.
    """
    values = defaultdict(set)
    for key, value in set(chain.from_iterable(row.settings.items() for row in rows)):
        values[key].add(value)
    completed = [row.settings for row in rows if row.is_completed]
    counts = Counter(chain.from_iterable(completed))

    def differs(key: str) -> bool:
        is_absent = bool(values[key]) and counts[key] < len(completed)
        return is_absent or (len(values[key]) > 1 and len(set(map(comparable, values[key]))) > 1)

    typed_names = set(chain.from_iterable(row.params for row in rows))
    grid = [c for c in columns.grid if c.name.removeprefix("config.") in typed_names]
    others = [
        column
        for column in columns.settings
        if column not in grid and differs(column.key)
        if not _is_own_path(column.key, values[column.key], rows)
        if not any(_repeats(column, key, rows) for key in grid)
    ]
    seeds = [column for column in others if "seed" in column.key and column.key != "seed"]
    return grid + [
        column
        for column in others
        if not (column.key == "seed" and any(_repeats(column, seed, rows) for seed in seeds))
    ]


def _is_own_path(key: str, values: set[Value], rows: Sequence[Row]) -> bool:
    """Whether the setting only says where each run writes, or what it is called."""
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) < len(values):
        return False
    if is_output_option(key, texts[0]) or _LOG_PATH.search(key):
        return True
    if any("{output_dir}" in text or "{run_id}" in text for text in texts):
        return True
    return any(f"/{r.summary.run_id}/" in f"/{r.settings[key]}/" for r in rows if key in r.settings)


def _repeats(column: Column, other: Column, rows: Sequence[Row]) -> bool:
    """Whether it has the other's value wherever it has one, as `optim.lr={lr}` makes it."""
    pairs = ((row.settings.get(column.key), row.settings.get(other.key)) for row in rows)
    return all(own is None or comparable(own) == comparable(its) for own, its in pairs)
