"""The output of `guard report`: one HTML page that needs no other file, script or network."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import NamedTuple

from markupsafe import Markup

from guard.core import clock
from guard.core.errors import GuardError
from guard.core.text import plural
from guard.core.units import format_duration
from guard.metrics import names
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.good import is_healthy
from guard.runs.run import RunFolder
from guard.views import wording
from guard.views.ls import run_state
from guard.views.run_view import view_run
from guard.views.table.query import Query, Selection, build_table
from guard.views.table.result import Table
from guard.views.table.summaries import Summary, folder_of, oldest_first, summarize
from guard.views.text import Cell
from guard.web import details, plots
from guard.web.charts import Chart, Subject, add_marks, metric_charts, reading_charts
from guard.web.labels import COLOURS, GREY, Labels
from guard.web.render import STATIC_DIR, render, utc_time
from guard.web.rows import (
    PageColumn,
    PageRow,
    fitting_rows,
    metrics_of,
    page_columns,
    page_rows,
    subjects_of,
)
from guard.web.timeline import Timelines

MARKER = "<!doctype html>\n<!-- guard report -->\n"  # identifies a file as a report

_MAX_SIDE_BY_SIDE = 8
_MAX_DRAWN_ROWS, _MAX_DRAWN_RUNS = 50, 1000
_MAX_CHARTS = 12
_OUTPUT_LINES = 40

_Row = tuple[str, Sequence[str | None]]  # a label, and a text for each run


class _Run:
    """One of a few runs that are shown side by side."""

    def __init__(self, row: PageRow, colour: str, timelines: Timelines) -> None:
        self.label, self.colour, self.state = row.label, colour, run_state(row.runs[0])
        self.view = view_run(run := folder_of(row.runs[0]))
        self.readings = timelines.readings(run, None)
        self.checkpoints = recorded_checkpoints(run, self.view.manifest)
        self.events = details.last_events(run)
        self.output = details.redacted_output(run, _OUTPUT_LINES)

    def charts(self, timelines: Timelines) -> list[Chart]:
        """Its leading metric and its readings, by time."""
        metric = wording.leading_metric(self.view.status.metrics)
        subject = Subject(self.label, self.colour, [self.view.run])
        charts = metric_charts(timelines, [subject], [metric] if metric else [], "time", {})
        charts += reading_charts(self.view, self.readings, subject)
        add_marks(charts, self.view, self.readings, {})
        return charts


class _PageTable(NamedTuple):
    rows: list[PageRow]
    columns: list[PageColumn]
    notes: list[str]


def report_page(folders: Sequence[RunFolder], sweep: str | None, group_by: Sequence[str]) -> str:
    """A sweep, or many runs, get a table and means. A few runs are also shown side by side.

    Raises GuardError for a bad `group_by`, or a damaged run among a few.
    """
    summaries = [summarize(run, str(run.runs_dir)) for run in folders]
    is_few, timelines, labels = (
        len(folders) <= _MAX_SIDE_BY_SIDE,
        Timelines(),
        Labels(oldest_first(summaries)),
    )
    is_summary = bool(sweep or group_by) or not is_few
    order = Selection(summaries, Query()).best_first() if is_summary else []
    table = build_table(summaries, Query(sort=order))
    each = _page_table(_completed_first(table) if is_summary else table, labels)
    grouped = _groups(summaries, group_by, order) if is_summary else None
    groups = grouped and _page_table(grouped, labels)
    rows = (groups or each).rows
    drawn = fitting_rows(rows, _MAX_DRAWN_RUNS)[:_MAX_DRAWN_ROWS]
    # Runs that are shown side by side need colours too, if the lines are those of their groups.
    coloured = {row.label: row for row in (*drawn, *(each.rows if is_few else ()))}
    colours = dict(zip(coloured, chain(COLOURS, repeat(GREY)), strict=False))
    subjects, metrics = (
        subjects_of(drawn, [colours[row.label] for row in drawn], labels),
        metrics_of(drawn),
    )
    charts = metric_charts(timelines, subjects, metrics[:_MAX_CHARTS], "step", {})
    runs = [_Run(row, colours[row.label], timelines) for row in (each.rows if is_few else ())]
    per_row = 2 if len(charts) in (1, 2, 4) else 3
    runs_per_row = 2 if len(runs) == 4 else max(1, min(3, len(runs)))
    over_time = [run.charts(timelines) for run in runs]
    undrawn = {
        "metric": len(metrics[_MAX_CHARTS:]),
        "row": sum(bool(r.drawable) for r in rows) - len(drawn),
    }
    return MARKER + render(
        "report.html",
        style=Markup((STATIC_DIR / "style.css").read_text("utf-8")),
        title=sweep or ", ".join(run.label for run in runs) or plural(len(folders), "run"),
        now=clock.stamp(),
        each=each if is_summary else None,
        groups=groups,
        drawn=drawn,
        colours=colours,
        charts=[(chart, Markup(plots.overlay(chart, per_row))) for chart in charts],
        per_row=per_row,
        undrawn=[plural(count, f"more {noun}") for noun, count in undrawn.items() if count],
        runs=runs,
        summary=_summary(runs),
        over_time=list(map(Markup, plots.side_by_side(over_time, runs_per_row))),
        runs_per_row=runs_per_row,
        last_values=_last_values(runs),
        facts=_facts(runs),
        settings=_settings(runs),
    )


def _completed_first(table: Table) -> Table:
    """A run that was cut short must not pass for the best."""
    pairs = sorted(
        zip(table.runs or (), table.rows, strict=True), key=lambda p: p[0].state != "completed"
    )
    return table._replace(runs=[run for run, _ in pairs], rows=[row for _, row in pairs])


def _page_table(table: Table, labels: Labels) -> _PageTable:
    """With each run's id in place of its age, which a saved page would soon have wrong."""
    columns, notes = page_columns(table, range(len(table.rows)))
    ids = PageColumn("run_id", "Id", False, [Cell(run.run_id) for run in table.runs or ()])
    return _PageTable(
        page_rows(table, labels), [ids if c.name == "started_at" else c for c in columns], notes
    )


def _groups(summaries: list[Summary], group_by: Sequence[str], order: list[str]) -> Table | None:
    """By default across seeds, unless that leaves each run alone."""
    if group_by:
        return build_table(summaries, Query(sort=order, group_by=group_by))
    with suppress(GuardError):  # a name that a query cannot spell
        keys = Selection(summaries, Query()).keys_across_seeds()
        table = build_table(summaries, Query(sort=order, group_by=keys))
        if keys and len(table.rows) < len(summaries):
            return table
    return None


def _summary(runs: Sequence[_Run]) -> dict[str, list[str | None]]:
    columns: dict[str, Callable[[_Run], str | None]] = {
        "Time": lambda r: format_duration(_duration_s(r)),
        "Paused": _paused,
        "GPU energy": lambda r: _energy(r.readings.energy_kwh),
        "Hottest": lambda r: wording.celsius(_peak(r, "temperature")),
        "Peak VRAM": lambda r: wording.size("{}", _peak(r, "vram")),
        "Peak RAM": lambda r: wording.size("{}", _peak(r, "ram")),
        "Checkpoints": _checkpoint_count,
    }
    texts = {label: list(map(value, runs)) for label, value in columns.items()}
    return {label: column for label, column in texts.items() if any(column)}


def _last_values(runs: Sequence[_Run]) -> list[_Row]:
    each = [run.view.status.metrics for run in runs]
    logged = sorted(dict.fromkeys(name for last in each for name in last), key=names.importance)
    return [
        (name, [wording.metric_value(last[name]) if name in last else None for last in each])
        for name in logged
    ]


def _facts(runs: Sequence[_Run]) -> list[_Row]:
    manifests = [run.view.manifest for run in runs]
    commits = [m.git_sha and m.git_sha[:7] + (" + edits" if m.git_dirty else "") for m in manifests]
    rows: list[_Row] = [
        ("Id", [run.view.run.id for run in runs]),
        ("Command", [shlex.join(m.command) for m in manifests]),
        ("Started", [utc_time(m.started_at) for m in manifests]),
        ("Attempts", [str(len(m.attempts)) for m in manifests]),
        ("Commit", commits),
        ("Seed", [None if m.seed is None else str(m.seed) for m in manifests]),
        ("GPUs", [", ".join(g.name or g.uuid for g in r.readings.cards.values()) for r in runs]),
        ("torch", [m.env.torch_version for m in manifests]),
    ]
    return [row for row in rows if any(row[1])]


def _settings(runs: Sequence[_Run]) -> tuple[list[_Row], list[_Row]]:
    """Those that differ, or all of a single run's; and those that some runs merely lack."""
    configs = [dict(details.flat_config(run.view.manifest.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows: list[_Row] = [(key, [config.get(key) for config in configs]) for key in keys]
    differing = [row for row in rows if len(runs) == 1 or len(set(row[1]) - {None}) > 1]
    return differing, [row for row in rows if None in row[1] and len(set(row[1])) == 2]


def _peak(run: _Run, quantity: str) -> float | None:
    curve = run.readings.curves.get(quantity)
    return curve.highest if curve else None


def _duration_s(run: _Run) -> float:
    view = run.view
    earlier_s = sum(attempt.duration_s or 0 for attempt in view.manifest.attempts)
    return view.status.elapsed_s + (earlier_s if view.live else 0)


def _paused(run: _Run) -> str | None:
    pauses = run.readings.pauses
    paused_s = sum(pause.end_s - pause.start_s for pause in pauses)
    return f"{format_duration(paused_s)}, {len(pauses):,}×" if pauses else None


def _checkpoint_count(run: _Run) -> str:
    torn = sum(checkpoint.state == "torn" for checkpoint in run.checkpoints)
    nan = sum(not is_healthy(checkpoint) for checkpoint in run.checkpoints)
    faults = [f"{torn} torn" if torn else "", f"{nan} with {wording.NAN_WEIGHTS}" if nan else ""]
    return ", ".join(filter(None, [f"{len(run.checkpoints):,}", *faults]))


def _energy(kwh: float | None) -> str | None:
    if kwh is None:
        return None
    return f"{kwh * 1000:.3g} Wh" if kwh < 0.999 else f"{kwh:,.{2 if kwh < 10 else 1}f} kWh"
