"""Removing runs: their folders, holds in the store and replay sandboxes, and unused pins."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError
from guard.core.hashing import hash_file
from guard.core.paths import real_path, shown
from guard.core.progress import OnProgress
from guard.core.text import first_few, plural
from guard.daemon.queue import Queue
from guard.launch.lock import lock_holder, locked_run
from guard.launch.restore import SET_ASIDE
from guard.manage.mentions import Mentions
from guard.manage.needs import is_queued, why_in_use
from guard.manage.space import freeable_bytes
from guard.provenance.pins import unused_pins
from guard.runs.checkpoints import file_hashes, read_checkpoints
from guard.runs.command_line import line_in
from guard.runs.good import is_guess, is_own
from guard.runs.lookup import all_runs
from guard.runs.markers import REPLAY_LINK, REPLAYS_FOLDER
from guard.runs.records import LIVE_STATES, Manifest, Parent
from guard.runs.run import RecordError, RunFolder, mark_latest
from guard.store.api import Store
from guard.store.errors import DamagedError
from guard.store.gc import reclaimable
from guard.store.repository import Repository
from guard.supervisor.recovery import read_with_all_saves

_REMOVING_PREFIX = ".removing-"  # of a run's folder while it is being deleted


class _Outline(Struct):
    """The fields of a manifest that are read of every other run."""

    state: str | None = None
    parent: Parent | None = None


def is_partly_removed(run: RunFolder) -> bool:
    """Whether its folder was deleted by hand, or an earlier rm was interrupted."""
    return not run.path.exists() and bool(
        _removing_path(run).exists() or Repository(run.runs_dir).hold_files(run.id)
    )


def plan_removals(runs: Collection[RunFolder], sweep: str | None = None) -> "list[Removal]":
    """One for each runs folder. Raises GuardError if any of the runs is still needed."""
    by_folder = defaultdict(list)
    for run in runs:
        by_folder[run.runs_dir].append(run)
    return [Removal(runs_dir, some, sweep) for runs_dir, some in by_folder.items()]


class Removal:
    """Runs of one runs folder, all of which have been checked and may be removed together."""

    def __init__(self, runs_dir: Path, runs: list[RunFolder], sweep: str | None) -> None:
        self.runs = runs
        self._runs_dir, self._repository, self._queue = runs_dir, Repository(runs_dir), Queue()
        self._ids = {run.id for run in runs}
        self._manifests = {r: read_with_all_saves(r) for r in runs if not is_partly_removed(r)}
        if sweep is not None:
            self._refuse_if_under_way(sweep)
        for run, manifest in self._manifests.items():
            if manifest.run_id != run.id:
                raise GuardError(
                    f"{run.path} is not the folder of run {manifest.run_id}, so it is left alone"
                )
            if why := why_in_use(run, manifest, self._queue):
                raise GuardError(why)
        self._refuse_if_needed_by_others()
        self._rescued = set(filter(self._has_others_files, self._manifests))

    def freeable_bytes(self) -> int:
        return freeable_bytes(self._paths())

    def execute(self, warn: Callable[[str], None], on_progress: OnProgress) -> int:
        """Remove the runs, and return the bytes freed. Raises GuardError."""
        paths = self._paths()
        before_bytes = freeable_bytes(paths)
        try:
            # Branches go first, so that none is left without its parent if this is cut short.
            for run in sorted(self._manifests, key=lambda r: self._manifests[r].started_at)[::-1]:
                with locked_run(run, "protect"):  # keeps a resume out
                    if run in self._rescued:
                        kept = _rescue_set_aside(run)
                        warn(f"files that {run.id} had set aside, and did not write, are in {kept}")
                    run.path.rename(_removing_path(run))  # so that no command sees half a run
        finally:
            left = self._clean_up(warn)
        try:
            Store(self._runs_dir).reclaim(on_progress=on_progress)
        except DamagedError as error:
            removed = first_few([run.id for run in self.runs])
            message = f"removed {removed}, but the space in the store stays: {error}"
            raise GuardError(message) from None
        return before_bytes - freeable_bytes([*paths, *left])

    def _refuse_if_under_way(self, sweep: str) -> None:
        if count := sum(self._would_be_stopped(*item) for item in self._manifests.items()):
            stop = line_in(self._runs_dir, "stop", "--sweep", sweep)
            raise GuardError(f"{sweep} has {plural(count, 'run')} queued or live; first: {stop}")

    def _would_be_stopped(self, run: RunFolder, manifest: Manifest) -> bool:
        is_restarting = (holder := lock_holder(run)) is not None and holder.purpose == "resume"
        is_live = manifest.state in LIVE_STATES
        return is_restarting or is_live or is_queued(run, manifest, self._queue)

    def _refuse_if_needed_by_others(self) -> None:
        users = defaultdict(list)  # by run id, and what it is to them
        whole = {run.id for run in self._manifests}
        live = {job.run for job in self._queue.entries()}.difference(self.runs)
        for other in (run for run in all_runs(self._runs_dir) if run.id not in self._ids):
            outline = _outline(other)
            if outline.state in LIVE_STATES:
                live.add(other)
            if outline.parent and outline.parent.run_id in whole:
                users[outline.parent.run_id, "is the parent of"].append(other.id)
            for run_id in whole.intersection(_runs_saved_in(other)):
                users[run_id, "has checkpoints of"].append(other.id)
        for (run_id, relation), ids in users.items():
            raise GuardError(f"{run_id} {relation} {first_few(ids)}; remove those first")
        self._refuse_if_named_by(live)

    def _refuse_if_named_by(self, others: set[RunFolder]) -> None:
        """A queued or live run that names a file of these runs' may have yet to read it."""
        mentions, folders = Mentions(), {real_path(run.path): run for run in self._manifests}
        for other in others:
            with suppress(RecordError):
                manifest = other.read_manifest()
                waits = is_queued(other, manifest, self._queue)
                if not waits and manifest.state not in LIVE_STATES:
                    continue
                for path in mentions.named(other, manifest) | mentions.inputs(manifest):
                    for folder in folders.keys() & {path, *path.parents}:
                        raise GuardError(
                            f"{other.id} is {'queued' if waits else manifest.state}, and names "
                            f"{shown(path)}; let it end before you remove {folders[folder].id}"
                        )

    def _has_others_files(self, run: RunFolder) -> bool:
        """Whether a resume set aside a file that the run did not write, and no other run holds."""
        files = [path for path in (run.path / SET_ASIDE).rglob("*") if path.is_file()]
        own = (c for c in read_checkpoints(run) if is_own(c) and not is_guess(c)) if files else ()
        known = {sha256 for c in own for sha256 in file_hashes(c).values()}
        return any(h not in known and h not in self._held_by_others for h in map(hash_file, files))

    @cached_property
    def _held_by_others(self) -> set[str]:
        holds = (hold for hold in self._repository.sound_holds() if hold.run_id not in self._ids)
        return {file.sha256 for hold in holds for file in hold.files}

    def _paths(self) -> list[Path]:
        """All that is to be deleted."""
        repository = self._repository
        paths = [*self._leftovers(self._ids), *unused_pins(self._runs_dir, set(self.runs))]
        for run in self.runs:
            if run in self._rescued:
                paths += (path for path in run.path.iterdir() if path.name != SET_ASIDE)
            else:
                paths.append(run.path)
            paths += (repository.drafts_dir / run.id, repository.holds_dir / run.id)
        holds = {path for run in self.runs for path in repository.hold_files(run.id)}
        return [*paths, *reclaimable(repository, holds)]

    def _leftovers(self, run_ids: set[str]) -> list[Path]:
        """The folders that any rm has hidden, and the sandboxes that these runs' replays kept."""
        links = (folder / REPLAY_LINK for folder in self._runs_dir.glob(f"{REPLAYS_FOLDER}/*"))
        ours = (link for link in links if link.is_symlink() and link.readlink().name in run_ids)
        return [*(link.parent for link in ours), *self._runs_dir.glob(f"{_REMOVING_PREFIX}*")]

    def _clean_up(self, warn: Callable[[str], None]) -> list[Path]:
        """Delete all that belongs to the runs whose folders are hidden. Returns what stays."""
        gone = [run for run in self.runs if not run.path.exists()]
        _mend_latest(self._runs_dir)
        for run in gone:
            self._repository.release_run(run.id)
            self._queue.forget(run)
        folders = self._leftovers({run.id for run in gone})
        for folder in folders:
            _delete(folder)
        if unused_pins(self._runs_dir, set()):
            with self._queue.locked("submit"):  # a submission makes its pin before its runs
                for pin in unused_pins(self._runs_dir, set()):
                    _delete(pin)
                    folders.append(pin)
        left = list(filter(os.path.lexists, folders))
        for folder in left:
            warn(f"some of {folder} could not be deleted")
        return left


def _rescue_set_aside(run: RunFolder) -> Path:
    kept = run.runs_dir / f".{SET_ASIDE}"
    kept.mkdir(exist_ok=True)
    (kept / ".gitignore").write_text("*\n")
    return (run.path / SET_ASIDE).rename(tempfile.mkdtemp(prefix=f"{run.id}-", dir=kept))


def _runs_saved_in(run: RunFolder) -> set[str]:
    """The names of the folders beside the run's own that have one of its checkpoints."""
    paths = (Path(c.path) for c in read_checkpoints(run) if c.present and os.path.isabs(c.path))
    inside = (path for path in paths if run.runs_dir in path.parents and path.exists())
    return {path.relative_to(run.runs_dir).parts[0] for path in inside}


def _outline(run: RunFolder) -> _Outline:
    try:
        return run.read_manifest_as(_Outline)
    except RecordError:
        return _Outline()


def _removing_path(run: RunFolder) -> Path:
    return run.runs_dir / f"{_REMOVING_PREFIX}{run.id}"


def _mend_latest(runs_dir: Path) -> None:
    latest = runs_dir / "latest"
    if latest.is_symlink() and not latest.exists():
        latest.unlink(missing_ok=True)
        if others := [run for run in all_runs(runs_dir) if os.path.exists(run.manifest_file)]:
            mark_latest(others[-1])


def _delete(folder: Path) -> None:
    """Delete a tree, read-only folders included. Links are not followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)  # another rm may be at it too
