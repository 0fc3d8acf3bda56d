"""File events from inotify, which guard takes as hints of where to look.

It calls libc itself, so that events wait in the kernel, which merges repeats, until they are read.
The watchdog package would take a thread for each folder, and about 2 MiB.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from guard.core.paths import within

_libc = ctypes.CDLL(None, use_errno=True)

# From <sys/inotify.h>.
_IN_MODIFY, _IN_CLOSE_WRITE, _IN_MOVED_FROM, _IN_MOVED_TO = 0x2, 0x8, 0x40, 0x80
_IN_CREATE, _IN_DELETE, _IN_DELETE_SELF, _IN_MOVE_SELF = 0x100, 0x200, 0x400, 0x800
_IN_ATTRIB, _IN_Q_OVERFLOW, _IN_IGNORED = 0x4, 0x4000, 0x8000
_IN_ONLYDIR, _IN_ISDIR, _IN_ONESHOT = 0x1000000, 0x40000000, 0x80000000

# "arrived" and "left" are the two ends of a rename. "lost" means that the kernel dropped events.
EventKind = Literal["created", "written", "arrived", "left", "deleted", "touched", "lost"]

_KINDS: dict[int, EventKind] = {
    _IN_CREATE: "created",
    _IN_CLOSE_WRITE: "written",
    _IN_MOVED_TO: "arrived",
    _IN_MOVED_FROM: "left",
    _IN_MOVE_SELF: "left",
    _IN_DELETE: "deleted",
    _IN_DELETE_SELF: "deleted",
    _IN_MODIFY: "touched",
}
# An event for every write to a 2 GiB file costs a second of CPU, so only the first is reported.
_FOLDER_MASK = (sum(_KINDS) - _IN_MODIFY) | _IN_ONLYDIR
_FILE_MASK = _IN_MODIFY | _IN_ONESHOT
_HEADER = struct.Struct("iIII")

# All of a user's programs share one limit on watches, which can be as low as 8,192.
_MAX_PERMANENT_WATCHES = 512
_MAX_TEMPORARY_WATCHES = 128


class FileEvent(NamedTuple):
    kind: EventKind
    path: str
    is_folder: bool


def new_instance() -> int:
    """The descriptor of a new inotify instance, or -1 with the cause in `ctypes.get_errno()`."""
    return int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


class ChangeWatch:
    """Its `descriptor` becomes readable when a file changes or a folder gains one.

    That is -1 if they cannot all be watched. Those that are missing are left out.
    """

    def __init__(self, paths: list[str]) -> None:
        self.descriptor = new_instance() if len(paths) <= _MAX_TEMPORARY_WATCHES else -1
        if self.descriptor >= 0 and not all(map(self._add, paths)):
            self.close()

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1

    def _add(self, path: str) -> bool:
        mask = _IN_CREATE if os.path.isdir(path) else _IN_MODIFY | _IN_ATTRIB | _IN_MOVE_SELF
        is_watched = _libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask) >= 0
        return is_watched or ctypes.get_errno() == errno.ENOENT


class FileEvents:
    """One inotify instance, with a bounded number of permanent and of temporary watches."""

    def __init__(self, on_exhausted: Callable[[], None]) -> None:
        """`on_exhausted` is called whenever the system has no more watches or instances."""
        self._on_exhausted = on_exhausted
        self._paths: dict[int, str] = {}
        self._permanent: dict[str, int] = {}
        self._temporary: dict[str, int] = {}  # least recently used first
        self.descriptor = new_instance()

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def watch(self, folder: str, *, always: bool = False) -> bool:
        """Watch a folder while it exists, if there is room or `always`. True if it is watched."""
        if folder not in self._permanent and (
            always or len(self._permanent) < _MAX_PERMANENT_WATCHES
        ):
            self._temporary.pop(folder, None)
            self._add(folder, _FOLDER_MASK, self._permanent)
        return folder in self._permanent

    def watch_temporarily(self, path: str, *, is_folder: bool = True) -> None:
        """Watch a folder, or for the next write to a file, until newer watches evict it."""
        if path not in self._permanent:
            self._add(path, _FOLDER_MASK if is_folder else _FILE_MASK, self._temporary)
            if len(self._temporary) > _MAX_TEMPORARY_WATCHES:
                self._drop(next(iter(self._temporary)))

    def read(self) -> Iterator[FileEvent]:
        """The events since the last call, up to 2 MiB of them. Does not block."""
        for _ in range(32 if self.descriptor >= 0 else 0):
            try:
                data = os.read(self.descriptor, 65536)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                watch, mask, _, length = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + length
                name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                if event := self._event(watch, mask, name):
                    yield event

    def _event(self, watch: int, mask: int, name: str) -> FileEvent | None:
        if mask & _IN_Q_OVERFLOW:
            for path in [*self._permanent, *self._temporary]:  # any may have moved unnoticed
                self._drop(path)
            return FileEvent("lost", "", False)
        if (watched := self._paths.get(watch)) is None:
            return None
        if mask & _IN_IGNORED:
            self._drop(watched)
        if (kind := _KINDS.get(mask & ~_IN_ISDIR)) is None:
            return None
        path = os.path.join(watched, name) if name else watched
        is_folder = bool(mask & (_IN_ISDIR | _IN_MOVE_SELF | _IN_DELETE_SELF))
        if is_folder and kind == "left":
            for moved in [p for p in self._paths.values() if within(p, path)]:
                self._drop(moved)
        elif is_folder and kind == "deleted":
            self._drop(path)
        elif watched in self._temporary:
            self._temporary[watched] = self._temporary.pop(watched)
        return FileEvent(kind, path, is_folder)

    def _add(self, path: str, mask: int, pool: dict[str, int]) -> None:
        watch = _libc.inotify_add_watch(self.descriptor, os.fsencode(path), ctypes.c_uint32(mask))
        if watch < 0:
            if self.descriptor < 0 or ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
                self._on_exhausted()
            return
        if pool.get(path, watch) != watch:  # another file has taken the name
            self._drop(path)
        with suppress(KeyError):  # or this file was watched under another name
            self._forget(self._paths[watch])
        self._paths[watch], pool[path] = path, watch

    def _drop(self, path: str) -> None:
        if (watch := self._forget(path)) is not None:
            _libc.inotify_rm_watch(self.descriptor, watch)

    def _forget(self, path: str) -> int | None:
        watch = self._permanent.pop(path, None) or self._temporary.pop(path, None)
        if watch is not None:
            del self._paths[watch]
        return watch
