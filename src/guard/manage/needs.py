"""What keeps a run or a checkpoint from being deleted: guard's work on it, or another run."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from guard.daemon.queue import Queue
from guard.launch.backup import has_pending_backup, restore_backup_command
from guard.launch.lock import busy_with, is_locked, lock_holder
from guard.manage.mentions import Mentions, PathUsers
from guard.runs.checkpoints import file_hashes, files_of, recorded_checkpoints
from guard.runs.command_line import line_for
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RecordError, RunFolder


def is_queued(run: RunFolder, manifest: Manifest, queue: Queue) -> bool:
    job = queue.entry(run.id)
    return manifest.state == "queued" or bool(job and job.run == run and job.start is None)


def why_in_use(run: RunFolder, manifest: Manifest, queue: Queue) -> str | None:
    """A sentence that says why nothing of the run may be deleted now, if that is so."""
    if is_queued(run, manifest, queue):
        return f"{run.id} is queued; first: guard queue cancel {run.id}"
    if manifest.state in LIVE_STATES:
        return f"{run.id} is {manifest.state}; first: {line_for('stop', run)}"
    if is_locked(run):
        holder = lock_holder(run)
        return busy_with(run, holder) if holder else f"another guard has {run.id}"
    if has_pending_backup(run):
        return (
            f"some checkpoints of {run.id} may be only in the store; "
            f"first: {restore_backup_command(run)}"
        )
    return None


class Needs:
    """The checkpoints that runs need, other than those `going`. It reads each run once.

    It knows the runs beside those, and the jobs in the queue. Each table gives a run's id.
    """

    def __init__(self, going: Collection[RunFolder]) -> None:
        self._files: dict[tuple[str, str], str] = {}  # recorded, by real path and SHA-256
        self._starting_points: dict[tuple[str, str | None], str] = {}  # by parent and SHA-256
        self._named = PathUsers()  # in a command or config, as other than its output
        self._inputs = PathUsers()  # folders that are needed with all that they hold
        folders = {run.path for run in going}
        self._mentions = Mentions()
        self._is_in_going_run = cache(lambda path: not folders.isdisjoint((path, *path.parents)))
        self._queue = Queue()
        jobs = self._queue.entries()
        self._in_queue = {job.run for job in jobs}
        beside = (run for folder in {run.runs_dir for run in going} for run in all_runs(folder))
        for run in {*beside, *self._in_queue}.difference(going):
            with suppress(RecordError):
                self._add_run(run, run.read_manifest())
        for job in jobs:
            for folder in job.after:
                self._inputs.add(Path(folder), job.run_id)

    def _add_run(self, run: RunFolder, manifest: Manifest) -> None:
        recorded = recorded_checkpoints(run, manifest)
        for checkpoint in recorded:
            if checkpoint.present:
                self.add_files(run, checkpoint)
        parent = manifest.parent
        if parent and not (manifest.is_evaluation and manifest.state == "completed"):
            self._starting_points[parent.run_id, parent.checkpoint_sha256] = run.id
        self._add_named(run, manifest, {file.parent for c in recorded for file in files_of(run, c)})

    def _add_named(self, run: RunFolder, manifest: Manifest, saved_in: set[Path]) -> None:
        """Note each path that the run names. Until it ends, it may read anything below those."""
        has_ended = manifest.state not in LIVE_STATES and run not in self._in_queue
        if has_ended and not manifest.attempts and not self._queue.as_submitted(run):
            return  # it never started, and `resume --sweep` cannot start it
        own = self._mentions.outputs(manifest) | saved_in
        for path in self._mentions.named(run, manifest):
            if not has_ended or self._is_in_going_run(path):
                self._inputs.add(path, run.id)
            elif path not in own:
                self._named.add(path, run.id)
        for path in self._mentions.inputs(manifest):
            self._inputs.add(path, run.id)

    def add_files(self, run: RunFolder, checkpoint: Checkpoint) -> None:
        """Count a checkpoint's files as needed by the run that recorded them."""
        self._files |= dict.fromkeys(_real_files(run, checkpoint), run.id)

    def user_of(self, run: RunFolder, checkpoint: Checkpoint) -> str | None:
        """The id of a run that needs this checkpoint of `run`, or one of its files."""
        return next(filter(None, self._users(run, checkpoint)), None)

    def _users(self, run: RunFolder, checkpoint: Checkpoint) -> Iterator[str | None]:
        if checkpoint.sha256:
            yield self._starting_points.get((run.id, checkpoint.sha256))
        yield self._inputs.get(run.path)
        yield from map(self._files.get, _real_files(run, checkpoint))
        for file in map(Path, map(os.path.realpath, files_of(run, checkpoint))):
            yield from map(self._named.get, (file, file.parent, run.resolve(checkpoint.path)))
            yield from map(self._inputs.get, (file, *file.parents))


def _real_files(run: RunFolder, checkpoint: Checkpoint) -> list[tuple[str, str]]:
    return [(os.path.realpath(run.resolve(p)), sha) for p, sha in file_hashes(checkpoint).items()]
