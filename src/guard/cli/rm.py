"""guard rm: remove a run."""

import os
from pathlib import Path

import click

from guard.cli.common import (
    progress_bar,
    runs_dir_option,
    say,
    warn,
)
from guard.core.errors import GuardError
from guard.core.units import format_size
from guard.manage.remove import reclaim_space, remove_run
from guard.runs.lookup import find_run, runs_named
from guard.runs.run import RunFolder
from guard.views import wording


@click.command()
@click.argument("reference", metavar="RUN")
@runs_dir_option
def rm(reference: str, runs_dir: Path) -> None:
    """Remove a run: its folder, and its copies in the store.

    Checkpoints in the run's own output folder go with it. Those written elsewhere, and commits,
    stay. A run that is live or queued, or that another was derived from, is refused. If several
    runs have the name, guard asks which on a terminal, and otherwise takes the newest.

    \b
    Example:
      guard rm 20261225-1130
    """
    if not reference.strip():
        raise click.UsageError("name the run to remove")
    named = runs_named(runs_dir, reference)
    if len(named) > 1 and os.isatty(0) and os.isatty(2) and not _is_id(runs_dir, reference):
        reference = _ask_which(reference, named).id
    run = remove_run(runs_dir, reference, warn)
    with progress_bar() as on_progress:
        freed = reclaim_space(run, on_progress)
    also = f", and freed {format_size(freed.size_bytes)} in the store" if freed.versions else ""
    say(f"removed {run.id}{also}")


def _is_id(runs_dir: Path, reference: str) -> bool:
    return find_run(runs_dir, reference).id == reference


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
