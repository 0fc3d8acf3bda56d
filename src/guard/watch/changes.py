"""Sleeping until one of some files changes, for a thread that would otherwise look each second."""

import math
import os
import time

from guard.watch.inotify import ChangeWatch
from guard.watch.throttle import Wakeup

_QUIET_S = 3.0  # longer than the coarsest dates of files, which may hide a second change
# Between looks at quiet files. No event tells of another machine's write, or of a missing file.
_LOOK_S, _LOOK_IF_MISSING_S = 30.0, 5.0

FileVersion = tuple[int, int, int]
_MISSING = 0, 0, 0


def file_version(path: str) -> FileVersion:
    """A file's modification time in nanoseconds, its size and its inode; zeros if it is missing."""
    try:
        found = os.stat(path)
    except OSError:
        return _MISSING
    return found.st_mtime_ns, found.st_size, found.st_ino


class Changes:
    """Paces a loop that reads some files: at an interval while they change, and else on a change.

    A user has few inotify instances, so it holds one only while the files are quiet.
    """

    def __init__(self) -> None:
        self._wakeup = Wakeup()
        self._versions: list[FileVersion] = []
        self._changed_s = self._returned_s = 0.0
        self._watch: ChangeWatch | None = None

    def wake(self) -> None:
        """End the sleep that is under way, or else the next one. Thread-safe."""
        self._wakeup.wake()

    def wait(self, paths: list[str], interval_s: float, longest_s: float = math.inf) -> None:
        """Sleep for the interval if a file was written or a folder gained one lately.

        Otherwise sleep until that happens, or for `longest_s`.
        """
        if self._have_changed(paths) or self._returned_s - self._changed_s <= _QUIET_S:
            self.close()
            self._wakeup.wait(interval_s)
        else:
            self._await_change(paths, interval_s, time.monotonic() + max(interval_s, longest_s))
        self._returned_s = time.monotonic()

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None

    def _await_change(self, paths: list[str], interval_s: float, until_s: float) -> None:
        watch = self._watch = self._watch or ChangeWatch(paths)
        look_s = _LOOK_IF_MISSING_S if _MISSING in self._versions else _LOOK_S
        if watch.descriptor < 0:
            look_s = interval_s
        while not self._have_changed(paths):
            left_s = until_s - time.monotonic()
            if self._wakeup.wait(max(0.0, min(look_s, left_s)), watch.descriptor):
                self._changed_s = time.monotonic()
                return
            if left_s <= look_s:
                return

    def _have_changed(self, paths: list[str]) -> bool:
        before, self._versions = self._versions, list(map(file_version, paths))
        if self._versions != before:
            self._changed_s = time.monotonic()
        return self._versions != before
