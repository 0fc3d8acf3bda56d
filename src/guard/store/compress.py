"""Storing a run's checkpoint as versions: from where it was saved, or from its plain copies."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from guard.core.progress import Meter, OnProgress
from guard.store.bases import DeltaBases
from guard.store.errors import ChangedError, DamagedError
from guard.store.files import open_regular
from guard.store.ingest import Ingest, find_extents
from guard.store.plain import reading_recorded
from guard.store.records import Hold, StoredFile, Version
from guard.store.repository import Repository
from guard.store.transaction import staging


@dataclass
class HoldCompressor:
    """Of the files of `bases` that are alike in name, the last is a new file's base."""

    repository: Repository
    threads: int
    min_free_bytes: int
    bases: Iterable[Hold] = ()

    def store_and_hold(self, hold: Hold, root: Path, on_progress: OnProgress) -> None:
        """Store the checkpoint at `root` and record the hold, all or nothing."""
        with self.repository.write_lock(on_progress):
            lacking = (file for file in hold.files if not self.repository.has_intact(file.sha256))
            self._store(hold, {file: root / file.path for file in lacking}, on_progress)
            self.repository.write_hold(hold)

    def replace_plain_copies(self, hold: Hold, on_progress: OnProgress) -> int:
        """Each is deleted only once its version is on the disk. Returns the bytes saved."""
        repository = self.repository
        with repository.write_lock(on_progress):
            plain = {file: repository.plain_file(file.sha256) for file in hold.files}
            paths = {file: path for file, path in plain.items() if path.exists()}
            lacking = {f: paths[f] for f in paths if not repository.has_intact_version(f.sha256)}
            try:
                written_bytes = self._store(hold, lacking, on_progress)
            except ChangedError:
                if not all(path.exists() for path in lacking.values()):
                    return 0  # another process is compressing them too
                raise DamagedError(f"the copy of {hold.checkpoint.path} is damaged") from None
            for path in paths.values():
                path.unlink(missing_ok=True)
        return sum({file.sha256: file.size_bytes for file in paths}.values()) - written_bytes

    def _store(self, hold: Hold, paths: dict[StoredFile, Path], on_progress: OnProgress) -> int:
        """Store these of the hold's files, each read from its path. Returns the bytes written.

        Needs `write_lock()` held.
        """
        repository, bases = self.repository, DeltaBases[str]()
        for earlier in self.bases if paths else ():
            for file in (f for f in earlier.files if repository.has_version(f.sha256)):
                bases.add(_saved_path(earlier, file), file.sha256)
        wanted = {file.sha256: file for file in paths}.values()
        meter, versions = Meter(on_progress, sum(file.size_bytes for file in wanted)), []
        with staging(repository, self.min_free_bytes, [f.mode for f in hold.files]) as transaction:
            ingest = Ingest(transaction, self.threads, verify=True)
            for file in wanted:
                name = _saved_path(hold, file)
                base = repository.find_version(bases.find(name))
                if repository.has_version(file.sha256):
                    base = None  # a repair: other blocks may use its lost blocks as bases
                advance = meter.counter(f"compressing {os.path.basename(name)}")
                versions.append(_ingest_recorded(ingest, paths[file], file, base, advance))
            return transaction.publish(versions)


def _ingest_recorded(
    ingest: Ingest,
    path: Path,
    recorded: StoredFile,
    base: Version | None,
    advance: Callable[[int], None],
) -> Version:
    """Stage a file. Raises ChangedError unless it still has its recorded SHA-256."""
    with reading_recorded(path, recorded) as check, open_regular(path) as file:
        extents = [e for e in find_extents(file) if e.offset + e.size_bytes <= recorded.size_bytes]
        version = ingest.read(file, recorded.size_bytes, extents, base, advance)
        check(version.sha256)
    return version


def _saved_path(hold: Hold, file: StoredFile) -> str:
    """It is text, since this is done for each base of each file, and a Path is slow to make."""
    return os.path.join(hold.checkpoint.path, file.path) if file.path else hold.checkpoint.path
