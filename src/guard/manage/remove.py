"""Removes a run: its folder, its holds in the store, and the sandbox if it is a replay."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError
from guard.core.hashing import hash_file
from guard.core.progress import OnProgress
from guard.daemon.queue import Queue
from guard.launch.backup import has_pending_backup, restore_backup_command
from guard.launch.lock import locked_run
from guard.launch.restore import SET_ASIDE
from guard.runs.checkpoints import file_hashes, read_checkpoints
from guard.runs.command_line import line_for
from guard.runs.good import is_guess, is_own
from guard.runs.lookup import all_runs, find_run
from guard.runs.markers import REPLAY_LINK, REPLAYS_FOLDER
from guard.runs.records import LIVE_STATES, Parent
from guard.runs.run import RecordError, RunFolder, mark_latest
from guard.store.api import Store
from guard.store.errors import DamagedError
from guard.store.records import Freed
from guard.store.repository import Repository
from guard.supervisor.recovery import read_or_recover

_REMOVING_PREFIX = ".removing-"  # of a run's folder while it is being deleted


class _ParentField(Struct):
    """The one field of a manifest that is read of every other run."""

    parent: Parent | None = None


def remove_run(runs_dir: Path, reference: str, warn: Callable[[str], None]) -> RunFolder:
    """Remove the run, or finish an earlier removal. Raises GuardError if it is still needed."""
    run = RunFolder(runs_dir / reference)
    if not (reference == run.id and _is_partly_removed(run)):
        run = find_run(runs_dir, reference)
        _refuse_if_needed(run)
        with locked_run(run, "protect"):  # fails between restarts, and keeps a resume out
            if kept := _rescue_set_aside(run):
                warn(f"files that {run.id} had set aside, and did not write, are now in {kept}")
            _hide_folder(run)
    Store(run.runs_dir).release_run(run)
    for folder in (*_replay_sandboxes(run), *run.runs_dir.glob(f"{_REMOVING_PREFIX}*")):
        _delete(folder)
        if os.path.lexists(folder):
            warn(f"some of {folder} could not be deleted")
    return run


def reclaim_space(removed: RunFolder, on_progress: OnProgress) -> Freed:
    """Delete from the store what only the removed run held."""
    try:
        return Store(removed.runs_dir).reclaim(on_progress=on_progress)
    except DamagedError as error:
        message = f"removed {removed.id}, but its space in the store stays: {error}"
        raise GuardError(message) from None


def _is_partly_removed(run: RunFolder) -> bool:
    """Whether its folder was deleted by hand, or an earlier rm was interrupted."""
    return not run.path.exists() and bool(
        _removing_path(run).exists() or Repository(run.runs_dir).hold_files(run.id)
    )


def _refuse_if_needed(run: RunFolder) -> None:
    manifest = read_or_recover(run)
    if manifest.run_id != run.id:
        raise GuardError(
            f"{run.path} is not the folder of run {manifest.run_id}, so it is left alone"
        )
    if manifest.state in LIVE_STATES:
        is_queued = manifest.state == "queued"
        command = f"guard queue cancel {run.id}" if is_queued else line_for("stop", run)
        raise GuardError(f"{run.id} is {manifest.state}; first: {command}")
    if (job := Queue().entry(run.id)) and job.run == run and job.start is None:
        raise GuardError(f"{run.id} is queued; first: guard queue cancel {run.id}")
    if has_pending_backup(run):
        raise GuardError(
            f"some checkpoints of {run.id} may be only in the store; "
            f"first: {restore_backup_command(run)}"
        )
    if branches := [other.id for other in all_runs(run.runs_dir) if _parent_id(other) == run.id]:
        raise GuardError(f"{run.id} is the parent of {', '.join(branches)}; remove those first")
    if owners := [other.id for other in all_runs(run.runs_dir) if _saved_inside(other, run)]:
        raise GuardError(f"{run.id} has checkpoints of {', '.join(owners)}; remove those first")


def _rescue_set_aside(run: RunFolder) -> Path | None:
    """Move out what a resume set aside, unless the run wrote it or the store has it for another."""
    folder = run.path / SET_ASIDE
    if not (files := [path for path in folder.rglob("*") if path.is_file()]):
        return None
    holds = Repository(run.runs_dir).sound_holds()
    known = [c for c in read_checkpoints(run) if is_own(c) and not is_guess(c)]
    known += (hold.checkpoint for hold in holds if hold.run_id != run.id)
    hashes = {sha256 for c in known for sha256 in file_hashes(c).values()}
    if all(hash_file(path) in hashes for path in files):
        return None
    kept = run.runs_dir / f".{SET_ASIDE}"
    kept.mkdir(exist_ok=True)
    (kept / ".gitignore").write_text("*\n")
    return folder.rename(tempfile.mkdtemp(prefix=f"{run.id}-", dir=kept))


def _saved_inside(other: RunFolder, run: RunFolder) -> bool:
    """Whether `other` has a checkpoint inside `run`'s folder."""
    paths = (other.resolve(c.path) for c in read_checkpoints(other) if c.present)
    return other != run and any(path.is_relative_to(run.path) and path.exists() for path in paths)


def _parent_id(run: RunFolder) -> str | None:
    try:
        parent = run.read_manifest_as(_ParentField).parent
    except RecordError:
        return None
    return parent.run_id if parent else None


def _removing_path(run: RunFolder) -> Path:
    return run.runs_dir / f"{_REMOVING_PREFIX}{run.id}"


def _hide_folder(run: RunFolder) -> None:
    """Rename the folder in one step, so that no command sees half a run, and repoint `latest`."""
    run.path.rename(_removing_path(run))
    latest = run.runs_dir / "latest"
    if latest.is_symlink() and not latest.exists():
        latest.unlink(missing_ok=True)
        if others := [
            other for other in all_runs(run.runs_dir) if os.path.exists(other.manifest_file)
        ]:
            mark_latest(others[-1])


def _replay_sandboxes(run: RunFolder) -> list[Path]:
    """The sandboxes that link to `run`. A replay that fails keeps its own, to be resumed."""
    links = (folder / REPLAY_LINK for folder in run.runs_dir.glob(f"{REPLAYS_FOLDER}/*"))
    return [link.parent for link in links if link.is_symlink() and link.readlink().name == run.id]


def _delete(folder: Path) -> None:
    """Delete a tree, read-only folders included. Links are not followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)  # another rm may be at it too
