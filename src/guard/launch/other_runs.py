"""Storing other runs' resume points and final checkpoints before a job can save over them."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.progress import OnProgress
from guard.core.text import first_few, plural
from guard.launch.backup import has_pending_backup, least_free_disk_bytes
from guard.launch.final_checkpoints import (
    call_of,
    call_that_saved,
    final_checkpoints,
    runs_at_risk,
    update_index,
)
from guard.launch.overwrite_check import is_in_place, parent_has_pending_backup
from guard.launch.save_paths import SavePaths
from guard.runs.checkpoints import describe, loose_paths, recorded_checkpoints
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.store import ChangedError, Store
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import read_with_all_saves
from guard.supervisor.session import Session


def store_other_runs(session: Session, job: Job) -> None:
    """Store what ended runs have where `job` will save. Raises GuardError if that fails.

    Its parent is left to `plan_output`, as are the runs that have been backed up for it.
    """
    runs_dir, places = job.settings.runs_dir, _Places(job)
    parent = job.run.read_manifest().parent if job.run else job.parent
    store = Store(runs_dir, min_free_bytes=least_free_disk_bytes(job))
    with suppress(OSError):
        for listed in runs_at_risk(job):
            update_index(listed)  # it or its checkpoints may have been removed
    with session.progress() as on_progress:
        for other in all_runs(runs_dir):
            if other == job.run or (parent and other.id == parent.run_id):
                continue
            if at_risk := places.checkpoints_of(other):
                _store(session, job, store, other, at_risk, on_progress)


class _Places:
    """Where a job will save, going by its command and by the saves of the run that it repeats."""

    def __init__(self, job: Job) -> None:
        self._call = call_of(job.command, str(job.cwd))
        self._paths: Collection[str] | SavePaths = ()
        self._resumed_after_ns: int | None = None
        if job.run and (attempts := job.run.read_manifest().attempts):
            self._paths = SavePaths(job.run, recorded_checkpoints(job.run))
            self._resumed_after_ns = epoch_ns(attempts[-1].started_at)
        elif job.parent and job.parent.kind != "eval" and not mentions(job.command, "output_dir"):
            parent = RunFolder(job.settings.runs_dir / job.parent.run_id)
            if parent.read_manifest().cwd == str(job.cwd):
                self._paths = SavePaths(parent, recorded_checkpoints(parent))

    def checkpoints_of(self, other: RunFolder) -> list[Checkpoint]:
        """An ended run's final checkpoints there, and all that it saved since the job last ran."""
        with suppress(GuardError, OSError):  # damaged, or another user's
            manifest = read_with_all_saves(other)
            is_backed_up = has_pending_backup(other) or parent_has_pending_backup(other)
            if manifest.state in LIVE_STATES or is_backed_up:
                return []
            final = [
                c
                for c in final_checkpoints(other, manifest)
                if self._has_path(other, c)
                or self._call.saves_over(call_that_saved(other, manifest, c))
            ]
            later = [
                c
                for c in recorded_checkpoints(other, manifest)
                if c not in final and self._is_later(c) and self._has_path(other, c)
            ]
            return [*final, *(c for c in later if is_in_place(other, c))]
        return []

    def _has_path(self, other: RunFolder, checkpoint: Checkpoint) -> bool:
        return any(other.absolute(path) in self._paths for path in loose_paths(checkpoint))

    def _is_later(self, checkpoint: Checkpoint) -> bool:
        after_ns = self._resumed_after_ns
        return after_ns is not None and epoch_ns(checkpoint.written_at) > after_ns


def _store(
    session: Session,
    job: Job,
    store: Store,
    other: RunFolder,
    checkpoints: list[Checkpoint],
    on_progress: OnProgress,
) -> None:
    stored = []
    try:
        holds = (hold for hold in store.holds(other) if hold.kind != "branch")
        held = {(hold.checkpoint.number, hold.checkpoint.sha256) for hold in holds}
        for checkpoint in (c for c in checkpoints if (c.number, c.sha256) not in held):
            with suppress(ChangedError):
                store.store_checkpoint(other, checkpoint, "kept", on_progress=on_progress)
                stored.append(replace(checkpoint, stored=True))
    except (GuardError, OSError) as error:
        names = first_few([describe(other, c) for c in checkpoints])
        message = f"this may save over {names} of {other.id}, which cannot be stored: {error}."
        if job.settings.keep != "none":
            raise GuardError(f"{message}\nMake room or move it, or add --keep none.") from None
        session.console.warn(f"warning: {message}")
        return
    if stored:
        with suppress(GuardError, OSError):  # the store has them, whatever the record says
            amend_checkpoints(other, stored)
        names = first_few([describe(other, c) for c in stored])
        count = plural(len(stored), "checkpoint")
        session.console.warn(
            f"this may save where {other.id} did, so the store now keeps its {count}: {names}."
        )
    update_index(other, without=checkpoints)
