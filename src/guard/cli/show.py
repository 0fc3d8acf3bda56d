"""guard show: what happened to a run, why, and what to do next."""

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
from guard.supervisor.recovery import read_with_all_saves
from guard.views.run_view import view_run
from guard.views.show import show_json, show_lines


@click.command()
@run_argument
@json_option
@runs_dir_option
@with_run_help
def show(reference: str | None, as_json: bool, runs_dir: Path) -> None:
    """Tell what happened to a run, why, and what to do next.

    {RUN}

    \b
    Example:
      guard show baseline
    """
    run = find_run(runs_dir, reference)
    read_with_all_saves(run)
    view = view_run(run)
    if as_json:
        print_json(show_json(view))
    else:
        print_styled(show_lines(view))
