"""Metrics in what the script prints. printed.py reads each line; this reads the log, and boxes."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader

from msgspec import Struct

from guard.core import write_times
from guard.core.text import without_escapes
from guard.core.units import KIB, MIB
from guard.metrics import names
from guard.metrics.history import Point, make_point
from guard.metrics.printed import Fields, metrics_in
from guard.metrics.tail import Bookmark, Source, blocks, modified_s, size_bytes

_MAX_BYTES_PER_READ = 512 * KIB
_MAX_BYTES_FINAL_READ = 2 * MIB
_SAMPLE_BYTES = 32 * KIB  # past those limits, only this much of the newest output is read
_MAX_LINE_LENGTH = 4000
_MAX_REMEMBERED = 1000
_NEIGHBOURS = 4  # lines on each side

_BREAKS = re.compile(r"[\r\n\x08]+")
_BOX_ROW = re.compile(r"\| ( *+)(\S++) *+\| (\S*+) *+\|\s*")
_TRAINING_SUMMARY = "***** train metrics *****"  # Hugging Face's, which repeats the run's means


class Context(Struct):
    """What earlier lines mean for later ones."""

    printed: set[str] = set()  # the names of results
    box: Fields = []  # the rows of a box that is still open
    section: str = ""  # in that box
    in_summary: bool = False


class Stdout(Source):
    """The run's output.log, which is rotated to output.log.1 when full, even in mid-line."""

    def __init__(self, path: str, bookmark: Bookmark) -> None:
        super().__init__(path, bookmark)
        self._context = Context()

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        partial_line = b""
        if not self._is_bookmarked(file):
            with suppress(FileNotFoundError), open(f"{self.path}.1", "rb") as older:
                if not self._is_bookmarked(older):
                    self.bookmark.offset = 0
                yield from self._read_from_bookmark(older, b"", final=False)
                partial_line = os.pread(older.fileno(), _MAX_LINE_LENGTH, self.bookmark.offset)
            self.bookmark.offset = 0
        yield from self._read_from_bookmark(file, partial_line, final=final)

    def _is_bookmarked(self, file: BufferedReader) -> bool:
        return self.bookmark.inode == os.fstat(file.fileno()).st_ino and self.bookmark.is_valid_for(
            file
        )

    def _read_from_bookmark(
        self, file: BufferedReader, partial_line: bytes, *, final: bool
    ) -> Iterator[Point]:
        max_bytes = _MAX_BYTES_FINAL_READ if final else _MAX_BYTES_PER_READ
        if flooded := size_bytes(file) - self.bookmark.offset > max_bytes:
            start = file.seek(-_SAMPLE_BYTES, os.SEEK_END)
            cut_line = b"".join(file.read(_MAX_LINE_LENGTH).splitlines()[:1])
            self.bookmark.offset, partial_line = start + len(cut_line), b""
        times = write_times.read(file.name)
        for block in blocks(file, self.bookmark, final=final):
            pieces = _dated(partial_line + block, self.bookmark.offset, times, modified_s(file))
            for piece, time_s in pieces:
                for point in parse(piece.decode(errors="replace"), time_s, self._context):
                    if flooded:
                        self.problem = (
                            "it grows too fast to read all of it, so some printed metrics are left "
                            "out. To keep each one, append it to $GUARD_METRICS_FILE"
                        )
                    yield point
            partial_line = b""


def _dated(
    block: bytes, end: int, times: list[tuple[int, float]], latest_s: float
) -> Iterator[tuple[bytes, float]]:
    """The lines of a block that ends at offset `end`, in pieces with the time of their writing."""
    start, done = end - len(block), 0
    for size, time_s in times:
        if size >= end:
            latest_s = time_s
            break
        if size > start:
            # A line is as old as its last character: a bar's break comes only with its next state.
            cut = max(block.rfind(mark, done, size - start + 1) for mark in (b"\n", b"\r")) + 1
            if cut:
                yield block[done:cut], time_s
                done = cut
    yield block[done:], latest_s


def parse(text: str, time_s: float, context: Context | None = None) -> Iterator[Point]:
    """The points in lines that were printed together."""
    context = context or Context()
    lines = _BREAKS.split(without_escapes(text).lower())
    for index, line in enumerate(lines):
        if not 0 < len(line) <= _MAX_LINE_LENGTH:
            continue
        context.in_summary = _TRAINING_SUMMARY in line or (context.in_summary and " = " in line)
        fields: Fields = []
        if row := _BOX_ROW.fullmatch(line):
            _add_to_box(context, row)
        elif context.box and line.startswith("---"):
            fields = _close_box(context)
        elif names.HINT.search(line) and not context.in_summary:
            before = lines[max(0, index - _NEIGHBOURS) : index]
            after = lines[index + 1 : index + 1 + _NEIGHBOURS]
            fields = metrics_in(line, before + after, context.printed)
        if fields and (point := make_point(fields, "output", time_s)).values:
            yield point
    if len(context.printed) + len(context.box) > _MAX_REMEMBERED:
        context.printed, context.box = set(), []


def _add_to_box(context: Context, row: re.Match[str]) -> None:
    """Take a row of a table of names and values, as stable-baselines3 prints."""
    indent, name, value = row.groups()
    if name.endswith("/") and not value:
        context.section = name
    else:
        context.box.append((context.section + name if indent else name, value))


def _close_box(context: Context) -> Fields:
    """The box's metrics; none unless it has a step or an epoch, and a result."""
    rows, context.box, context.section = context.box, [], ""
    has_counter = any(names.is_step(name) or names.is_epoch(name) for name, _ in rows)
    if not (has_counter and any(names.is_result(name) for name, _ in rows)):
        return []
    return [(name, value) for name, value in rows if not names.is_setting(name)]
