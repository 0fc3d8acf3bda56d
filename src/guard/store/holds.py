"""Runs' claims on their checkpoints. Each hold is a file, so taking or releasing one is atomic."""

import os
from contextlib import suppress
from pathlib import Path
from typing import get_args

from guard.core.atomic import sync_folder, write_atomic
from guard.core.errors import UsageError
from guard.runs.folder import RunFolder
from guard.runs.records import Checkpoint
from guard.store.disk import Disk, seal
from guard.store.errors import NotStoredError, StoreError
from guard.store.records import Hold, HoldKind, StoredFile


def new_hold(run: RunFolder, checkpoint: Checkpoint, kind: HoldKind, source: RunFolder) -> Hold:
    if kind not in get_args(HoldKind):
        raise UsageError(f"a hold is safety, kept or branch, not {kind!r}")
    files = files_of(checkpoint)
    return Hold(
        run_id=run.id, kind=kind, source_run_id=source.id, checkpoint=checkpoint, files=files
    )


def files_of(checkpoint: Checkpoint) -> list[StoredFile]:
    if checkpoint.files:
        return [
            StoredFile(path=f.path, sha256=f.sha256, size_bytes=f.size_bytes)
            for f in checkpoint.files
        ]
    if checkpoint.sha256 is None or checkpoint.size_bytes is None:
        raise StoreError(f"{checkpoint.path} has no recorded SHA-256 to check its bytes against")
    return [StoredFile(path="", sha256=checkpoint.sha256, size_bytes=checkpoint.size_bytes)]


def place_of(disk: Disk, hold: Hold, file: StoredFile) -> Path:
    """Where the run wrote that file."""
    return disk.runs_dir / hold.source_run_id / hold.checkpoint.path / file.path


def write_hold(disk: Disk, hold: Hold) -> None:
    """The caller holds `disk.writing()`."""
    if not all(disk.find_version(file.sha256) for file in hold.files):
        raise NotStoredError(f"{hold.checkpoint.path} is not in the store")
    path = _hold_file(disk, hold)
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, seal(hold))
    sync_folder(disk.holds_dir)


def release(disk: Disk, hold: Hold) -> None:
    _release_file(disk, _hold_file(disk, hold))


def release_run(disk: Disk, run_id: str) -> None:
    for path in disk.hold_files(run_id):
        _release_file(disk, path)
    with suppress(OSError):
        (disk.holds_dir / run_id).rmdir()


def _release_file(disk: Disk, path: Path) -> None:
    """Moving it tells `reclaim` what to look at. It needs no lock and no room on the disk."""
    if path.exists():
        disk.released_dir.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            path.rename(disk.released_dir / os.urandom(16).hex())
            sync_folder(path.parent)  # or a power loss could bring it back without its blocks


def _hold_file(disk: Disk, hold: Hold) -> Path:
    return (
        disk.holds_dir / hold.run_id / f"{hold.kind}-{hold.checkpoint.number}-{hold.source_run_id}"
    )
