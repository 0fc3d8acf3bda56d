"""Runs' claims on their checkpoints. Each hold is a file, so taking or releasing one is atomic."""

import os
from contextlib import suppress
from pathlib import Path
from typing import get_args

from guard.core.atomic import sync_folder, write_atomic
from guard.core.errors import UsageError
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store.errors import NotStoredError, StoreError
from guard.store.records import Hold, HoldKind, StoredFile
from guard.store.repository import Repository, seal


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


def place_of(repository: Repository, hold: Hold, file: StoredFile) -> Path:
    """Where the run wrote that file."""
    return repository.runs_dir / hold.source_run_id / hold.checkpoint.path / file.path


def write_hold(repository: Repository, hold: Hold) -> None:
    """The caller holds `disk.writing()`."""
    if not all(repository.find_version(file.sha256) for file in hold.files):
        raise NotStoredError(f"{hold.checkpoint.path} is not in the store")
    path = _hold_file(repository, hold)
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, seal(hold))
    sync_folder(repository.holds_dir)


def release(repository: Repository, hold: Hold) -> None:
    _release_file(repository, _hold_file(repository, hold))


def release_run(repository: Repository, run_id: str) -> None:
    for path in repository.hold_files(run_id):
        _release_file(repository, path)
    with suppress(OSError):
        (repository.holds_dir / run_id).rmdir()


def _release_file(repository: Repository, path: Path) -> None:
    """Moving it tells `reclaim` what to look at. It needs no lock and no room on the disk."""
    if path.exists():
        repository.released_dir.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            path.rename(repository.released_dir / os.urandom(16).hex())
            sync_folder(path.parent)  # or a power loss could bring it back without its blocks


def _hold_file(repository: Repository, hold: Hold) -> Path:
    return (
        repository.holds_dir
        / hold.run_id
        / f"{hold.kind}-{hold.checkpoint.number}-{hold.source_run_id}"
    )
