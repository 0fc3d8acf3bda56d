"""`guard rm`: removing a run."""

import os
import shutil
from pathlib import Path

import click
from msgspec import Struct

from guard.cli.common import runs_dir_option, say
from guard.cli.progress import progress_bar
from guard.core.errors import GuardError
from guard.core.units import format_size
from guard.runs.creation import mark_latest
from guard.runs.folder import RecordError, RunFolder
from guard.runs.lookup import all_runs, find_run
from guard.runs.records import LIVE_STATES, Parent
from guard.store.api import Store
from guard.supervisor.recovery import current_manifest


class _Lineage(Struct):
    parent: Parent | None = None


@click.command()
@click.argument("reference", metavar="RUN")
@runs_dir_option
def rm(reference: str, runs_dir: Path) -> None:
    """Remove a run: its folder, and its copies in the store.

    Checkpoints in the run's own output folder go with it. Those written elsewhere, and commits,
    stay. A live run, or one that another was branched from, is refused.

    \b
    Example:
      guard rm 20261225-1130
    """
    if not reference.strip():
        raise click.UsageError("name the run to remove")
    run = RunFolder(runs_dir / reference)
    if reference == run.id and not run.path.exists() and Store(runs_dir).holds(run):
        store = Store(runs_dir)  # its folder was deleted by hand, and only its holds are left
        store.release_run(run)
    else:
        run = find_run(runs_dir, reference)
        _refuse_if_needed(run)
        store = Store(run.runs_dir)
        doomed = _take_away(run)
        store.release_run(run)
        shutil.rmtree(doomed)
    with progress_bar() as on_progress:
        freed = store.reclaim(on_progress=on_progress)
    also = f", and freed {format_size(freed.size_bytes)} in the store" if freed.versions else ""
    say(f"removed {run.id}{also}")


def _refuse_if_needed(run: RunFolder) -> None:
    manifest = current_manifest(run)
    if manifest.run_id != run.id:
        raise GuardError(
            f"{run.path} is not the folder of run {manifest.run_id}, so it is left alone"
        )
    if manifest.state in LIVE_STATES:
        raise GuardError(f"{run.id} is {manifest.state}; first: guard stop {run.id}")
    if branches := [other.id for other in all_runs(run.runs_dir) if _parent_id(other) == run.id]:
        raise GuardError(f"{run.id} is the parent of {', '.join(branches)}; remove those first")


def _parent_id(run: RunFolder) -> str | None:
    try:
        parent = run.read_manifest_as(_Lineage).parent
    except RecordError:
        return None
    return parent.run_id if parent else None


def _take_away(run: RunFolder) -> Path:
    """Rename the folder out of sight, so that no command ever sees half a run."""
    doomed = run.runs_dir / f".removing-{run.id}"
    run.path.rename(doomed)
    latest = run.runs_dir / "latest"
    if latest.is_symlink() and not latest.exists():
        latest.unlink(missing_ok=True)
        if others := [
            other for other in all_runs(run.runs_dir) if os.path.exists(other.manifest_file)
        ]:
            mark_latest(others[-1])
    return doomed
