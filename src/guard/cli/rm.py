"""`guard rm`: removing a run."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import click
from msgspec import Struct

from guard.cli.common import runs_dir_option, say
from guard.cli.progress import progress_bar
from guard.core.errors import GuardError
from guard.core.units import format_size
from guard.daemon.queue import Queue
from guard.launch.backup import has_pending_backup, restore_backup_command
from guard.launch.lock import locked_run
from guard.runs.checkpoints import read_checkpoints
from guard.runs.lookup import all_runs, find_run
from guard.runs.markers import REPLAY_LINK, REPLAYS_FOLDER
from guard.runs.records import LIVE_STATES, Parent
from guard.runs.run import RecordError, RunFolder, mark_latest
from guard.store.api import Store
from guard.store.errors import DamagedError
from guard.supervisor.recovery import read_or_recover

_DOOMED = ".removing-"


class _Lineage(Struct):
    parent: Parent | None = None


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
    run = RunFolder(runs_dir / reference)
    if not (reference == run.id and _is_half_gone(run)):
        run = find_run(runs_dir, reference)
        _refuse_if_needed(run)
        with locked_run(run, "protect"):  # refused between restarts, and keeps out a resume
            _take_away(run)
    store = Store(run.runs_dir)
    store.release_run(run)
    for folder in (*_replay_checkouts(run), *run.runs_dir.glob(f"{_DOOMED}*")):
        _delete(folder)
    try:
        with progress_bar() as on_progress:
            freed = store.reclaim(on_progress=on_progress)
    except DamagedError as error:
        raise GuardError(f"removed {run.id}, but its space in the store stays: {error}") from None
    also = f", and freed {format_size(freed.size_bytes)} in the store" if freed.versions else ""
    say(f"removed {run.id}{also}")


def _is_half_gone(run: RunFolder) -> bool:
    """Its folder was deleted by hand, or an earlier rm was cut short."""
    return not run.path.exists() and bool(_doomed(run).exists() or Store(run.runs_dir).holds(run))


def _refuse_if_needed(run: RunFolder) -> None:
    manifest = read_or_recover(run)
    if manifest.run_id != run.id:
        raise GuardError(
            f"{run.path} is not the folder of run {manifest.run_id}, so it is left alone"
        )
    if manifest.state in LIVE_STATES:
        command = "queue cancel" if manifest.state == "queued" else "stop"
        raise GuardError(f"{run.id} is {manifest.state}; first: guard {command} {run.id}")
    if (job := Queue().entry(run.id)) and job.run == run and job.start is None:
        raise GuardError(f"{run.id} is queued; first: guard queue cancel {run.id}")
    if has_pending_backup(run):
        raise GuardError(
            f"some checkpoints of {run.id} may be only in the store; "
            f"first: {restore_backup_command(run)}"
        )
    if branches := [other.id for other in all_runs(run.runs_dir) if _parent_id(other) == run.id]:
        raise GuardError(f"{run.id} is the parent of {', '.join(branches)}; remove those first")
    if guests := [other.id for other in all_runs(run.runs_dir) if _saved_inside(other, run)]:
        raise GuardError(f"{run.id} has checkpoints of {', '.join(guests)}; remove those first")


def _saved_inside(other: RunFolder, run: RunFolder) -> bool:
    paths = (other.resolve(c.path) for c in read_checkpoints(other) if c.present)
    return other != run and any(path.is_relative_to(run.path) and path.exists() for path in paths)


def _parent_id(run: RunFolder) -> str | None:
    try:
        parent = run.read_manifest_as(_Lineage).parent
    except RecordError:
        return None
    return parent.run_id if parent else None


def _doomed(run: RunFolder) -> Path:
    return run.runs_dir / f"{_DOOMED}{run.id}"


def _take_away(run: RunFolder) -> None:
    """Rename the folder out of sight, so that no command ever sees half a run."""
    run.path.rename(_doomed(run))
    latest = run.runs_dir / "latest"
    if latest.is_symlink() and not latest.exists():
        latest.unlink(missing_ok=True)
        if others := [
            other for other in all_runs(run.runs_dir) if os.path.exists(other.manifest_file)
        ]:
            mark_latest(others[-1])


def _replay_checkouts(run: RunFolder) -> list[Path]:
    """A replay that failed keeps its scratch checkout, with a link to the run."""
    links = (folder / REPLAY_LINK for folder in run.runs_dir.glob(f"{REPLAYS_FOLDER}/*"))
    return [link.parent for link in links if link.is_symlink() and link.readlink().name == run.id]


def _delete(folder: Path) -> None:
    """Read-only folders go too. Links are not followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)  # another rm may be at it too
    if os.path.lexists(folder):
        say(f"warning: some of {folder} could not be deleted")
