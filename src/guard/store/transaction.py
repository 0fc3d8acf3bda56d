"""An atomic addition to the store: blocks are staged, synced to disk, and only then moved in.

So a block in `blocks/` is never half-written, a base is always there before its differences, and
cancelling an addition only takes deleting its staged files.
"""

import errno
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from guard.core import permissions
from guard.core.atomic import make_folder, sync_folder, write_atomic
from guard.core.descriptors import opened, write_all
from guard.core.units import MIB, format_size
from guard.store import blocks
from guard.store.errors import NoRoomError
from guard.store.records import Version
from guard.store.repository import Repository, seal

_SYNC_THREADS = 8  # they only wait, and the filesystem commits their files together
_BLOCKS_PER_SYNC = 16
_SLACK_BYTES = MIB  # for folders, rounding to pages, and the small records that follow


class Transaction:
    """Stages blocks from any number of threads, then publishes them. `staging` opens one."""

    def __init__(self, repository: Repository, min_free_bytes: int, mode: int) -> None:
        self.repository = repository
        self._mode = mode
        self._written_bytes = 0
        self._prefix = f"{repository.staging_dir}/.guard-{os.urandom(8).hex()}-"
        self._min_free_bytes = min_free_bytes
        self._lock = threading.Lock()
        self._writing_bytes = 0
        self._claimed: set[bytes] = set()
        self._unsynced: list[bytes] = []
        self._disk = ThreadPoolExecutor(_SYNC_THREADS)  # syncs blocks while later ones are encoded
        self._syncs: list[Future[None]] = []

    def claim(self, id: bytes) -> bool:
        """Whether the caller must stage this block: it is not stored intact or yet claimed."""
        if blocks.is_intact(self.repository.block_file, id):
            return False
        with self._lock:
            is_new = id not in self._claimed
            self._claimed.add(id)
        return is_new

    def locate(self, id: bytes) -> str:
        """The path of a block's file, whether it is staged or in the store."""
        return self._staged(id) if id in self._claimed else self.repository.block_file(id)

    def put(self, id: bytes, block: blocks.Block) -> None:
        data = block.pack()
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with self._room_for(len(data)), opened(self._staged(id), flags, self._mode) as descriptor:
            write_all(descriptor, data)
            # Starts writing it out now, so that there is little left to wait for at the end.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        with self._lock:
            self._unsynced.append(id)
            if len(self._unsynced) == _BLOCKS_PER_SYNC:
                self._syncs.append(self._disk.submit(self._sync_each, self._unsynced))
                self._unsynced = []

    def close(self) -> None:
        """Discard the blocks that were not published."""
        self._disk.shutdown(cancel_futures=True)
        for id in self._claimed:
            with suppress(OSError):
                os.unlink(self._staged(id))

    def publish(self, versions: list[Version]) -> int:
        """Store those versions that are new or damaged, blocks first. Returns bytes written."""
        versions = [
            version
            for version in versions
            if not self.repository.has_intact_version(version.sha256)
        ]
        if not versions:
            return 0
        new = sorted({id for version in versions for id in version.blocks() if id in self._claimed})
        self._finish_syncing()
        with self.repository.update_lock():
            self._move_all_in(new)
            for version in versions:
                # A reader pins a version by locking its record, so never replace an intact one.
                if not self.repository.has_intact_version(version.sha256):
                    self._write_record(version)
        return self._written_bytes

    def publish_blocks(self) -> None:
        """Move every staged block into the store, with no version that refers to it."""
        new = sorted(self._claimed)
        self._finish_syncing()
        with self.repository.update_lock():
            self._move_all_in(new)

    def _finish_syncing(self) -> None:
        self._sync_each(self._unsynced)
        for sync in self._syncs:
            sync.result()

    def _sync_each(self, ids: list[bytes]) -> None:
        for id in ids:
            with opened(self._staged(id), os.O_RDONLY) as descriptor:
                os.fsync(descriptor)

    def _move_all_in(self, ids: list[bytes]) -> None:
        folders = {os.path.dirname(self.repository.block_file(id)) for id in ids}
        for folder in folders:
            make_folder(folder)
        for id in ids:
            self._move_in(id)
        for folder in folders:
            sync_folder(folder)

    def _write_record(self, version: Version) -> None:
        own = set(version.blocks())
        links = {link for id in own for link in blocks.chain(self.repository.block_file, id)}
        version.bases = b"".join(sorted(links - own))
        record = seal(version)
        with self._room_for(len(record)):
            write_atomic(self.repository.version_file(version.sha256), record)

    def _move_in(self, id: bytes) -> None:
        # Another writer's copy may have become a base by now. Replacing it with one that has a
        # base of its own could deepen that chain, or close a loop.
        if not blocks.is_intact(self.repository.block_file, id):
            os.replace(self._staged(id), self.repository.block_file(id))
            self._claimed.remove(id)

    def _staged(self, id: bytes) -> str:
        return self._prefix + id.hex()

    @contextmanager
    def _room_for(self, size_bytes: int) -> Iterator[None]:
        """Reserve disk space for one write. Raises NoRoomError."""
        with self._lock:
            left_bytes = (
                self.repository.free_bytes() - self._writing_bytes - size_bytes - _SLACK_BYTES
            )
            if left_bytes < self._min_free_bytes:
                raise no_room(self.repository, self._min_free_bytes)
            self._writing_bytes += size_bytes
        yield
        with self._lock:
            self._writing_bytes -= size_bytes
            self._written_bytes += size_bytes


@contextmanager
def staging(
    repository: Repository, min_free_bytes: int, modes: Iterable[int | None]
) -> Iterator[Transaction]:
    """Open a transaction, and discard what it does not publish. Needs `write_lock()` held.

    `modes` are the permissions of the files that it is for. Its blocks get the strictest.
    """
    try:
        mode = permissions.strictest(modes)
        with closing(Transaction(repository, min_free_bytes, mode)) as transaction:
            yield transaction
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise no_room(repository, 0) from None
        raise


def no_room(repository: Repository, min_free_bytes: int) -> NoRoomError:
    message = f"there is no room in {repository.path}"
    if min_free_bytes > 0:
        message += f" without leaving less than {format_size(min_free_bytes)} free"
    return NoRoomError(message)
