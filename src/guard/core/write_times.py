"""When the newest parts of a log were written, kept in a small file beside it.

The log is read a second or more later, and a printed loss has to be placed before or after a save.
The file is a ring of (the log's size, the time) records. The keeper imports this module.
"""

import os
import struct
import time
from contextlib import suppress

_RECORD = struct.Struct("<Qd")
_RECORDS = 1024
_RESOLUTION_S = 0.02  # writes as close as this share a record, so the ring covers 20 s or more


class WriteTimes:
    """The writer. It never raises: with no record, a reader goes by the log's own date."""

    def __init__(self, log_path: str) -> None:
        self._count, self._next_record_s = 0, 0.0
        self._descriptor: int | None = None
        with suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            self._descriptor = os.open(_path(log_path), flags, 0o666)

    def note(self, size_bytes: int) -> None:
        """Record that the log has just reached this size."""
        if (now_s := time.monotonic()) >= self._next_record_s:
            self._count, self._next_record_s = self._count + 1, now_s + _RESOLUTION_S
        if self._descriptor is not None:
            with suppress(OSError):
                offset = self._count % _RECORDS * _RECORD.size
                os.pwrite(self._descriptor, _RECORD.pack(size_bytes, time.time()), offset)

    def clear(self) -> None:
        """Forget the records, before the log starts again."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)


def read(log_path: str) -> list[tuple[int, float]]:
    """Sizes that the log has had, each with a time by which it had it, the smallest first."""
    try:
        with open(_path(log_path), "rb") as file:
            data = file.read(_RECORDS * _RECORD.size)
    except OSError:
        return []
    whole = data[: len(data) - len(data) % _RECORD.size]
    return sorted(record for record in _RECORD.iter_unpack(whole) if record[0])


def _path(log_path: str) -> str:
    folder, name = os.path.split(log_path)
    return os.path.join(folder, f".{name}.times")
