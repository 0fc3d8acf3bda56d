"""The table of `guard ls` as a page shows it, and the lines that its rows put on a chart."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from guard.core.text import plural
from guard.views import wording
from guard.views.table.result import Group, Table
from guard.views.table.rows import Row
from guard.views.table.summaries import RunSummary, Summary, folder_of
from guard.views.table_text import column_cells
from guard.views.text import Cell
from guard.web.charts import Subject, colour_of, worth_drawing

_MAX_UNASKED = {"setting": 10, "metric": 12}  # a framework may have a hundred of each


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
        return _conditions(self.group) if self.group else []

    @property
    def drawable(self) -> list[RunSummary]:
        return [run for run in self.runs if isinstance(run, RunSummary) and run.state != "queued"]


def page_rows(table: Table) -> list[PageRow]:
    if table.runs is None:
        return [PageRow(" ".join(_conditions(group)), group.runs, group) for group in table.groups]
    return [
        PageRow(label, [run]) for label, run in zip(labels(table.runs), table.runs, strict=True)
    ]


def _conditions(group: Group) -> list[str]:
    return [wording.params({name: "none" if v is None else v}) for name, v in group.values.items()]


def labels(runs: Sequence[Summary]) -> list[str]:
    """Each run's name, or its id if that does not tell it from the others."""
    names = [run.name if isinstance(run, RunSummary) else run.run_id for run in runs]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else run.run_id for name, run in zip(names, runs, strict=True)
    ]


def page_columns(table: Table, numbers: Sequence[int]) -> tuple[list[PageColumn], list[str]]:
    """The columns of these rows, less those that their labels replace, and the table's notes."""
    part = table._replace(
        headings=[h._replace(is_asked=False) for h in table.headings],
        rows=[table.rows[number] for number in numbers],
        runs=table.runs and [table.runs[number] for number in numbers],
    )
    found, subjects, left_out = [], {role: set[str]() for role in _MAX_UNASKED}, set()
    in_label = table.groups[0].values if table.groups else ()
    for number, heading in enumerate(table.headings):
        if not heading.is_asked and (known := subjects.get(heading.role)) is not None:
            if heading.subject not in known and len(known) >= _MAX_UNASKED[heading.role]:
                left_out.add(heading.subject)
                continue
            known.add(heading.subject)
        is_label = heading.role == "field" and heading.subject in ("run_id", "name")
        if not (is_label or heading.name in in_label):
            title, *cells = column_cells(part, number)
            text = title.text.capitalize() if heading.role == "field" else title.text
            is_text = any(isinstance(row[number], str) for row in part.rows)
            found.append(PageColumn(heading.name, text, not is_text, cells))
    found.sort(key=lambda column: column.name != "state")  # a phone has room for little else
    note = f"{plural(len(left_out), 'more column')} can be asked for by name"
    return found, [*table.notes, note] if left_out else table.notes


def subjects_of(rows: Sequence[PageRow]) -> list[Subject]:
    """A line for each run. A group's mean is of its completed runs; the rest are drawn apart."""
    found = []
    for number, row in enumerate(rows):
        colour, runs = colour_of(number), row.drawable
        if row.group is None:
            found += [Subject(row.label, colour, [folder_of(run)]) for run in runs]
            continue
        if completed := [folder_of(run) for run in runs if run.state == "completed"]:
            found.append(Subject(row.label, colour, completed, "mean"))
        for label, run in zip(labels(runs), runs, strict=True):
            if run.state != "completed":
                found.append(Subject(f"{label} ({run.state})", colour, [folder_of(run)], "apart"))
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
    return worth_drawing(name for row in rows for run in row.drawable for name in Row(run).metrics)
