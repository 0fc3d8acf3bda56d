"""Incremental reading of a file that grows, and that may be truncated or replaced."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BufferedReader

from msgspec import Struct

from guard.core.units import KIB
from guard.metrics.history import Point
from guard.runs.old_tables import MARK_BYTES

MAX_LINE_BYTES = 256 * KIB
_CHUNK_BYTES = 32 * KIB


class Bookmark(Struct):
    """How far a file has been read. It is saved to disk, with these field names."""

    offset: int = 0
    mark: int = 0  # a checksum of the bytes just before the offset
    inode: int = 0
    rows: int = 0  # read from a table, which may be written again with more columns
    first_row: int = 0  # a checksum of the values in that table's first row
    last_row: int = 0  # and in the last that was read
    is_old: bool = False  # it marks what the table held before the attempt
    is_placed: bool = False  # the table was seen in time to tell which rows are the attempt's

    def is_valid_for(self, file: BufferedReader) -> bool:
        """Whether the file still has what was read from it."""
        return self.offset <= size_bytes(file) and self.mark == _checksum_before(file, self.offset)

    def update_checksum(self, file: BufferedReader) -> None:
        self.mark, self.inode = _checksum_before(file, self.offset), os.fstat(file.fileno()).st_ino


class Source(ABC):
    """A file with metrics in it. Each format is a subclass."""

    def __init__(self, path: str, bookmark: Bookmark) -> None:
        self.path, self.bookmark = path, bookmark
        self.problem: str | None = None  # why some of it was left out
        self.is_gone = False
        self.size_bytes = 0  # when it was last read
        self.may_begin_earlier = False  # the last read may have begun with another run's points
        self._version: tuple[int, int, int] | None = None

    def read(self, *, final: bool) -> Iterator[Point]:
        """The points that are new. If `final`, a last line needs no newline. Raises OSError."""
        try:
            found = os.stat(self.path)
            version = found.st_ino, found.st_size, found.st_mtime_ns
            if version == self._version and not final:
                return
            self._version, self.is_gone, self.size_bytes = version, False, found.st_size
            with open(self.path, "rb") as file:
                try:
                    yield from self._read(file, final)
                finally:
                    self.bookmark.update_checksum(file)
        except (FileNotFoundError, NotADirectoryError):
            self.is_gone = True

    @abstractmethod
    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        """The points after the bookmark, which it moves on."""


def modified_s(file: BufferedReader) -> float:
    return os.fstat(file.fileno()).st_mtime


def size_bytes(file: BufferedReader) -> int:
    return os.fstat(file.fileno()).st_size


def blocks(file: BufferedReader, bookmark: Bookmark, *, final: bool) -> Iterator[bytes]:
    """Chunks of whole lines, from the bookmark to the file's end. A huge line comes in pieces."""
    end = size_bytes(file)
    buffered = b""
    while (start := bookmark.offset + len(buffered)) < end:
        if not (chunk := os.pread(file.fileno(), min(_CHUNK_BYTES, end - start), start)):
            return
        buffered += chunk
        cut = max(buffered.rfind(b"\n"), buffered.rfind(b"\r")) + 1
        if len(buffered) - cut > MAX_LINE_BYTES or (final and start + len(chunk) == end):
            cut = len(buffered)
        if cut:
            bookmark.offset += cut
            yield buffered[:cut]
            buffered = buffered[cut:]


def lines(file: BufferedReader, bookmark: Bookmark, *, final: bool) -> Iterator[str]:
    """The lines that are not blank. The bookmark advances to the end of each as it is yielded."""
    for block in blocks(file, bookmark, final=final):
        bookmark.offset -= len(block)
        for line in block.splitlines(keepends=True):
            bookmark.offset += len(line)
            if text := line.decode(errors="replace").strip("\r\n \ufeff"):
                yield text


def _checksum_before(file: BufferedReader, offset: int) -> int:
    length = min(offset, MARK_BYTES)
    return zlib.crc32(os.pread(file.fileno(), length, offset - length))
