"""The few fields of each run's manifest that a listing needs, and that are quick to read."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from guard.runs.lookup import all_runs, start_order
from guard.runs.nan_weights import newest_if_nan
from guard.runs.records import LIVE_STATES, Metrics, Parent, Reason, Seconds, Stamp, State
from guard.runs.run import RecordError, RunFolder
from guard.views.run_view import view_run

_HAS_ADDED_ARGUMENTS = re.compile(rb'"added_arguments": \[\s*"')
_path = lru_cache(maxsize=256)(Path)


class RunSummary(Struct, kw_only=True):
    """A run in a listing, as `guard ls --json` prints it."""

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
    runs_dir: str | None = None
    sweep: str | None = None
    params: dict[str, str] = {}
    seed: int | None = None
    config: dict[str, Any] = {}  # of its first attempt
    added_arguments: list[list[str]] = []  # by each `guard resume RUN -- ARGS`


class UnreadableRun(Struct, kw_only=True):
    """A run whose manifest is missing or damaged."""

    run_id: str
    state: None = None
    problem: str
    runs_dir: str


Summary = RunSummary | UnreadableRun


def summaries(*runs_dirs: Path) -> list[Summary]:
    """Every run in these folders, oldest first."""
    runs = ((run, str(folder)) for folder in runs_dirs for run in all_runs(folder))
    return oldest_first(summarize(run, runs_dir) for run, runs_dir in runs)


def oldest_first(found: Iterable[Summary]) -> list[Summary]:
    return sorted(found, key=lambda s: start_order(s.run_id, getattr(s, "started_at", "")))


def folder_of(summary: Summary) -> RunFolder:
    return RunFolder(_path(summary.runs_dir or "") / summary.run_id)


def summarize(run: RunFolder, runs_dir: str, *, read_only: bool = False) -> Summary:
    try:
        summary = run.read_manifest_as(RunSummary, data := run.read_manifest_bytes())
        summary.run_id, summary.runs_dir = run.id, runs_dir  # it may have been renamed or moved
        # Parsing every run's whole manifest would take seconds among thousands of runs.
        if b'"finite": false' in data or _HAS_ADDED_ARGUMENTS.search(data):
            manifest = run.read_manifest()
            summary.nan_weights = newest_if_nan(manifest.checkpoints) is not None
            summary.added_arguments = manifest.added_arguments
        if summary.state not in LIVE_STATES:
            return summary
        view = view_run(run, read_only=read_only)
    except RecordError as error:
        return UnreadableRun(run_id=run.id, problem=str(error), runs_dir=runs_dir)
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
