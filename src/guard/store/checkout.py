"""Writing stored files back to disk, without overwriting data that exists nowhere else."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from guard.core import clock, permissions
from guard.core.atomic import replacing
from guard.core.errors import UsageError
from guard.core.paths import real_path, shown
from guard.core.progress import Meter, OnProgress
from guard.core.units import format_size
from guard.formats.inspect import inspect_file
from guard.runs.checkpoints import file_hashes, read_checkpoints
from guard.runs.command_line import line_in
from guard.runs.copies import mark_as_copy
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES
from guard.runs.run import RecordError, RunFolder, liveness
from guard.store.errors import ChangedError, DamagedError, NoRoomError, StoreError, UnsavedError
from guard.store.files import read_chunks, real_parent, sha256_of, signature, stale_drafts
from guard.store.read import verified_chunks
from guard.store.records import Restored, StoredFile
from guard.store.refs import Selection
from guard.store.repository import Repository

# How long after a run's recorded end it may still have written. A lost run's end is an estimate.
_LATE_S, _LATE_IF_LOST_S = 2.0, 60.0
_SYNC_EVERY_BYTES = 16 << 20


@dataclass
class _Target:
    file: StoredFile
    path: Path
    signature: list[int]  # of what was there when it was found safe to replace
    is_done: bool  # the file is there already


@dataclass
class Checkout:
    """One checkout of a selection of files."""

    repository: Repository
    selection: Selection
    threads: int
    min_free_bytes: int
    force: bool
    on_progress: OnProgress

    def write(self, to: Path | None) -> list[Restored]:
        """Write the files to `to` or their original paths, once every target has been checked."""
        targets = [
            self._check_target(file, self._destination(file, to)) for file in self.selection.files
        ]
        pending = [target for target in targets if not target.is_done]
        if len(pending) > 1 and self.selection.in_store:
            self._require_intact(pending)
        for folder in {target.path.parent for target in pending}:
            for draft in stale_drafts(folder):
                with suppress(OSError):
                    draft.unlink()
        meter = Meter(self.on_progress, sum(target.file.size_bytes for target in pending))
        for target in pending:
            self._write(target, meter.counter(f"restoring {target.path.name}"))
        return [
            Restored(
                path=str(target.path),
                sha256=target.file.sha256,
                size_bytes=target.file.size_bytes,
                step=self.selection.step,
                lossy=target.file.lossy_of is not None,
                written=not target.is_done,
                nan_weights=self.selection.nan_weights,
                doubt=self.selection.doubt,
            )
            for target in targets
        ]

    def _destination(self, file: StoredFile, to: Path | None) -> Path:
        """The resolved path to write `file` to. Raises StoreError if it is out of bounds.

        A record may have been edited, and a folder may be a symlink.
        """
        origin, run = self.selection.origin, self.selection.run
        if "\0" in f"{origin}{file.path}":
            raise StoreError("a recorded path is not a valid one")
        if to is None and origin is None:
            raise UsageError("the store has no path for that file; say where to put it with --to")
        if to is None:
            assert origin is not None
            path, allowed = real_parent(origin / file.path), [self.repository.project, Path.cwd()]
            allowed += [run.path] if run else []
        elif file.path or to.is_dir():
            name = file.path or (origin.name if origin else file.sha256)
            path, allowed = real_parent(to / name), [real_path(to)]
        else:
            path = real_parent(to)
            allowed = [path]
        if path.is_relative_to(self.repository.path):
            raise StoreError(f"{path} is part of the store; choose another place with --to")
        if not any(path.is_relative_to(folder) for folder in allowed):
            raise StoreError(f"{path} is outside {allowed[0]}; say where to put it with --to")
        return path

    def _check_target(self, file: StoredFile, path: Path) -> _Target:
        """Raise unless `path` is free, already has the file, or is safe to overwrite."""
        found = signature(path)
        if found and not path.is_file():
            raise StoreError(f"{path} is in the way, and is not a regular file")
        if not found or (self.force and found[0] != file.size_bytes):
            return _Target(file, path, found, is_done=False)
        sha256 = sha256_of(path, self.on_progress)
        if not (sha256 == file.sha256 or self.force or self._may_overwrite(path, sha256)):
            add = line_in(self.repository.runs_dir, "store add", shown(path))
            raise UnsavedError(
                f"{path} has contents that are not in the store. Write elsewhere with --to, "
                f"overwrite them with --force, or first keep them: {add}"
            )
        return _Target(file, path, found, is_done=sha256 == file.sha256)

    def _may_overwrite(self, path: Path, sha256: str) -> bool:
        if writer := self._live_writers.get(path):
            raise StoreError(
                f"{writer.id} is still running and may write {path}; write elsewhere with --to"
            )
        return self._is_interrupted_save(path) or (
            sha256 in self._roots and self.repository.has_intact(sha256)
        )

    def _is_interrupted_save(self, path: Path) -> bool:
        """Whether it is a torn save that the selected run left, and not a later writer's."""
        run, origin = self.selection.run, self.selection.origin
        if not (run and origin and path.is_relative_to(real_parent(origin))) or _is_live(run):
            return False
        return path.stat().st_mtime <= _last_write_s(run) and inspect_file(path).state == "torn"

    @cached_property
    def _live_writers(self) -> dict[Path, RunFolder]:
        """The checkpoint paths of live runs, and the run that writes each."""
        return {
            real_parent(run.resolve(name)): run
            for run in filter(_is_live, all_runs(self.repository.runs_dir))
            for name in {n for c in read_checkpoints(run) for n in (c.path, *file_hashes(c))}
        }

    @cached_property
    def _roots(self) -> set[str]:
        return self.repository.roots(skip_damaged=True)

    def _require_intact(self, targets: list[_Target]) -> None:
        """Check all files first: failing halfway would leave a folder that mixes two versions."""
        for target in targets:
            if not self.repository.has_intact(target.file.sha256):
                raise DamagedError(
                    f"the store's copy of {target.path} is damaged, so nothing was written; "
                    f"see {line_in(self.repository.runs_dir, 'store fsck')}"
                )

    def _require_room(self, target: _Target) -> None:
        left_bytes = shutil.disk_usage(target.path.parent).free - target.file.size_bytes
        if self.min_free_bytes and left_bytes < self.min_free_bytes:
            floor = format_size(self.min_free_bytes)
            raise NoRoomError(f"writing {target.path} would leave less than {floor} free")

    def _write(self, target: _Target, advance: Callable[[int], None]) -> None:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        self._require_room(target)
        mode = target.file.mode or permissions.DEFAULT
        if target.signature:  # neither the original nor what it replaces becomes more open
            mode = target.path.stat().st_mode & (mode | 0o111)
        with replacing(target.path, mode=mode) as out, closing(self._chunks(target.file)) as chunks:
            _write_and_sync(out, chunks, advance)
            out.flush()
            mark_as_copy(out.fileno())
            os.fsync(out.fileno())  # first, so that the check below comes just before the rename
            if not self.force and signature(target.path) != target.signature:
                raise UnsavedError(f"{target.path} changed during the checkout, and was left alone")

    def _chunks(self, file: StoredFile) -> Generator[bytes, None, None]:
        if self.selection.in_store or self.selection.origin is None:
            yield from verified_chunks(self.repository, file.sha256, self.threads)
            return
        digest, source = hashlib.sha256(), self.selection.origin / file.path
        for chunk in read_chunks(source):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != file.sha256:
            raise ChangedError(f"{source} changed while it was copied")


def _write_and_sync(out: BinaryIO, chunks: Iterable[bytes], advance: Callable[[int], None]) -> None:
    """The disk takes what has been written while the rest is decoded."""
    with ThreadPoolExecutor(1) as disk:
        syncing, unsynced_bytes = None, 0
        for chunk in chunks:
            unsynced_bytes += out.write(chunk)
            advance(len(chunk))
            if unsynced_bytes >= _SYNC_EVERY_BYTES and (syncing is None or syncing.done()):
                if syncing:
                    syncing.result()  # Linux reports a failed write to only one sync
                syncing, unsynced_bytes = disk.submit(os.fdatasync, out.fileno()), 0
        if syncing:
            syncing.result()


def _last_write_s(run: RunFolder) -> float:
    """The latest time, in epoch seconds, at which the run can have written a file."""
    try:
        manifest = run.read_manifest()
    except RecordError:
        return -math.inf
    late_s = _LATE_IF_LOST_S if manifest.state == "lost" else _LATE_S
    return clock.epoch_s(manifest.ended_at) + late_s if manifest.ended_at else math.inf


def _is_live(run: RunFolder) -> bool:
    try:
        manifest = run.read_manifest()
    except RecordError:
        return False
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    return manifest.state in LIVE_STATES and (not supervisor or liveness(run, supervisor) != "dead")
