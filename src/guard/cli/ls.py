"""guard ls: every run, one to a line."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, runs_dir_option, say
from guard.core.jsonio import to_plain
from guard.core.units import format_duration
from guard.views import wording
from guard.views.status import LineageRow, Summary, Unreadable, lineage, summaries
from guard.views.text import GAP, Cell, cells, clipped, columns, emit, heading, table

_LEAST_ID_CELLS = 32  # the start, a short name and the commit
_LEAST_METRIC_CELLS = 11  # loss=0.1234
_MAX_STEMS = 12  # a longer chain of branches is indented no further


@click.command()
@click.option("--tree", is_flag=True, help="Set each branch, eval and replay under its parent.")
@json_option
@runs_dir_option
def ls(tree: bool, as_json: bool, runs_dir: Path) -> None:
    """List the runs, oldest first.

    \b
    Example:
      guard ls | grep failed
    """
    runs = summaries(runs_dir)
    if tree and runs:
        _print_tree(lineage(runs), as_json)
    elif as_json:
        print_json(runs)
    elif runs:
        emit(_table(runs))
    else:
        say(f"no runs in {runs_dir}; start one with: guard exec train.py")
    for run in runs:
        if isinstance(run, Unreadable):
            say(run.problem)


def _print_tree(places: list[LineageRow], as_json: bool) -> None:
    if as_json:
        print_json([to_plain(p.run) | {"parent": p.parent, "depth": p.depth} for p in places])
    else:
        emit(_table([place.run for place in places], list(_branches(places))))


def _branches(places: list[LineageRow]) -> Iterator[str]:
    stems: list[str] = []
    for place in places:
        del stems[max(place.depth - 1, 0) :]
        label = place.run.run_id
        if parent := place.parent:
            how = parent.kind + ("" if parent.step is None else f" @{parent.step}")
            label = f"{how}: {label}" if place.depth else f"{label} ({how} of {parent.run_id})"
        if place.depth:
            label = "".join(stems[-_MAX_STEMS:]) + ("└ " if place.last else "├ ") + label
            stems.append("  " if place.last else "│ ")
        yield label


def _table(runs: list[Summary | Unreadable], labels: Sequence[str] = ()) -> list[str]:
    rows = [heading("RUN", "STATE", "TOOK", "AGE"), *map(_row, runs)]
    for row, label in zip(rows[1:], labels, strict=False):
        row[0] = Cell(label)
    metrics = [wording.metric_pairs(r.metrics) if isinstance(r, Summary) else [] for r in runs]
    room = _fit(rows, reserved=len(GAP) + _LEAST_METRIC_CELLS if any(metrics) else 0)
    times = range(2, len(rows[0]))
    if any(metrics):
        last = [*heading("METRICS"), *(Cell(_as_many_as_fit(pairs, room)) for pairs in metrics)]
        rows = [[*row, cell] for row, cell in zip(rows, last, strict=True)]
    return table(rows, right=times)


def _row(run: Summary | Unreadable) -> list[Cell]:
    if isinstance(run, Unreadable):
        return [Cell(run.run_id), Cell("unreadable", "red"), Cell(""), Cell("")]
    took = "" if run.duration_s is None else format_duration(run.duration_s)
    return [Cell(run.run_id), _state(run), Cell(took), Cell(wording.age(run.started_at))]


def _state(run: Summary) -> Cell:
    if run.stale:
        return wording.state_cell("stale")
    if run.reason is None or run.state in ("interrupted", "lost"):  # the state says it all
        return wording.state_cell(run.state)
    if run.reason.kind == "exit" and run.exit_code is not None:
        return wording.state_cell(run.state, f"exit {run.exit_code}")
    return wording.state_cell(run.state, run.reason.kind)


def _fit(rows: list[list[Cell]], reserved: int) -> int:
    """Narrow the rows until `reserved` cells are left, and return the room for one more column.

    Long ids lose their ends first. Then the age goes, which the id also tells.
    """
    widths = [max(cells(cell.text) for cell in column) for column in zip(*rows, strict=True)]

    def spare() -> int:
        return columns() - sum(widths) - len(GAP) * (len(widths) - 1) - reserved

    if spare() < 0:
        widths[0] = min(widths[0], max(_LEAST_ID_CELLS, widths[0] + spare()))
        if spare() < 0:
            widths.pop()
        rows[:] = [[Cell(clipped(row[0].text, widths[0])), *row[1 : len(widths)]] for row in rows]
    return max(spare(), 0) + _LEAST_METRIC_CELLS


def _as_many_as_fit(pairs: list[str], room: int) -> str:
    ends = accumulate(cells(pair) + 1 for pair in pairs)
    fitting = sum(end <= room + 1 for end in ends)
    return clipped(" ".join(pairs[: max(1, fitting)]), room)
