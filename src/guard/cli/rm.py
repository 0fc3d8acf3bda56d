"""guard rm: remove runs."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import click

from guard.cli.common import (
    can_ask,
    print_lines,
    progress_bar,
    runs_dir_option,
    say,
    sweep_option,
    warn,
)
from guard.core.errors import GuardError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.manage.remove import is_partly_removed, plan_removals
from guard.runs.lookup import find_run, runs_by_name
from guard.runs.run import RunFolder
from guard.runs.sweeps import selected_runs
from guard.views import wording


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@sweep_option
@click.option("--dry-run", is_flag=True, help="Only list the runs, and say what it would free.")
@runs_dir_option
def rm(references: tuple[str, ...], sweep: str | None, dry_run: bool, runs_dir: Path) -> None:
    """Remove runs: their folders, and their copies in the store.

    Checkpoints in a run's own output folder go with it. Those written elsewhere, and commits,
    stay. Nothing is removed if one of the runs is live or queued, or a run that would stay needs
    it. If several runs have a name, guard asks which on a terminal, and otherwise takes the newest.

    \b
    Examples:
      guard rm 20261225-1130 baseline
      guard rm --sweep lr-search --dry-run
    """
    if sweep is not None:
        runs = selected_runs(runs_dir, references, sweep)
    elif references and all(map(str.strip, references)):
        runs = list(dict.fromkeys(_find_runs(runs_dir, references)))
    else:
        raise UsageError("name the runs to remove, or give --sweep")
    removals = plan_removals(runs, sweep)
    what = runs[0].id if len(runs) == 1 else plural(len(runs), "run")
    if dry_run:
        print_lines(run.id for run in runs)
        size_bytes = sum(removal.freeable_bytes() for removal in removals)
        say(f"would remove {what}, and free {format_size(size_bytes)}")
        return
    with progress_bar() as on_progress:
        size_bytes = sum(removal.execute(warn, on_progress) for removal in removals)
    say(f"removed {what}, and freed {format_size(size_bytes)}")


def _find_runs(runs_dir: Path, references: tuple[str, ...]) -> Iterator[RunFolder]:
    by_name = cache(runs_by_name)
    for reference in references:
        run = RunFolder(runs_dir / reference)
        is_folder = any(os.path.exists(f"{path}/manifest.json") for path in (run.path, reference))
        if reference == run.id and is_partly_removed(run):
            yield run
        elif not is_folder and (named := by_name(runs_dir).get(reference)):
            yield _ask_which(reference, named) if len(named) > 1 and can_ask() else named[-1]
        else:
            yield find_run(runs_dir, reference)


def _ask_which(name: str, runs: list[RunFolder]) -> RunFolder:
    """Raises GuardError unless the user picks one."""
    choices = {str(number): run for number, run in enumerate(runs, 1)}
    rows = []
    for number, run in choices.items():
        manifest = run.read_manifest()
        rows.append(f"{number}  {run.id}  {manifest.state}, {wording.ago(manifest.started_at)}")
    say(f"{len(runs)} runs are called {name}:", *rows)
    question = "Remove which? Give its number, or nothing to keep them all"
    answer = click.prompt(question, default="", show_default=False, err=True).strip()
    if answer not in choices:
        raise GuardError("nothing was removed")
    return choices[answer]
