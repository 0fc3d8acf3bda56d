"""Garbage collection: `gc` deletes all unreferenced data, `reclaim` only what runs released."""

import fcntl
import glob
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from guard.core.atomic import sync_folder
from guard.core.progress import OnProgress
from guard.runs.command_line import line_in
from guard.runs.run import RunFolder
from guard.store.blocks import chain
from guard.store.errors import DamagedError, StoreError
from guard.store.records import Freed, Hold, Version
from guard.store.repository import Repository, listing, read_record


def gc(repository: Repository, on_progress: OnProgress) -> Freed:
    if not (repository.exists() or repository.drafts_dir.exists()):
        return Freed()
    with repository.delete_lock(on_progress):
        released = listing(repository.released_dir)
        files = (path for folder in listing(repository.blocks_dir) for path in listing(folder))
        ids = {id for path in files if (id := _block_id(path))}
        hashes = set(repository.hashes())
        freed = _sweep(repository, hashes, ids, released, partial(_current_needs, repository))
        # Not `Path.glob`, which raises if `guard rm` removes a run's folder of holds meanwhile.
        for folder in (repository.path, *listing(repository.path), *listing(repository.holds_dir)):
            temporary = glob.glob(".guard-*", root_dir=folder)
            freed.size_bytes += _delete(folder / name for name in temporary)
        for folder in listing(repository.drafts_dir):
            if not _is_in_use(repository, folder.name):
                freed.size_bytes += _delete(folder.iterdir())
                folder.rmdir()
        return freed


def holds_to_compress(repository: Repository) -> list[Hold]:
    """Those that have plain copies, of runs that have ended."""
    holds = repository.with_plain_copies(repository.sound_holds)
    return [hold for hold in holds if not _is_in_use(repository, hold.run_id)]


def _is_in_use(repository: Repository, run_id: str) -> bool:
    return RunFolder(repository.runs_dir / run_id).lock_file.exists()


def reclaim(repository: Repository, on_progress: OnProgress) -> Freed:
    """Delete what only released holds needed. Lists no blocks, so it is cheap in a big store."""
    if not repository.exists() or not (listing(repository.released_dir) or _staged(repository)):
        return Freed()
    with repository.delete_lock(on_progress):
        released = listing(repository.released_dir)
        hashes = {sha256 for path in released for sha256 in _held_hashes(path)}
        versions = filter(None, map(repository.find_version, hashes))
        ids = {id for version in versions for id in version.needs()}
        return _sweep(repository, hashes, ids, released, Version.needs)


def reclaimable(repository: Repository, hold_files: set[Path]) -> list[Path]:
    """The files that `reclaim` would delete, were these holds released. It changes nothing."""
    released = [*hold_files, *listing(repository.released_dir)]
    try:
        hashes = {sha256 for path in released for sha256 in _held_hashes(path)}
        hashes -= repository.roots(without=hold_files) if hashes else set()
        ids = {id for v in filter(None, map(repository.find_version, hashes)) for id in v.needs()}
        for path in listing(repository.versions_dir) if ids else ():
            if path.name not in hashes:
                ids.difference_update(repository.read_version(path.name).needs())
    except (StoreError, FileNotFoundError):  # it is damaged, or another sweep is under way
        return []
    return [
        *released,
        *_staged(repository),
        *map(repository.version_file, hashes),
        *map(repository.plain_file, hashes),
        *(Path(repository.block_file(id)) for id in ids),
    ]


def _current_needs(repository: Repository, version: Version) -> Iterator[bytes]:
    """The blocks that a version's record lists, and the bases that those have now.

    A lost block may have been stored again as part of another file, with a different base.
    """
    yield from version.needs()
    for id in version.blocks():
        with suppress(DamagedError):
            yield from chain(repository.block_file, id)


def _sweep(
    repository: Repository,
    hashes: set[str],
    ids: set[bytes],
    released: list[Path],
    needs: Callable[[Version], Iterator[bytes]],
) -> Freed:
    """Delete those of the versions in `hashes` and the blocks in `ids` that nothing needs."""
    freed, pinned = Freed(), set()
    try:
        for sha256 in hashes - repository.roots():
            if (size_bytes := _delete_version(repository, sha256)) is None:
                pinned.add(sha256)
            else:
                size_bytes += _delete([repository.plain_file(sha256)])
                freed.versions += size_bytes > 0
                freed.size_bytes += size_bytes
        # No record may outlive its blocks, even after a power loss.
        sync_folder(repository.versions_dir)
        for path in listing(repository.versions_dir) if ids else ():
            ids.difference_update(needs(repository.read_version(path.name)))
    except DamagedError as error:
        fsck = line_in(repository.runs_dir, "store fsck")
        raise DamagedError(f"{error}. No block was deleted; see {fsck}") from None
    freed.size_bytes += _delete(Path(repository.block_file(id)) for id in ids)
    for path in _staged(repository):  # left by writers that were killed
        freed.size_bytes += _delete(listing(path) if path.is_dir() else [path])
        shutil.rmtree(path, ignore_errors=True)
    freed.size_bytes += _delete(path for path in released if not pinned & _held_hashes(path))
    return freed


def _staged(repository: Repository) -> list[Path]:
    """Hidden files of blocks, which release 0.1 passes over, and the folders that it stages in."""
    return sorted(repository.staging_dir.glob("*"))


def _delete_version(repository: Repository, sha256: str) -> int | None:
    """The size of the record that was deleted, or None if a reader has it pinned."""
    path = repository.version_file(sha256)
    try:
        with path.open("r+b") as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _delete([path])
    except BlockingIOError:
        return None
    except FileNotFoundError:
        return 0


def _held_hashes(path: Path) -> set[str]:
    try:
        return {file.sha256 for file in read_record(path, Hold).files}
    except DamagedError:
        return set()  # a gc will find what it held


def _block_id(path: Path) -> bytes | None:
    try:
        return bytes.fromhex(path.name)
    except ValueError:
        return None


def _delete(paths: Iterable[Path]) -> int:
    size_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):
            size_bytes += path.stat().st_size
            os.unlink(path)
    return size_bytes
