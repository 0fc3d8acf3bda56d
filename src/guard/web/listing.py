"""The live page's table of runs: the rows in view, and those whose curves are drawn."""

import math
from collections.abc import Sequence
from itertools import islice

from guard.core.errors import GuardError
from guard.core.text import plural
from guard.runs.records import LIVE_STATES
from guard.views.table.query import Selection
from guard.views.table.result import Table
from guard.views.table.summaries import RunSummary, Summary
from guard.web.address import Address
from guard.web.catalog import Catalog
from guard.web.labels import Labels
from guard.web.rows import PageRow, fitting_rows, metrics_of, page_rows, subjects_of

_ROWS_PER_PAGE = 12  # so that the curves stay near
_DRAWN_BY_DEFAULT = 6
MAX_DRAWN_RUNS = 100
NONE_PICKED = "-"  # as a `pick`, since with no pick at all the first rows are drawn


class Listing:
    """A query that cannot be answered gives a `problem`, and no rows."""

    def __init__(self, catalog: Catalog, runs: Sequence[Summary], address: Address) -> None:
        self._catalog, self.total = catalog, len(runs)
        self.all_projects, self.labels = catalog.all_projects, Labels(runs)
        self.sweeps = list(dict.fromkeys(filter(None, (getattr(r, "sweep", "") for r in runs))))
        self.table, self.problem = Table([], [], [], []), ""
        self.names: list[str] = []  # that a query can use
        self.seed_keys: list[str] = []  # to group by, if there are several seeds to average
        self.best_first: list[str] = []  # to sort those groups by
        try:
            if runs:
                self._answer(Selection(_by_urgency(runs), address.query(catalog.all_projects)))
        except GuardError as error:
            self.problem = str(error)
        self.rows = page_rows(self.table, self.labels)
        self.pages = max(1, math.ceil(len(self.rows) / _ROWS_PER_PAGE))
        self.page = min(address.page, self.pages)
        first = (self.page - 1) * _ROWS_PER_PAGE
        self.in_view = range(first, min(first + _ROWS_PER_PAGE, len(self.rows)))
        picked = self._picked(address.all("pick"))
        self.picked_keys = list(map(self.key, picked))
        self.drawn = fitting_rows(picked, MAX_DRAWN_RUNS)
        self.left_out = sum(bool(row.drawable) for row in picked) - len(self.drawn)
        colours = self.labels.colours([row.runs for row in self.drawn])
        self.colours = dict(zip(map(self.key, self.drawn), colours, strict=True))
        self.subjects = subjects_of(self.drawn, colours, self.labels)

    @property
    def metrics(self) -> list[str]:
        return metrics_of(self.drawn)

    @property
    def count(self) -> str:
        """Such as `12 of 40, in 4 groups`."""
        found = sum(len(row.runs) for row in self.rows)
        text = f"{found:,}" if found == self.total else f"{found:,} of {self.total:,}"
        return f"{text}, in {plural(len(self.rows), 'group')}" if self.table.groups else text

    @property
    def is_all_picked(self) -> bool:
        return all(self.key(self.rows[number]) in self.picked_keys for number in self.in_view)

    def _answer(self, selection: Selection) -> None:
        columns, is_grouped = selection.columns, bool(selection.query.group_by)
        self.names = [column.name for column in (*columns.settings, *columns.metrics)]
        self.table = selection.groups_table() if is_grouped else selection.runs_table()
        self.seed_keys = [] if is_grouped else selection.keys_across_seeds()
        self.best_first = selection.best_first()

    def key(self, row: PageRow) -> str:
        """How an address picks it."""
        return (
            row.label if row.group else self._catalog.key(row.runs[0].runs_dir, row.runs[0].run_id)
        )

    def _picked(self, keys: list[str]) -> list[PageRow]:
        """The first few, unless the address picks one of these rows, or says that it picks none."""
        by_key = {self.key(row): row for row in self.rows} if keys else {}
        picked = [by_key[key] for key in dict.fromkeys(keys) if key in by_key]
        if picked or NONE_PICKED in keys:
            return picked
        return list(islice((row for row in self.rows if row.drawable), _DRAWN_BY_DEFAULT))


def _by_urgency(runs: Sequence[Summary]) -> list[Summary]:
    """Live runs, then the others, each newest first. Queued ones come last, oldest first."""
    queued = [run for run in runs if run.state == "queued"]
    others = [run for run in reversed(runs) if run.state != "queued"]
    others.sort(key=lambda run: not (isinstance(run, RunSummary) and run.state in LIVE_STATES))
    return others + queued
