"""guard status: what a run is doing now."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_styled,
    run_argument,
    runs_dir_option,
    with_run_help,
)
from guard.runs.lookup import find_run
from guard.views.run_view import RunView, view_run, watch
from guard.views.status import others_field, status_json, status_line, status_panel

_LINE_EVERY_S = 5.0


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep it up to date until the run ends.")
@json_option
@runs_dir_option
@with_run_help
def status(reference: str | None, follow: bool, as_json: bool, runs_dir: Path) -> None:
    """Show what a run is doing now.

    {RUN}

    \b
    Example:
      guard status --follow
    """
    run = find_run(runs_dir, reference)
    if as_json:
        _print_json_changes(watch(run) if follow else iter([view_run(run)]), pretty=not follow)
    elif not follow:
        print_styled(status_panel(view_run(run)) + others_field(run))
    elif sys.stdout.isatty():
        _follow_on_terminal(watch(run))
    else:
        _follow_in_pipe(watch(run))


def _print_json_changes(views: Iterator[RunView], *, pretty: bool) -> None:
    printed = None
    for view in views:
        record = status_json(view)
        if record != printed:
            print_json(printed := record, pretty=pretty)


def _follow_on_terminal(views: Iterator[RunView]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        drawn = None
        for view in views:
            if (panel := status_panel(view)) != drawn:
                live.update(Text.from_ansi("\n".join(drawn := panel)), refresh=True)


def _follow_in_pipe(views: Iterator[RunView]) -> None:
    """Print a line at each change of state, and otherwise every few seconds."""
    printed, due_s = None, 0.0
    for view in views:
        reason = view.status.reason
        state = (view.status.state, reason and reason.kind, view.stale, view.manifest.nodes)
        if state != printed or time.monotonic() >= due_s:
            printed, due_s = state, time.monotonic() + _LINE_EVERY_S
            print_styled([status_line(view)])
