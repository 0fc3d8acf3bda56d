"""guard show: what happened to a run, why, and what to do next."""

from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_styled,
    run_argument,
    runs_dir_option,
    say,
    warn,
    with_run_help,
)
from guard.core.errors import GuardError
from guard.runs.lookup import find_run
from guard.supervisor.recovery import read_or_recover, record_unscanned_saves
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
    if read_or_recover(run).has_unscanned_saves:
        say("looking for the run's last saves, to hash and store them.")
        try:
            record_unscanned_saves(run)
        except (GuardError, OSError) as error:
            warn(f"they cannot be recorded now: {error}.")
    view = view_run(run)
    if as_json:
        print_json(show_json(view))
    else:
        print_styled(show_lines(view))
