"""Reads the last lines of a run's files, which after a week are too long to read whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import TypeVar

from guard.core import jsonio
from guard.core.text import without_escapes
from guard.core.units import KIB
from guard.runs.run import RunFolder

T = TypeVar("T")

_OUTPUT_BYTES, _LONGEST_SECRET = 64 * KIB, 16 * KIB
_CHUNK_BYTES, _COMPARED_BYTES = 512 * KIB, 256


def last_records(path: Path, kind: type[T], size_bytes: int) -> list[T]:
    """The whole records in the last `size_bytes` of a JSON Lines file, which need not exist."""
    records = []
    for line in _tail(path, size_bytes).split(b"\n")[:-1]:
        with suppress(ValueError):  # such as the first, whose start was cut off
            records.append(jsonio.decode(line, kind))
    return records


def last_output(run: RunFolder, count: int, redact: Callable[[str], str] = str) -> list[str]:
    """The last lines that the script printed, without colours, and a progress bar as it ended.

    `redact` is also given the text before them, since a secret is known only when it is whole.
    """
    size_bytes = _OUTPUT_BYTES + _LONGEST_SECRET
    data = _tail(run.log_file, size_bytes)
    data = _tail(run.older_log_file, size_bytes - len(data)) + data
    text = redact(without_escapes(data.decode(errors="replace")))
    if len(data) == size_bytes:
        text = text[min(_LONGEST_SECRET, len(text) // 2) :]
    lines = text.rstrip().split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines[-count:]]


class GrowingFile:
    """A file of lines that a run appends to, and now and then replaces. Each is read once."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._offset, self._end = path, 0, 0, b""

    def new_lines(self, on_replaced: Callable[[], None]) -> Iterator[bytes]:
        """Yield the whole lines since the last call, many at once.

        If it is no longer the same file, `on_replaced` is called, and all its lines are new.
        """
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return
        try:
            if S_ISREG((status := os.fstat(descriptor)).st_mode):
                end = os.pread(descriptor, len(self._end), self._offset - len(self._end))
                if self._offset and (status.st_ino, end) != (self._inode, self._end):
                    self._offset, self._end = 0, b""
                    on_replaced()
                self._inode = status.st_ino
                yield from self._read(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def _read(self, descriptor: int, size_bytes: int) -> Iterator[bytes]:
        while self._offset < size_bytes:
            data = os.pread(descriptor, _CHUNK_BYTES, self._offset)
            lines = data[: data.rfind(b"\n") + 1]
            if not lines and len(data) < _CHUNK_BYTES:
                return  # the last line is still being written
            lines = lines or data  # no record is so long, but a crash can leave a stretch of NULs
            self._offset, self._end = self._offset + len(lines), lines[-_COMPARED_BYTES:]
            yield lines


def _tail(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size_bytes))
            return file.read(size_bytes)
    except OSError:
        return b""
