"""guard ls: the runs, one to a line, or groups of them."""

import sys
from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_styled,
    runs_dir_option,
    say,
    sweep_option,
)
from guard.core.errors import GuardError, UsageError
from guard.runs.lookup import no_runs_message
from guard.runs.register import is_own, register
from guard.views.ls import listing_lines, tree_json
from guard.views.table.query import Query, Selection, build_table
from guard.views.table.result import Table
from guard.views.table.summaries import Summary, UnreadableRun, summaries
from guard.views.table_csv import table_csv
from guard.views.table_text import table_lines

_NO_MATCH = "no run matches"


@click.command()
@sweep_option
@click.option(
    "--where",
    metavar="CONDITION",
    multiple=True,
    help="Only the runs with, say, 'val_loss<0.5'. It takes = != < <= > >= and ~ (contains).",
)
@click.option(
    "--sort", metavar="NAMES", multiple=True, help="Lowest first, or with -NAME highest first."
)
@click.option("--columns", metavar="NAMES", multiple=True, help="Show these; * matches any text.")
@click.option(
    "--group-by",
    metavar="NAMES",
    multiple=True,
    help="One row for each value, with means over the completed runs.",
)
@click.option("--all-projects", is_flag=True, help="The runs of all your runs folders.")
@click.option("--tree", is_flag=True, help="Set each branch, eval and replay under its parent.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@runs_dir_option
def ls(
    sweep: str | None,
    all_projects: bool,
    tree: bool,
    as_csv: bool,
    as_json: bool,
    runs_dir: Path,
    **options: tuple[str, ...],
) -> None:
    """List the runs, oldest first, with the settings that differ.

    A name is of a setting (lr, optim.lr), a metric's last value (val_loss), its best, lowest or
    highest (best.val_loss, min.kl, max.kl), or a field (state, name, duration_s). NAMES are
    separated by commas.

    \b
    Examples:
      guard ls --where state=completed --sort -best.val_acc
      guard ls --sweep lr-search --group-by lr --sort val_loss --csv
    """
    query = Query(sweep, all_projects=all_projects, **options)
    is_narrowed = bool(sweep or query.where or query.sort)
    is_table = as_csv or bool(query.columns or query.group_by)
    if as_csv and as_json:
        raise UsageError("give --csv or --json, not both")
    if tree and (is_table or all_projects):
        raise UsageError("--tree cannot go with --columns, --group-by, --csv or --all-projects")
    runs = summaries(*_runs_dirs(runs_dir, all_projects))
    if not runs and sweep is not None:
        raise GuardError(_no_runs(runs_dir, all_projects))
    if not runs and as_json:
        print_json([])
    elif not runs:
        say(_no_runs(runs_dir, all_projects))
    elif is_table or (is_narrowed and not (tree or as_json)):
        _print_table(build_table(runs, query), as_csv, as_json)
    else:
        _print_listing(runs, query, tree, as_json)
    for run in runs:
        if isinstance(run, UnreadableRun):
            say(run.problem)


def _runs_dirs(runs_dir: Path, all_projects: bool) -> list[Path]:
    if all_projects:
        from guard.views.projects import all_runs_dirs

        return all_runs_dirs(runs_dir)
    if is_own(runs_dir):
        register(runs_dir)
    return [runs_dir]


def _no_runs(runs_dir: Path, all_projects: bool) -> str:
    if all_projects:
        return "no runs in any project that guard knows; guard ls in a project adds it"
    return no_runs_message(runs_dir)


def _print_table(table: Table, as_csv: bool, as_json: bool) -> None:
    notes = table.notes
    if as_json:
        print_json(table.records())
    elif as_csv:
        sys.stdout.buffer.write(table_csv(table))
        sys.stdout.buffer.flush()
    elif table.rows:
        lines, left_out = table_lines(table)
        print_styled(lines)
        notes = [*notes, *left_out]
    else:
        notes = [*notes, _NO_MATCH]
    for note in notes:
        say(note)


def _print_listing(runs: list[Summary], query: Query, tree: bool, as_json: bool) -> None:
    selection = Selection(runs, query)
    for note in selection.notes():
        say(note)
    if as_json:
        listed = [row.summary for row in selection.sorted_rows()]
        print_json(tree_json(listed) if tree else listed)
    elif selection.rows:
        print_styled(listing_lines(selection, as_tree=tree))
    else:
        say(_NO_MATCH)
