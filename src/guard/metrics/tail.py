"""Reading on in a file that grows, and that may be cut short or replaced."""

import os
import zlib
from collections.abc import Iterator
from io import BufferedReader

from msgspec import Struct

from guard.core.units import KIB
from guard.metrics.history import Point

LONGEST_LINE_BYTES = 256 * KIB
_CHUNK_BYTES = 32 * KIB
_MARK_BYTES = 256


class Bookmark(Struct):
    offset: int = 0
    mark: int = 0  # a checksum of the bytes just before the offset
    inode: int = 0
    rows: int = 0  # of a table, which may be written again with more columns
    first_row: int = 0  # a checksum of its values

    def holds(self, file: BufferedReader) -> bool:
        """Whether the file still has what was read from it."""
        return self.mark == _mark(file, self.offset)

    def settle(self, file: BufferedReader) -> None:
        self.mark, self.inode = _mark(file, self.offset), os.fstat(file.fileno()).st_ino


class Source:
    """One file with metrics in it."""

    def __init__(self, path: str, bookmark: Bookmark) -> None:
        self.path, self.bookmark = path, bookmark
        self.problem: str | None = None  # why some of it was left out
        self.is_gone = False
        self._version: tuple[int, int, int] | None = None

    def read(self, *, final: bool) -> Iterator[Point]:
        """The points that are new. If `final`, a last line needs no newline. Raises OSError."""
        try:
            found = os.stat(self.path)
            version = found.st_ino, found.st_size, found.st_mtime_ns
            if version == self._version and not final:
                return
            self._version, self.is_gone = version, False
            with open(self.path, "rb") as file:
                try:
                    yield from self._read(file, final)
                finally:
                    self.bookmark.settle(file)
        except (FileNotFoundError, NotADirectoryError):
            self.is_gone = True

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        raise NotImplementedError


def modified_s(file: BufferedReader) -> float:
    return os.fstat(file.fileno()).st_mtime


def size_bytes(file: BufferedReader) -> int:
    return os.fstat(file.fileno()).st_size


def blocks(file: BufferedReader, bookmark: Bookmark, *, final: bool) -> Iterator[bytes]:
    """Runs of whole lines, up to the file's present end. An overlong line comes in pieces."""
    end = size_bytes(file)
    held = b""
    while (start := bookmark.offset + len(held)) < end:
        if not (chunk := os.pread(file.fileno(), min(_CHUNK_BYTES, end - start), start)):
            return
        held += chunk
        cut = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        if len(held) - cut > LONGEST_LINE_BYTES or (final and start + len(chunk) == end):
            cut = len(held)
        if cut:
            bookmark.offset += cut
            yield held[:cut]
            held = held[cut:]


def lines(file: BufferedReader, bookmark: Bookmark, *, final: bool) -> Iterator[str]:
    """The lines that are not blank, with the bookmark at the end of each in turn."""
    for block in blocks(file, bookmark, final=final):
        bookmark.offset -= len(block)
        for line in block.splitlines(keepends=True):
            bookmark.offset += len(line)
            if text := line.decode("utf-8-sig", errors="replace").strip("\r\n "):
                yield text


def _mark(file: BufferedReader, offset: int) -> int:
    length = min(offset, _MARK_BYTES)
    return zlib.crc32(os.pread(file.fileno(), length, offset - length))
