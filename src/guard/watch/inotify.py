"""File events, as hints of where to look.

This uses watchdog's inotify binding and not its Observer, which costs a thread that polls for
each folder. Events wait in the kernel, which merges repeats, until the tracker asks for them.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from watchdog.observers.inotify_c import InotifyConstants as In
from watchdog.observers.inotify_c import (
    WatchDescriptor,
    inotify_add_watch,
    inotify_init,
    inotify_rm_watch,
)

from guard.core.paths import within

Kind = Literal["created", "written", "arrived", "left", "deleted", "touched", "lost"]

_KINDS: dict[int, Kind] = {
    In.IN_CREATE: "created",
    In.IN_CLOSE_WRITE: "written",
    In.IN_MOVED_TO: "arrived",
    In.IN_MOVED_FROM: "left",
    In.IN_MOVE_SELF: "left",
    In.IN_DELETE: "deleted",
    In.IN_DELETE_SELF: "deleted",
    In.IN_MODIFY: "touched",
}
# Hearing of every write to a 2 GiB file costs a second of CPU, so a file tells of its first only.
_FOLDER_MASK = (sum(_KINDS) - In.IN_MODIFY) | In.IN_ONLYDIR
_FILE_MASK = In.IN_MODIFY | In.IN_ONESHOT
_HEADER = struct.Struct("iIII")

# All of a user's programs share an allowance of watches, which can be as low as 8,192.
_STANDING_WATCHES = 512
_RECENT_WATCHES = 128


class FileEvent(NamedTuple):
    kind: Kind
    path: str
    is_folder: bool


class FileEvents:
    def __init__(self, on_blind: Callable[[], None]) -> None:
        """`on_blind` is called when the system has no watch to give."""
        self._on_blind = on_blind
        self._paths: dict[WatchDescriptor, str] = {}
        self._standing: dict[str, WatchDescriptor] = {}
        self._recent: dict[str, WatchDescriptor] = {}  # the longest unused first
        self.descriptor = inotify_init()
        if self.descriptor >= 0:
            os.set_blocking(self.descriptor, False)
            os.set_inheritable(self.descriptor, False)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def watch(self, folder: str, *, always: bool = False) -> bool:
        """Watch a folder for as long as it exists, if there is room."""
        if folder not in self._standing and (always or len(self._standing) < _STANDING_WATCHES):
            self._recent.pop(folder, None)
            self._add(folder, _FOLDER_MASK, self._standing)
        return folder in self._standing

    def watch_awhile(self, path: str, *, is_folder: bool = True) -> None:
        """Watch a folder, or for the next write to a file, until newer ones push it out."""
        if path not in self._standing:
            self._add(path, _FOLDER_MASK if is_folder else _FILE_MASK, self._recent)
            if len(self._recent) > _RECENT_WATCHES:
                self._drop(next(iter(self._recent)))

    def read(self) -> Iterator[FileEvent]:
        """What has happened since the last call, or the first megabytes of it."""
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

    def _event(self, watch: WatchDescriptor, mask: int, name: str) -> FileEvent | None:
        if mask & In.IN_Q_OVERFLOW:
            for path in [*self._standing, *self._recent]:  # any of them may have moved unheard
                self._drop(path)
            return FileEvent("lost", "", False)
        if (watched := self._paths.get(watch)) is None:
            return None
        if mask & In.IN_IGNORED:
            self._drop(watched)
        if (kind := _KINDS.get(mask & ~In.IN_ISDIR)) is None:
            return None
        path = os.path.join(watched, name) if name else watched
        is_folder = bool(mask & (In.IN_ISDIR | In.IN_MOVE_SELF | In.IN_DELETE_SELF))
        if is_folder and kind == "left":
            for moved in [p for p in self._paths.values() if within(p, path)]:
                self._drop(moved)
        elif is_folder and kind == "deleted":
            self._drop(path)
        elif watched in self._recent:
            self._recent[watched] = self._recent.pop(watched)
        return FileEvent(kind, path, is_folder)

    def _add(self, path: str, mask: int, pool: dict[str, WatchDescriptor]) -> None:
        watch = inotify_add_watch(self.descriptor, os.fsencode(path), mask)
        if watch < 0:
            if self.descriptor < 0 or ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
                self._on_blind()
            return
        if pool.get(path, watch) != watch:  # another file has taken the name
            self._drop(path)
        with suppress(KeyError):  # or this one had another
            self._forget(self._paths[watch])
        self._paths[watch], pool[path] = path, watch

    def _drop(self, path: str) -> None:
        if (watch := self._forget(path)) is not None:
            inotify_rm_watch(self.descriptor, watch)

    def _forget(self, path: str) -> WatchDescriptor | None:
        watch = self._standing.pop(path, None) or self._recent.pop(path, None)
        if watch is not None:
            del self._paths[watch]
        return watch
