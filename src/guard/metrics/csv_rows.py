"""Reading a CSV log's lines: which are headers, and the metrics in a row."""

import csv
import re
from io import BufferedReader
from itertools import islice
from typing import NamedTuple

from guard.core.units import KIB
from guard.metrics import names
from guard.metrics.history import Point, make_point, number
from guard.metrics.tail import Bookmark, lines

_MAX_TITLE_LINES = 8
_MAX_HEADER_BYTES = 64 * KIB
_LOG_NAME = re.compile(r"(metric|result|log|history|progress|stats|loss|summary)[^/]*$", re.I)
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d.\s]*,\d+([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"(best|average|avg|mean|median|std|min|max|total|final|overall)\b", re.I)
_SPLIT_COLUMNS = ("split", "phase", "mode", "stage", "set")


class Header(NamedTuple):
    columns: list[str]
    delimiter: str


def first_header(file: BufferedReader, path: str) -> tuple[Header, int] | None:
    """The header, which may follow a few title lines, and its end; None if this is no log."""
    bookmark = Bookmark()
    for line in islice(lines(file, bookmark, final=False), _MAX_TITLE_LINES):
        if bookmark.offset > _MAX_HEADER_BYTES:
            break
        if header := header_in(line, path):
            return header, bookmark.offset
    return None


def header_in(line: str, path: str) -> Header | None:
    """The line as a header, if it is that of a log of training, rather than data or predictions."""
    if line[0].isdecimal():
        return None
    delimiter = max(",;\t|", key=line.count)
    columns = _cells(line.lstrip("#"), delimiter)
    if any(number(column) is not None for column in columns):
        return None
    has_counter = any(map(_is_counter, columns))
    hints = has_counter + any(map(names.is_result, columns)) + bool(_LOG_NAME.search(path))
    if hints > 1 and (has_counter or any(map(names.is_loss, columns))) and any(columns[1:]):
        return Header(columns, delimiter)
    return None


def row_in(line: str, header: Header, time_s: float) -> tuple[Point, str | None]:
    """The line's metrics, and why some are left out, if so. A summary of other rows has none."""
    if (numbers := _plain_numbers(line, header)) is not None:
        return make_point(zip(header.columns, numbers, strict=False), "csv", time_s), None
    cells = [cell.removesuffix("%") for cell in _cells(line, header.delimiter)]
    problem = None
    if any(cells[len(header.columns) :]):
        problem = "a row has more cells than the header has names. Such rows are skipped"
        cells = []
    if with_comma := next(filter(_DECIMAL_COMMA.fullmatch, cells), None):
        if header.delimiter == ";":  # as a spreadsheet writes 1.000,5
            cells = [re.sub(r"[.\s]", "", cell).replace(",", ".") for cell in cells]
        else:
            problem = f"{with_comma} is skipped: write numbers with a point, and no commas"
    fields = list(zip(header.columns, cells, strict=False))
    if any(_SUMMARY.match(cell) for name, cell in fields if _is_counter(name)):
        fields = []
    return make_point(_named_by_split(fields), "csv", time_s), problem


def _plain_numbers(line: str, header: Header) -> list[object] | None:
    """The cells of a row that has nothing but numbers and blanks, as nearly all have."""
    cells = line.split(header.delimiter)
    if len(cells) > len(header.columns):
        return None
    try:
        return list(map(_number_or_blank, cells))
    except ValueError:
        return None


def _number_or_blank(cell: str) -> object:
    """Raises ValueError if it is neither."""
    if cell.isdecimal():
        return int(cell)
    if "." in cell:
        return float(cell)
    float(cell.strip() or 0)
    return cell.strip()  # such as -1 or nan


def _named_by_split(fields: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """In a row whose `split` or `phase` is "val", the `loss` is `val_loss`."""
    split = next((cell for name, cell in fields if name.lower() in _SPLIT_COLUMNS), "")
    if not names.is_held_out(split):
        return fields
    return [(f"{split}_{name}" if names.is_result(name) else name, cell) for name, cell in fields]


def _is_counter(name: str) -> bool:
    return names.is_step(name) or names.is_epoch(name)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
