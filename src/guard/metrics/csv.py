"""CSV logs, as Lightning, Keras, Ultralytics and people's own loops write them."""

import csv
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader
from itertools import islice
from typing import NamedTuple

from guard.core.units import KIB
from guard.metrics import names
from guard.metrics.history import Point, make_point, number
from guard.metrics.tail import Bookmark, Source, lines, modified_s, size_bytes

_MAX_TITLE_LINES = 8
_MAX_HEADER_BYTES = 64 * KIB
_LOG_NAME = re.compile(r"(metric|result|log|history|progress|stats|loss|summary)[^/]*$", re.I)
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d.\s]*,\d+([eE][-+]?\d+)?")


class _Header(NamedTuple):
    columns: list[str]
    delimiter: str
    end: int


class CsvLog(Source):
    """A CSV log. It may hold rows of earlier attempts; this attempt's begin at `first_step`."""

    def __init__(self, path: str, bookmark: Bookmark, first_step: int) -> None:
        super().__init__(path, bookmark)
        self._first_step = first_step
        self._columns: list[str] | None = None

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if (header := _header(file, self.path)) is None:
            return
        bookmark, written_s = self.bookmark, modified_s(file)
        known_rows = known_bytes = 0
        if not (
            bookmark.rows
            and bookmark.is_valid_for(file)
            and self._columns in (None, header.columns)
        ):
            # The file was rewritten. Lightning does that for each new column, keeping its rows.
            known_rows = bookmark.rows
            if (
                not known_rows
                and bookmark.is_valid_for(file)
                and size_bytes(file) > bookmark.offset
            ):
                known_bytes = bookmark.offset
            bookmark.offset, bookmark.rows = header.end, 0
        self._columns = header.columns
        for line in lines(file, bookmark, final=final):
            if not (point := self._point(header, line, written_s)).values:
                continue
            bookmark.rows += 1
            if bookmark.rows == 1:
                first_row = zlib.crc32(ascii((point.step, sorted(point.values.items()))).encode())
                if first_row != bookmark.first_row:  # another table, not a rewrite of the same
                    known_rows = 0
                bookmark.first_row = first_row
            is_from_earlier_attempt = point.step is not None and point.step < self._first_step
            if (
                bookmark.rows > known_rows
                and bookmark.offset > known_bytes
                and not is_from_earlier_attempt
            ):
                yield point
        if bookmark.rows < known_rows:  # caught in the middle of a rewrite
            bookmark.rows, self._columns = known_rows, []

    def _point(self, header: _Header, line: str, written_s: float) -> Point:
        cells = _cells(line, header.delimiter)
        if any(cells[len(header.columns) :]):
            self.problem = "a row has more cells than the header has names. Such rows are skipped"
            cells = []
        cells = [cell.removesuffix("%") for cell in cells]
        if with_comma := next(filter(_DECIMAL_COMMA.fullmatch, cells), None):
            if header.delimiter == ";":  # as a spreadsheet writes 1.000,5
                cells = [re.sub(r"[.\s]", "", cell).replace(",", ".") for cell in cells]
            else:
                self.problem = f"{with_comma} is skipped: write numbers with a point, and no commas"
        return make_point(zip(header.columns, cells, strict=False), "csv", written_s)


def is_log(path: str) -> bool:
    """Whether a CSV file is a log of training, rather than data or predictions."""
    with open(path, "rb") as file:
        return _header(file, path) is not None


def _header(file: BufferedReader, path: str) -> _Header | None:
    """The header, which may follow a few title lines; None if the file is no training log."""
    bookmark = Bookmark()
    for line in islice(lines(file, bookmark, final=False), _MAX_TITLE_LINES):
        if bookmark.offset > _MAX_HEADER_BYTES:
            break
        delimiter = max(",;\t|", key=line.count)
        columns = _cells(line.lstrip("#"), delimiter)
        if any(number(column) is not None for column in columns):
            continue
        has_counter = any(names.is_step(name) or names.is_epoch(name) for name in columns)
        hints = has_counter + any(map(names.is_result, columns)) + bool(_LOG_NAME.search(path))
        if hints > 1 and (has_counter or any(map(names.is_loss, columns))) and any(columns[1:]):
            return _Header(columns, delimiter, bookmark.offset)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
