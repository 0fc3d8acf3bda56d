"""guard rm: remove a run."""

from pathlib import Path

import click

from guard.cli.common import (
    progress_bar,
    runs_dir_option,
    say,
    warn,
)
from guard.core.units import format_size
from guard.manage.remove import reclaim_space, remove_run


@click.command()
@click.argument("reference", metavar="RUN")
@runs_dir_option
def rm(reference: str, runs_dir: Path) -> None:
    """Remove a run: its folder, and its copies in the store.

    Checkpoints in the run's own output folder go with it. Those written elsewhere, and commits,
    stay. A run that is live or queued, or that another was derived from, is refused.

    \b
    Example:
      guard rm 20261225-1130
    """
    if not reference.strip():
        raise click.UsageError("name the run to remove")
    run = remove_run(runs_dir, reference, warn)
    with progress_bar() as on_progress:
        freed = reclaim_space(run, on_progress)
    also = f", and freed {format_size(freed.size_bytes)} in the store" if freed.versions else ""
    say(f"removed {run.id}{also}")
