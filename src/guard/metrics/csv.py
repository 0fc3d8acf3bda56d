"""CSV logs, as Lightning, Keras, Ultralytics and people's own loops write them.

A log may be appended to, with or without a header, begun again, or written again whole with the
rows that it had. Each row is read once, and those from before the attempt are not read.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import islice, takewhile

from guard.core.birth import birth_ns
from guard.core.units import KIB
from guard.metrics import names
from guard.metrics.csv_rows import Header, first_header, header_in, row_in
from guard.metrics.history import Point
from guard.metrics.tail import Bookmark, Source, lines, modified_s, size_bytes

_MAX_COUNTED_BYTES = 256 * KIB  # of an old table. A larger one is not written again for each row


class CsvLog(Source):
    """A CSV log, in an attempt that began at `since_s` and resumed from `resumed_step`, or 0."""

    def __init__(self, path: str, bookmark: Bookmark, resumed_step: int, since_s: float) -> None:
        super().__init__(path, bookmark)
        self._resumed_step, self._since_s = resumed_step, since_s
        self._first_header: Header | None = None
        self._header: Header | None = None  # in force at the bookmark; None until that is known

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        bookmark, top = self.bookmark, first_header(file, self.path)
        self.may_begin_earlier = False
        if not (top and bookmark.is_valid_for(file) and self._first_header in (None, top[0])):
            bookmark.offset, self._header = 0, None
        if top is None:
            return
        self._first_header = top[0]
        if self._header is None:
            if not self._find_place(file, final):
                return
            self._header = self._header_at_bookmark(file) or top[0]
            bookmark.offset, bookmark.is_old = max(bookmark.offset, top[1]), False
            bookmark.is_placed = True
        written_s = modified_s(file)
        with _counting_rows(bookmark) as count:
            for line in lines(file, bookmark, final=final):
                if header := header_in(line, self.path):
                    self._header = header
                    continue
                point, problem = row_in(line, self._header, written_s)
                self.problem = problem or self.problem
                if point.values:
                    count(point)
                    yield point

    def _find_place(self, file: BufferedReader, final: bool) -> bool:
        """Put the bookmark before the first row that is new. False if it is too soon to tell."""
        bookmark = self.bookmark
        if bookmark.offset:
            if bookmark.is_old:
                _count_old_rows(file, self.path, bookmark)
            if not bookmark.is_old or size_bytes(file) > bookmark.offset:
                return True
            if not final:
                return False  # a script may have touched it, to append later
            bookmark.offset = bookmark.rows = 0  # a rerun wrote the very same table
        known = self._known_rows(file) if bookmark.rows else self._earlier_rows(file)
        if known is None:
            return False
        bookmark.rows = 0
        with _counting_rows(bookmark) as count:
            for point, end in islice(_rows(file, self.path), known):
                count(point)
                bookmark.offset = end
        return True

    def _known_rows(self, file: BufferedReader) -> int | None:
        """How many rows a table that was written again has kept; None in the middle of that.

        Lightning and stable-baselines3 write it again for each new column, and pandas for each row.
        """
        bookmark, kept = self.bookmark, Bookmark()
        with _counting_rows(kept) as count:
            for point, _ in islice(_rows(file, self.path), bookmark.rows):
                count(point)
        if kept.rows and kept.first_row != bookmark.first_row:
            return 0
        if kept.rows < bookmark.rows:
            return 0 if bookmark.is_old and kept.rows else None
        return 0 if bookmark.is_old and kept.last_row != bookmark.last_row else kept.rows

    def _earlier_rows(self, file: BufferedReader) -> int:
        """How many rows of a table that is read for the first time are from before the attempt."""
        if self._resumed_step:  # the script may have written its restored history again
            for index, (point, _) in enumerate(_rows(file, self.path)):
                if point.step is None or point.step >= self._resumed_step:
                    if index:
                        return index
                    break
        made_ns = birth_ns(file.fileno())
        if self.bookmark.is_placed or made_ns is None or made_ns / 1e9 >= self._since_s:
            return 0
        self.may_begin_earlier = True
        self.problem = (
            "it is an old file that changed before guard found it, so which rows are new is a "
            "guess. To have it found in time, name its folder with --watch"
        )
        return _rows_before_last_restart(_rows(file, self.path))

    def _header_at_bookmark(self, file: BufferedReader) -> Header | None:
        header, place = None, Bookmark()
        for line in lines(file, place, final=False):
            if place.offset > self.bookmark.offset:
                break
            header = header_in(line, self.path) or header
        return header


def is_log(path: str) -> bool:
    """Whether a CSV file is a log of training, rather than data or predictions. Raises OSError."""
    with open(path, "rb") as file:
        return first_header(file, path) is not None


def old_table_bookmark(path: str) -> Bookmark:
    """The end of a table that the attempt has not written to yet. Raises OSError."""
    with open(path, "rb") as file:
        bookmark = Bookmark(size_bytes(file), is_old=True, is_placed=True)
        bookmark.update_checksum(file)
        _count_old_rows(file, path, bookmark)
    return bookmark


def note_if_emptied(path: str, bookmark: Bookmark) -> None:
    """If an old table is now empty, then whatever it gains is new, even if it is the same."""
    with suppress(OSError), open(path, "rb") as file:
        if bookmark.is_old and not bookmark.is_valid_for(file):
            bookmark.offset = bookmark.mark = bookmark.rows = 0


def _rows(file: BufferedReader, path: str) -> Iterator[tuple[Point, int]]:
    """Each row that has values, from the top, with the offset of its end."""
    if (top := first_header(file, path)) is None:
        return
    header, place = top[0], Bookmark(top[1])
    for line in lines(file, place, final=False):
        if later_header := header_in(line, path):
            header = later_header
        elif (point := row_in(line, header, 0.0)[0]).values:
            yield point, place.offset


def _count_old_rows(file: BufferedReader, path: str, bookmark: Bookmark) -> None:
    if not bookmark.rows and bookmark.offset <= _MAX_COUNTED_BYTES:
        with _counting_rows(bookmark) as count:
            for point, _ in takewhile(lambda row: row[1] <= bookmark.offset, _rows(file, path)):
                count(point)


@contextmanager
def _counting_rows(bookmark: Bookmark) -> Iterator[Callable[[Point], None]]:
    """Yield a function that adds a row to the bookmark. `last_row` is costly, so is set at exit."""
    last: Point | None = None

    def count(row: Point) -> None:
        nonlocal last
        if not bookmark.rows:
            bookmark.first_row = _checksum(row)
        bookmark.rows, last = bookmark.rows + 1, row

    try:
        yield count
    finally:
        if last:
            bookmark.last_row = _checksum(last)


def _checksum(row: Point) -> int:
    """It is the same whatever the columns' order or format."""
    values = sorted((name, f"{value:.6g}") for name, value in row.values.items())
    return zlib.crc32(ascii((row.step, values)).encode())


def _rows_before_last_restart(rows: Iterator[tuple[Point, int]]) -> int:
    """How many rows precede the last place at which the step and epoch are back at their start."""
    count, first, previous = 0, None, None
    for index, (point, _) in enumerate(rows):
        counters = point.step, [v for name, v in point.values.items() if names.is_epoch(name)]
        first = first or counters
        if counters == first != previous:
            count = index
        previous = counters
    return count
