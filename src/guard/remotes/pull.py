"""`guard pull`: fetch the checkpoints and the record into a draft, then move that into place."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.core import jsonio, permissions
from guard.core.atomic import replacing, write_atomic
from guard.core.errors import GuardError
from guard.core.progress import OnProgress, no_progress
from guard.core.threads import signals_blocked
from guard.core.units import MIB
from guard.remotes import relocate
from guard.remotes.format import CheckpointEntry, Revision, is_record_file, parse, record_files
from guard.remotes.history import DivergedError, are_different_runs, compare, history_of
from guard.remotes.remote import Head, Remote
from guard.remotes.results import check_result_paths, fetch_results
from guard.remotes.transport import RemoteError
from guard.runs.checkpoints import (
    artifact_hashes,
    differing_files,
    is_on_disk,
    recorded_checkpoints,
    write_sums,
)
from guard.runs.command_line import line_for
from guard.runs.lookup import all_runs, is_run
from guard.runs.markers import ORIGIN_FILE
from guard.runs.moves import with_moved_paths
from guard.runs.records import LIVE_STATES, SCHEMA_VERSION, Checkpoint, Manifest, Reason
from guard.runs.run import (
    RecordError,
    RunFolder,
    liveness,
    make_runs_dir,
    make_subfolders,
    mark_latest,
    take_lock,
)
from guard.runs.snapshots import snapshot_folder, snapshot_numbers
from guard.runs.writer import AttemptResult, RunWriter, final_manifest
from guard.store import Hold, Store
from guard.store.repository import Repository, new_hold

_MIN_FREE_BYTES = 256 * MIB
_LOST = Reason("guard_died", "the run was still live when it was last pushed")

_Choose = Callable[[RunFolder, Manifest, list[Checkpoint]], list[Checkpoint]]


class PullResult(Struct, kw_only=True):
    run_id: str
    path: str
    changed: bool
    received_bytes: int
    checkpoints: list[Checkpoint]  # the remote's checkpoints that the store now has
    snapshot: Checkpoint | None = None  # the remote's, if that is now in the run's folder
    results: list[str] = []  # the remote's result files that are now in the run's folder
    differing: list[str] = []  # those that were not fetched, since another file is in the way


def all_checkpoints(
    run: RunFolder, manifest: Manifest, there: list[Checkpoint]
) -> list[Checkpoint]:
    return there


def pull_run(
    reference: str | None,
    remote: Remote,
    runs_dir: Path,
    cwd: Path,
    *,
    choose: _Choose = all_checkpoints,
    with_snapshot: bool = True,
    force: bool = False,
    on_progress: OnProgress = no_progress,
) -> PullResult:
    """Pull the run with this id, name or id prefix; or, given None, the newest.

    `choose` picks among the remote's checkpoints, given a draft of the run's folder. `cwd` replaces
    the working directory that the run had on the other machine.
    """

    def attempt() -> PullResult:
        head = remote.find(reference)
        run = RunFolder(runs_dir / head.run_id)
        is_taken = os.path.lexists(run.path) and "__" not in run.id and not is_run(run.path)
        if is_taken or run.id == "latest" or run.path.is_symlink():
            raise GuardError(f"{run.path} is in the way; pull with another --runs-dir")
        return _Pull(run, remote, head, cwd, choose, with_snapshot, force, on_progress).execute()

    before_bytes = remote.received_bytes
    pulled = remote.with_retries(attempt)
    return replace(pulled, received_bytes=remote.received_bytes - before_bytes)


def close_as_lost(run: RunFolder, manifest: Manifest) -> Manifest:
    """The final manifest of a run that was live when it was pushed, ended at its last status."""
    status = run.read_status()
    if status is None or status.attempt != manifest.attempts[-1].number:
        result = AttemptResult("lost", _LOST, None, manifest.attempts[-1].started_at, 0.0, 0.0)
    else:
        result = AttemptResult("lost", _LOST, None, status.time, status.elapsed_s, status.paused_s)
        RunWriter(run).write_status(replace(status, state="lost", reason=_LOST))
    return final_manifest(run, manifest, result)


@dataclass
class _Pull:
    """One try at a pull. `_ours` is the local manifest, and `_theirs` the remote's."""

    run: RunFolder
    remote: Remote
    head: Head
    cwd: Path
    choose: _Choose
    with_snapshot: bool
    force: bool
    on_progress: OnProgress

    def __post_init__(self) -> None:
        self._revision: Revision = self.head.revision
        self._store = Store(self.run.runs_dir)
        self._theirs = _manifest_of(self.head)
        self._ours = self._read_ours()

    def execute(self) -> PullResult:
        replaces = self._should_replace()
        make_runs_dir(self.run.runs_dir)
        with self._draft() as draft:
            if replaces:
                self._fetch_record(draft)
            source, manifest = (draft, self._theirs) if replaces else (self.run, self._ours)
            assert manifest
            checkpoints = (
                self._merged_checkpoints(source, manifest)
                if replaces
                else recorded_checkpoints(source, manifest)
            )
            before = self._store.holds(self.run)
            holds = self._fetch_checkpoints(source, manifest, checkpoints)
            if replaces:
                self._install(draft, checkpoints, holds)
        has_fetched = self.with_snapshot and self._fetch_snapshot()
        # What the run itself wrote here is superseded by what a later attempt wrote there.
        replaceable = self._ours.result_hashes if self._ours and replaces and not self.force else {}
        written = dict(fetch_results(self.remote, self.run, self._revision.results, replaceable))
        has_fetched = has_fetched or any(written.values())
        snapshot = self.run.read_manifest().snapshot if self.with_snapshot else None
        return PullResult(
            run_id=self.run.id,
            path=str(self.run.path),
            changed=replaces or has_fetched or any(hold not in before for hold in holds),
            received_bytes=0,
            checkpoints=[hold.checkpoint for hold in holds],
            snapshot=snapshot if snapshot and is_on_disk(self.run, snapshot) else None,
            results=[path for path in self._revision.results if written.get(path, True)],
            differing=[path for path in written if not written[path]],
        )

    def _read_ours(self) -> Manifest | None:
        try:
            return self.run.read_manifest() if os.path.lexists(self.run.manifest_file) else None
        except RecordError:
            if self.force:
                return None
            raise

    def _should_replace(self) -> bool:
        """Whether to replace the local record. Raises GuardError if it is live or has diverged."""
        ours, run = self._ours, self.run
        if ours is None:
            return True
        supervisor = ours.attempts[-1].supervisor if ours.attempts else None
        is_live = ours.state in LIVE_STATES and not relocate.ran_elsewhere(run, ours)
        if is_live and (not supervisor or liveness(run, supervisor) != "dead"):
            raise GuardError(f"{run.id} is live in {run.runs_dir}, so a pull cannot replace it")
        history = history_of(run, ours, recorded_checkpoints(run, ours))
        relation = compare(history, self._revision.history)
        if relation == "diverged" and not self.force:
            arguments = shlex.join([run.id, self.remote.name])
            if are_different_runs(history, self._revision.history):
                raise DivergedError(
                    f"a different run here is also called {run.id}.\n"
                    f"To have both: guard pull --runs-dir DIR {arguments}"
                )
            raise DivergedError(
                f"{run.id} went on both here and elsewhere, and {self.remote.name} has the other "
                f"copy.\nTo have both: guard pull --runs-dir DIR {arguments}\n"
                f"To replace this one: {line_for('pull --force', run).adding(self.remote.name)}"
            )
        return self.force or relation == "behind"

    @contextmanager
    def _draft(self) -> Iterator[RunFolder]:
        """Yield a hidden, temporary run folder, after removing any that a killed pull left."""
        prefix = f".pull-{self.run.id}-"
        for leftover in self.run.runs_dir.glob(f"{prefix}*"):
            with suppress(OSError):
                if (lock := take_lock(RunFolder(leftover))) is not None:
                    shutil.rmtree(leftover)
                    os.close(lock)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=self.run.runs_dir) as folder:
            lock = take_lock(RunFolder(Path(folder)))
            try:
                draft = RunFolder(Path(folder, self.run.id))
                draft.path.mkdir()
                yield draft
            finally:
                if lock is not None:
                    os.close(lock)

    def _fetch_record(self, draft: RunFolder) -> None:
        if not all(map(is_record_file, self._revision.files)):
            raise RemoteError(f"{self.run.id} has a file whose name is not safe to write")
        for path, parts in self._revision.files.items():
            draft.resolve(path).parent.mkdir(parents=True, exist_ok=True)
            mode = permissions.strictest([self._revision.modes.get(path)])
            with replacing(draft.resolve(path), mode=mode) as file:
                for part in parts:
                    if shutil.disk_usage(draft.path).free < _MIN_FREE_BYTES:
                        raise GuardError(f"there is no room in {self.run.runs_dir}")
                    file.write(self.remote.content(part))
        starting_copy = draft.resolve("inputs/checkpoint.json")
        if starting_copy.is_file():
            copy = parse(starting_copy.name, starting_copy.read_bytes(), Checkpoint)
            name = relocate.confined(copy).path.rpartition("/")[2]
            copy = replace(copy, path=f"inputs/checkpoint/{name}")
            write_atomic(starting_copy, jsonio.encode(copy, pretty=True))

    def _merged_checkpoints(self, draft: RunFolder, manifest: Manifest) -> list[Checkpoint]:
        """The pulled run's checkpoints. Those known here keep their record; others are absent."""
        ours = recorded_checkpoints(self.run, self._ours) if self._ours else []
        known = {(c.number, c.sha256): c for c in ours}
        # A folder may have gained a file since it was sent, so prefer the record of what was sent.
        sent = {entry.checkpoint.number: entry.checkpoint for entry in self._revision.checkpoints}
        theirs = (sent.get(c.number, c) for c in recorded_checkpoints(draft, manifest))
        return [
            known.get((c.number, c.sha256)) or replace(relocate.confined(c), present=False)
            for c in theirs
        ]

    def _fetch_checkpoints(
        self, source: RunFolder, manifest: Manifest, checkpoints: list[Checkpoint]
    ) -> list[Hold]:
        with signals_blocked():  # it imports numpy, which starts threads
            from guard.remotes.receive import receive

        entries: dict[tuple[int, str | None], CheckpointEntry] = {
            (entry.checkpoint.number, entry.checkpoint.sha256): entry
            for entry in self._revision.checkpoints
        }
        there = [c for c in checkpoints if (c.number, c.sha256) in entries]
        holds, disk = [], Repository(self.run.runs_dir)
        for checkpoint in self.choose(source, manifest, there):
            entry = entries[checkpoint.number, checkpoint.sha256]
            hold = new_hold(self.run, replace(checkpoint, stored=True), entry.kind, self.run)
            hold.files = [replace(f, mode=entry.modes.get(f.path, f.mode)) for f in hold.files]
            receive(self.remote, entry, disk, hold, _MIN_FREE_BYTES, self.on_progress)
            holds.append(hold)
        return holds

    def _fetch_snapshot(self) -> bool:
        """Put the remote's in the run's folder, if that is the run's and is not there yet."""
        entry, snapshot = self._revision.snapshot, self.run.read_manifest().snapshot
        if not (entry and snapshot and entry.checkpoint.sha256 == snapshot.sha256):
            return False
        if not differing_files(self.run, snapshot, self.on_progress):
            return False
        with signals_blocked():
            from guard.remotes.receive import receive

        # The store holds it under this name, and only while it passes through.
        holder = RunFolder(self.run.runs_dir / f"pull-{self.run.id}")
        hold = new_hold(holder, snapshot, "safety", self.run)
        hold.files = [replace(f, mode=entry.modes.get(f.path, f.mode)) for f in hold.files]
        repository = Repository(self.run.runs_dir)
        try:
            receive(self.remote, entry, repository, hold, _MIN_FREE_BYTES, self.on_progress)
            self.run.resolve(snapshot.path).mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store.restore(self.run, snapshot, force=True, on_progress=self.on_progress)
        finally:
            self._store.release_run(holder)
            self._store.reclaim()
        return True

    def _install(self, draft: RunFolder, checkpoints: list[Checkpoint], new: list[Hold]) -> None:
        self._release_replaced(checkpoints, new)
        held = {(h.checkpoint.number, h.checkpoint.sha256) for h in self._store.holds(self.run)}
        checkpoints = [replace(c, stored=(c.number, c.sha256) in held) for c in checkpoints]
        hashes = artifact_hashes(checkpoints)
        write_atomic(draft.checkpoints_file, b"".join(map(jsonio.encode, checkpoints)))
        write_sums(draft, hashes)
        manifest = replace(
            self._relocated_manifest(),
            runs_dir=str(self.run.runs_dir),
            moves=[],
            checkpoints=checkpoints,
            artifact_hashes=hashes,
            snapshot=self._revision.snapshot.checkpoint if self._revision.snapshot else None,
        )
        supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
        if manifest.state in LIVE_STATES and supervisor and liveness(draft, supervisor) == "dead":
            manifest = close_as_lost(draft, manifest)
        RunWriter(draft).write_manifest(manifest)
        origin = relocate.Origin(self.remote.address, self._theirs.cwd, len(manifest.attempts))
        relocate.write_origin(draft, origin)
        if os.path.lexists(self.run.path):
            self._replace_record(draft)
        else:
            draft.path.rename(self.run.path)
        make_subfolders(self.run)
        for number in snapshot_numbers(self.run):
            if manifest.snapshot is None or number != manifest.snapshot.number:
                shutil.rmtree(snapshot_folder(self.run, number), ignore_errors=True)
        if all(not other.lock_file.exists() for other in all_runs(self.run.runs_dir)):
            mark_latest(self.run)

    def _release_replaced(self, checkpoints: list[Checkpoint], new: list[Hold]) -> None:
        """Release holds on a diverged copy's checkpoints, and on superseded safety copies."""
        known = {(c.number, c.sha256) for c in checkpoints}
        resume_points = (h.checkpoint.number for h in new if h.checkpoint.role == "resume")
        newest = max(resume_points, default=0)
        for hold in self._store.holds(self.run):
            is_gone = (hold.checkpoint.number, hold.checkpoint.sha256) not in known
            is_old = hold.kind == "safety" and hold.checkpoint.number < newest and hold not in new
            if hold.kind != "branch" and (is_gone or is_old):
                self._store.release(hold)
        self._store.reclaim()

    def _relocated_manifest(self) -> Manifest:
        theirs = self._theirs
        cwd = Path(self._ours.cwd) if self._ours else self.cwd
        moves = relocate.path_moves(theirs, cwd) | {self._revision.folder: str(self.run.path)}
        manifest = with_moved_paths(theirs, moves)
        # A pulled record must not decide where this machine sends data.
        options = {n: v for n, v in manifest.options.items() if n not in ("runs-dir", "remote")}
        if "push" in options:
            options["push"] = self.remote.address
        return replace(manifest, options=options)

    def _replace_record(self, draft: RunFolder) -> None:
        if (lock := take_lock(self.run)) is None:
            raise GuardError(f"{self.run.id} is live, so a pull cannot replace it")
        try:
            if self._read_ours() != self._ours:
                raise GuardError(f"{self.run.id} changed during the pull; pull it again")
            for path in [*record_files(draft), ORIGIN_FILE, "manifest.json"]:
                self.run.resolve(path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(draft.resolve(path), self.run.resolve(path))
        finally:
            self.run.lock_file.unlink(missing_ok=True)
            os.close(lock)


class _Versioned(Struct):
    schema_version: int


def _manifest_of(head: Head) -> Manifest:
    text, what = head.revision.manifest.encode(errors="replace"), f"the manifest of {head.run_id}"
    if parse(what, text, _Versioned).schema_version > SCHEMA_VERSION:
        raise RemoteError(f"{head.run_id} was written by a newer guard; upgrade guard to pull it")
    manifest = parse(what, text, Manifest)
    relocate.check_manifest(manifest, head.run_id)
    check_result_paths(head.run_id, head.revision.results)
    if head.revision.snapshot:
        relocate.check_snapshot(head.revision.snapshot.checkpoint)
    return manifest
