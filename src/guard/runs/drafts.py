"""Drafts: copies of a run's files that are made as they are hashed, so that each is read once.

A draft lies in the store's folder, and is named by its SHA-256. It is not yet synced, so it counts
only until the machine is next started. The store takes it in by renaming it.
"""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guard.core import permissions
from guard.core.hashing import Changed, hash_file, stamp_of
from guard.core.paths import without_waiting
from guard.core.units import MIB
from guard.runs.run import RunFolder, boot_id, store_dir

DRAFTS_FOLDER = "drafts"

_FICLONE = 0x40049409  # ioctl_ficlone(2)
_WRITE_OUT_BYTES = 16 * MIB


class Drafts:
    """Those of one run. None is made that would leave under `min_free_bytes` on the disk."""

    def __init__(self, run: RunFolder, min_free_bytes: int = 0) -> None:
        self._runs_dir, self._min_free_bytes = run.runs_dir, min_free_bytes
        self._folder = store_dir(run.runs_dir) / DRAFTS_FOLDER / run.id
        self._suffix = f".{boot_id()}"
        self.last_error: OSError | None = None  # why `hash_and_copy` left no draft

    def path(self, sha256: str) -> Path:
        return self._folder / f"{sha256}{self._suffix}"

    def made_at_s(self) -> dict[str, float]:
        """By SHA-256, the time of each."""
        found = {}
        for path in self._folder.glob(f"*{self._suffix}"):
            with suppress(FileNotFoundError):
                found[path.name.removesuffix(self._suffix)] = path.stat().st_mtime
        return found

    def discard(self, sha256: str) -> None:
        self.path(sha256).unlink(missing_ok=True)

    def discard_all(self) -> None:
        import shutil  # not in the tracker, to which its compressors would add half a MiB

        shutil.rmtree(self._folder, ignore_errors=True)

    def hash_and_copy(self, path: str | Path, on_bytes: Callable[[int], object]) -> str:
        """As `hash_file`. It leaves a draft too, unless there is no room or it cannot write one."""
        before = os.stat(path)
        copy = _Copy(self._folder / f".{os.urandom(8).hex()}", self._min_free_bytes)
        try:
            copy.begin(path, before.st_size, permissions.for_copy(path, self._runs_dir))
            sha256 = hash_file(path, on_bytes, copy.write)
            if stamp_of(os.stat(path)) != stamp_of(before):
                raise Changed(path)
            copy.keep_as(self.path(sha256))
        finally:
            copy.give_up()
            self.last_error = copy.error
        return sha256


class _Copy:
    """A file that is being written. No method raises OSError: it gives up, and does no more."""

    def __init__(self, path: Path, min_free_bytes: int) -> None:
        self._path, self._min_free_bytes = path, min_free_bytes
        self._descriptor: int | None = None
        self._left_bytes = self._unsent_bytes = 0
        self.error: OSError | None = None

    def begin(self, source: str | Path, size_bytes: int, mode: int | None) -> None:
        """Where the filesystem can share the source's blocks, that is all there is to do."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._left_bytes = size_bytes
            self._require_room()  # a clone needs it too, once its source is overwritten
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(self._path, flags, permissions.strictest([mode]))
        except OSError as error:
            self.error = error
            return
        with suppress(OSError), open(source, "rb", opener=without_waiting) as file:
            fcntl.ioctl(self._descriptor, _FICLONE, file.fileno())
            self._left_bytes = 0

    def write(self, block: memoryview) -> None:
        if self._descriptor is None or self._left_bytes <= 0:
            return
        try:
            if os.write(self._descriptor, block) < len(block):
                raise OSError(errno.ENOSPC, "no room")
            self._left_bytes -= len(block)
            self._unsent_bytes += len(block)
            if self._unsent_bytes >= _WRITE_OUT_BYTES:
                # This starts the disk's work now, and frees the pages that it has finished with.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                self._unsent_bytes = 0
                self._require_room()
        except OSError as error:
            self.error = error
            self.give_up()

    def keep_as(self, path: Path) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            try:
                os.close(descriptor)  # NFS may report a failed write only here
                os.replace(self._path, path)
            except OSError as error:
                self.error = error

    def give_up(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with suppress(OSError):
                os.close(descriptor)

    def _require_room(self) -> None:
        disk = os.statvfs(self._path.parent)
        if disk.f_bavail * disk.f_frsize - self._left_bytes - MIB < self._min_free_bytes:
            raise OSError(errno.ENOSPC, "no room")
