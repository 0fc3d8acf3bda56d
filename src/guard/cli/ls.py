"""guard ls: every run, one to a line."""

from pathlib import Path

import click

from guard.cli.common import json_option, print_json, print_styled, runs_dir_option, say
from guard.runs.lookup import no_runs_message
from guard.views.ls import UnreadableRun, summaries, table_lines, tree_json, tree_lines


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
    if as_json:
        print_json(tree_json(runs) if tree else runs)
    elif runs:
        print_styled(tree_lines(runs) if tree else table_lines(runs))
    else:
        say(no_runs_message(runs_dir))
    for run in runs:
        if isinstance(run, UnreadableRun):
            say(run.problem)
