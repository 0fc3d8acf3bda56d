"""The table of `guard ls` as a page shows it, and the lines that its rows put on a chart."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from guard.core import jsonio
from guard.core.text import plural
from guard.runs.records import LIVE_STATES, Metrics
from guard.views import wording
from guard.views.table.result import Group, Heading, Table
from guard.views.table.rows import Row, Value
from guard.views.table.summaries import RunSummary, Summary, folder_of
from guard.views.table_text import column_cells
from guard.views.text import Cell
from guard.web.charts import Subject, worth_drawing
from guard.web.labels import Labels

_LEADING_SETTINGS = 3
_MAX_SETTINGS, _MAX_METRICS = 10, 12  # that were not asked for; a framework may have a hundred


class PageColumn(NamedTuple):
    name: str  # to sort by
    title: str
    is_numeric: bool
    cells: list[Cell]


class PageRow(NamedTuple):
    """A run or a group."""

    label: str
    runs: Sequence[Summary]
    group: Group | None = None

    @property
    def conditions(self) -> list[str]:
        """Those that select a group's runs, as `--where` takes them."""
        values = self.group.values if self.group else {}
        return [wording.params({name: "none" if v is None else v}) for name, v in values.items()]

    @property
    def drawable(self) -> list[RunSummary]:
        return [run for run in self.runs if isinstance(run, RunSummary) and run.state != "queued"]


def page_rows(table: Table, labels: Labels) -> list[PageRow]:
    if table.runs is None:
        return [PageRow(_group_label(group), group.runs, group) for group in table.groups]
    return [PageRow(labels.of(run), [run]) for run in table.runs]


def _group_label(group: Group) -> str:
    known = {name: value for name, value in group.values.items() if value is not None}
    return wording.params(known) or f"no {' or '.join(group.values)}"


def page_columns(table: Table, numbers: Sequence[int]) -> tuple[list[PageColumn], list[str]]:
    """The columns of these rows, less those that their labels replace, and the table's notes."""
    part = table._replace(
        headings=[h._replace(is_asked=False) for h in table.headings],
        rows=[table.rows[number] for number in numbers],
        runs=table.runs and [table.runs[number] for number in numbers],
    )
    shown, left_out = _shown_headings(table, part.rows)
    found = []
    for heading in shown:
        title, *cells = column_cells(part, number := table.headings.index(heading))
        text = title.text.capitalize() if heading.role == "field" else title.text
        is_text = any(isinstance(row[number], str) for row in part.rows)
        found.append(PageColumn(heading.name, text, not is_text, cells))
    note = f"{plural(left_out, 'more column')} can be asked for by name"
    return found, [*table.notes, note] if left_out else table.notes


def _shown_headings(table: Table, rows: list[list[Value]]) -> tuple[list[Heading], int]:
    """In order, and how many were left out. Only a few settings come before the metrics."""
    in_label = table.groups[0].values if table.groups else ("run_id", "name")
    headings = [
        heading
        for number, heading in enumerate(table.headings)
        if heading.name not in in_label
        if heading.is_asked or any(row[number] is not None for row in rows)
    ]
    if all(heading.is_asked for heading in headings):
        return headings, 0
    settings, metrics = ([h for h in headings if h.role == role] for role in ("setting", "metric"))
    subjects = list(dict.fromkeys(heading.subject for heading in metrics))[_MAX_METRICS:]
    extra = [*settings[_MAX_SETTINGS:], *(h for h in metrics if h.subject in subjects)]
    left_out = {heading for heading in extra if not heading.is_asked}
    state = [heading for heading in headings if heading.name == "state"]
    counts = [heading for heading in headings if heading.role == "count"]
    ordered = dict.fromkeys([*state, *settings[:_LEADING_SETTINGS], *counts, *metrics, *headings])
    return [h for h in ordered if h not in left_out], len({h.subject for h in left_out})


def subjects_of(rows: Sequence[PageRow], colours: Sequence[str], labels: Labels) -> list[Subject]:
    """A line for each run. A group's mean is of its completed runs; the rest are drawn apart."""
    found = []
    for row, colour in zip(rows, colours, strict=True):
        runs = row.drawable
        if row.group is None:
            found += [Subject(row.label, colour, [folder_of(run)]) for run in runs]
            continue
        if completed := [folder_of(run) for run in runs if run.state == "completed"]:
            found.append(Subject(row.label, colour, completed, "mean"))
        for run in (run for run in runs if run.state != "completed"):
            label = f"{labels.of(run)} ({run.state})"
            found.append(Subject(label, colour, [folder_of(run)], "apart"))
    return found


def fitting_rows(rows: Iterable[PageRow], max_runs: int) -> list[PageRow]:
    """Those that have something to draw, in order, as long as their runs are few enough."""
    found, count = [], 0
    for row in (row for row in rows if row.drawable):
        if count + len(row.drawable) <= max_runs:
            found.append(row)
            count += len(row.drawable)
    return found


def metrics_of(rows: Iterable[PageRow]) -> list[str]:
    return worth_drawing(name for row in rows for run in row.drawable for name in logged_names(run))


def logged_names(run: Summary) -> list[str]:
    """Those of a live run's metrics too that its status, which lags by a second, has yet to get."""
    names = list(Row(run).metrics)
    if run.state in LIVE_STATES:
        with suppress(OSError, ValueError):
            names += jsonio.decode(folder_of(run).latest_metrics_file.read_bytes(), Metrics)
    return names
