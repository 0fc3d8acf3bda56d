"""guard ls: every run, one to a line."""

from itertools import accumulate
from pathlib import Path

import click

from guard.cli import wording
from guard.cli.common import json_option, print_json, runs_dir_option, say
from guard.cli.layout import GAP, Cell, cells, clipped, columns, emit, heading, table
from guard.core.units import format_duration
from guard.workflows.looking import Summary, Unreadable, summaries

_LEAST_ID_CELLS = 32  # the start, a short name and the commit
_LEAST_METRIC_CELLS = 11  # loss=0.1234


@click.command()
@json_option
@runs_dir_option
def ls(as_json: bool, runs_dir: Path) -> None:
    """List the runs, oldest first.

    \b
    Example:
      guard ls | grep failed
    """
    runs = summaries(runs_dir)
    if as_json:
        print_json(runs)
    elif runs:
        emit(_table(runs))
    else:
        say(f"no runs in {runs_dir}; start one with: guard exec train.py")
    for run in runs:
        if isinstance(run, Unreadable):
            say(run.problem)


def _table(runs: list[Summary | Unreadable]) -> list[str]:
    rows = [heading("RUN", "STATE", "TOOK", "AGE"), *map(_row, runs)]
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
