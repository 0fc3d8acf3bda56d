"""Reading a small file of /proc or /sys again and again, with one system call each time."""

import os
import weakref
from pathlib import Path

from guard.core.units import KIB


class PolledFile:
    """The file stays open between reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def read(self) -> bytes:
        """The contents, after a newline so that the first line begins as the others do."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        return b"\n" + os.pread(self._descriptor, 16 * KIB, 0)
