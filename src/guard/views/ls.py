"""The output of `guard ls`: a summary of each run, as a table or as a tree of branches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from guard.core.jsonio import to_plain
from guard.core.units import format_duration
from guard.runs.lookup import all_runs, start_order
from guard.runs.nan_weights import newest_if_nan
from guard.runs.records import LIVE_STATES, Metrics, Parent, Reason, Seconds, Stamp, State
from guard.runs.run import RecordError, RunFolder
from guard.views import wording
from guard.views.run_view import view_run
from guard.views.text import GAP, Cell, cells, clipped, columns, heading, table

_MIN_ID_CELLS = 32  # enough for the start time, a short name and the commit
_MIN_METRIC_CELLS = 11  # loss=0.1234
_MAX_INDENTS = 12  # a longer chain of branches is indented no further


class RunSummary(Struct, kw_only=True):
    """A run in a listing: the few fields of its manifest that are quick to read."""

    run_id: str
    name: str
    state: State
    stale: bool = False
    reason: Reason | None = None
    exit_code: int | None = None
    started_at: Stamp
    ended_at: Stamp | None = None
    duration_s: Seconds | None = None
    git_sha: str | None = None
    git_dirty: bool | None = None
    metrics: Metrics = {}
    parent: Parent | None = None
    nan_weights: bool = False  # in its newest save


class UnreadableRun(Struct, kw_only=True):
    """A run whose manifest is missing or damaged."""

    run_id: str
    state: None = None
    problem: str


class _TreeRow(NamedTuple):
    run: RunSummary | UnreadableRun
    parent: Parent | None
    depth: int
    last: bool  # among its parent's children


def summaries(runs_dir: Path) -> list[RunSummary | UnreadableRun]:
    """Every run, oldest first."""
    found = [_summary(run) for run in all_runs(runs_dir)]
    return sorted(found, key=lambda s: start_order(s.run_id, getattr(s, "started_at", "")))


def _summary(run: RunFolder) -> RunSummary | UnreadableRun:
    try:
        summary = run.read_manifest_as(RunSummary)
        summary.run_id = run.id  # a copied or renamed folder is listed under its new name
        summary.nan_weights = _ends_in_nan(run)
        if summary.state not in LIVE_STATES:
            return summary
        view = view_run(run)
    except RecordError as error:
        return UnreadableRun(run_id=run.id, problem=str(error))
    return replace(
        summary,
        state=view.status.state,
        stale=view.stale,
        reason=view.status.reason,
        exit_code=view.manifest.exit_code,
        ended_at=view.manifest.ended_at,
        duration_s=view.status.elapsed_s or None,
        metrics=view.status.metrics,
    )


def _ends_in_nan(run: RunFolder) -> bool:
    with suppress(OSError):
        # Parsing every run's checkpoints would take seconds among thousands of runs.
        if b'"finite": false' in run.manifest_file.read_bytes():
            return newest_if_nan(run.read_manifest().checkpoints) is not None
    return False


def _tree_rows(runs: list[RunSummary | UnreadableRun]) -> list[_TreeRow]:
    """Each run, followed by its descendants. One whose parent was removed becomes a root."""
    parents = {run.run_id: run.parent if isinstance(run, RunSummary) else None for run in runs}
    children = defaultdict(list)
    roots = []
    for run in runs:
        if (parent := parents[run.run_id]) and parent.run_id in parents:
            children[parent.run_id].append(run)
        else:
            roots.append(run)
    rows: dict[str, _TreeRow] = {}
    for root in (*roots, *runs):  # renaming folders can make runs their own ancestors
        stack = [(root, 0, True)]
        while stack:
            run, depth, last = stack.pop()
            if run.run_id not in rows:
                rows[run.run_id] = _TreeRow(run, parents[run.run_id], depth, last)
                newest_first = enumerate(reversed(children[run.run_id]))
                stack += [(child, depth + 1, index == 0) for index, child in newest_first]
    return list(rows.values())


def tree_json(runs: list[RunSummary | UnreadableRun]) -> list[dict[str, Any]]:
    return [
        to_plain(row.run) | {"parent": row.parent, "depth": row.depth} for row in _tree_rows(runs)
    ]


def tree_lines(runs: list[RunSummary | UnreadableRun]) -> list[str]:
    rows = _tree_rows(runs)
    return table_lines([row.run for row in rows], list(_tree_labels(rows)))


def _tree_labels(rows: list[_TreeRow]) -> Iterator[str]:
    """Each row's first cell: the run's id, indented under its parent."""
    indents: list[str] = []
    for row in rows:
        del indents[max(row.depth - 1, 0) :]
        label = row.run.run_id
        if parent := row.parent:
            how = parent.kind + ("" if parent.step is None else f" @{parent.step}")
            label = f"{how}: {label}" if row.depth else f"{label} ({how} of {parent.run_id})"
        if row.depth:
            label = "".join(indents[-_MAX_INDENTS:]) + ("└ " if row.last else "├ ") + label
            indents.append("  " if row.last else "│ ")
        yield label


def table_lines(runs: list[RunSummary | UnreadableRun], labels: Sequence[str] = ()) -> list[str]:
    """The table of runs. `labels`, if given, replace the ids."""
    rows = [heading("RUN", "STATE", "TOOK", "AGE"), *map(_row, runs)]
    for row, label in zip(rows[1:], labels, strict=False):
        row[0] = Cell(label)
    metrics = [wording.metric_pairs(r.metrics) if isinstance(r, RunSummary) else [] for r in runs]
    room = _fit(rows, reserved=len(GAP) + _MIN_METRIC_CELLS if any(metrics) else 0)
    times = range(2, len(rows[0]))
    if any(metrics):
        last = [*heading("METRICS"), *(Cell(_as_many_as_fit(pairs, room)) for pairs in metrics)]
        rows = [[*row, cell] for row, cell in zip(rows, last, strict=True)]
    return table(rows, right=times)


def _row(run: RunSummary | UnreadableRun) -> list[Cell]:
    if isinstance(run, UnreadableRun):
        return [Cell(run.run_id), Cell("unreadable", "red"), Cell(""), Cell("")]
    took = "" if run.duration_s is None else format_duration(run.duration_s)
    return [Cell(run.run_id), _state(run), Cell(took), Cell(wording.age(run.started_at))]


def _state(run: RunSummary) -> Cell:
    if run.stale:
        return wording.state_cell("stale")
    if run.reason is None and run.nan_weights:
        return Cell(f"{run.state}: {wording.NAN_WEIGHTS}", "yellow")
    if run.reason is None or run.state in ("interrupted", "lost"):  # the state says it all
        return wording.state_cell(run.state)
    if run.reason.kind == "exit" and run.exit_code is not None:
        return wording.state_cell(run.state, f"exit {run.exit_code}")
    return wording.state_cell(run.state, run.reason.kind)


def _fit(rows: list[list[Cell]], reserved: int) -> int:
    """Narrow `rows` in place until `reserved` cells are free, and return the room for the metrics.

    Long ids are cut first. Then the age column is dropped, since an id has the start time too.
    """
    widths = [max(cells(cell.text) for cell in column) for column in zip(*rows, strict=True)]

    def spare() -> int:
        return columns() - sum(widths) - len(GAP) * (len(widths) - 1) - reserved

    if spare() < 0:
        widths[0] = min(widths[0], max(_MIN_ID_CELLS, widths[0] + spare()))
        if spare() < 0:
            widths.pop()
        rows[:] = [[Cell(clipped(row[0].text, widths[0])), *row[1 : len(widths)]] for row in rows]
    return max(spare(), 0) + _MIN_METRIC_CELLS


def _as_many_as_fit(pairs: list[str], room: int) -> str:
    ends = accumulate(cells(pair) + 1 for pair in pairs)
    fitting = sum(end <= room + 1 for end in ends)
    return clipped(" ".join(pairs[: max(1, fitting)]), room)
