"""Metrics in what the script prints: `loss=0.31`, `val loss 0.4`, a dict, a progress bar."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader

from guard.core.text import without_escapes
from guard.core.units import KIB, MIB
from guard.metrics import names
from guard.metrics.history import Point, make_point
from guard.metrics.tail import Source, blocks, modified_s, size_bytes

_MAX_BYTES_PER_READ = 512 * KIB
_MAX_BYTES_FINAL_READ = 2 * MIB
_SAMPLE_BYTES = 32 * KIB  # past those limits, only this much of the newest output is read
_MAX_LINE_LENGTH = 4000

_BREAKS = re.compile(r"[\r\n\x08]+")
_PAIR = re.compile(
    r"""
    (?<![\w/.@-])
    (?P<before>
      (?:(?:best|min|minimum|lowest|max|maximum|prev|previous)\ )?
      (?:(?:train|training|val|valid|validation|test|eval|grad|learning)\ )?)
    (?P<name>[a-z_][\w/.@-]{0,80}+)
    (?:["']?\ *+(?P<sign>[=:])\s*+|\ ++)
    (?:tensor\(|np\.float\d\d\(|["'\[])?\ *+
    (?P<value>\d{1,3}(?:,\d{3})+(?![\d.])
      | [-+]?(?:(?:\d{1,20}+(?:\.\d++)?|\.\d++)(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?))
    (?:(?P<of>\ ?/\ ?\d)|(?![\w-]|\.\w|[:,]\d|%\|))
    """,
    re.VERBOSE,
)
_HEADING = re.compile(r"\W*(val|valid|validation|test|eval)(?:ing|uation|uating)?(?: set)?[:\]]")
# Lines to skip: settings, a traceback's source, and a progress bar at 0, whose loss may be NaN.
_NO_METRICS = re.compile(r"(?:namespace|arguments|config|args)\(|^    \S.* = |\| +0/\d")


class Stdout(Source):
    """The run's output.log, which is rotated to output.log.1 when full, even in mid-line."""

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
        written_s = modified_s(file)
        for block in blocks(file, self.bookmark, final=final):
            for point in parse((partial_line + block).decode(errors="replace"), written_s):
                if flooded:
                    self.problem = (
                        "it grows too fast to read all of it, so some printed metrics are left "
                        "out. To keep each one, append it to $GUARD_METRICS_FILE"
                    )
                yield point
            partial_line = b""


def parse(text: str, time_s: float) -> Iterator[Point]:
    for line in _BREAKS.split(without_escapes(text).lower()):
        if (
            len(line) <= _MAX_LINE_LENGTH
            and names.HINT.search(line)
            and not _NO_METRICS.search(line)
        ):
            point = make_point(_fields(line), "output", time_s)
            if point.values:
                yield point


def _fields(line: str) -> list[tuple[str, str]]:
    """The names and values of a line's metrics; none unless it has a result, such as a loss.

    If it also has a step or an epoch, every `name=number` that is not a setting counts.
    """
    pairs = [(_name(pair), pair) for pair in _PAIR.finditer(line)]
    has_epoch = any(names.is_epoch(name) for name, _ in pairs)
    has_counter = has_epoch or any(names.is_step(name) for name, _ in pairs)
    heading = _HEADING.match(line)
    fields, has_result = [], False
    for name, pair in pairs:
        value = pair["value"].replace(",", "")
        if names.is_step(name) or names.is_epoch(name):
            # In "epoch 2/5, step 100/600", the step starts again with each epoch.
            if not (has_epoch and pair["of"] and names.is_step(name)):
                fields.append((name, value))
        elif pair["of"]:
            continue
        elif names.is_result(name):
            # "error: 404" and "precision=16" are not results.
            if not value.lstrip("+-").isdecimal() or (
                pair["sign"] and (names.is_loss(name) or (has_counter and "error" not in name))
            ):
                has_result = True
                needs_prefix = heading and not names.is_held_out(name) and "train" not in name
                fields.append((f"{heading[1]}_{name}" if heading and needs_prefix else name, value))
        elif names.is_companion(name) or (
            has_counter and pair["sign"] and not names.is_setting(name)
        ):
            fields.append((name, value))
    return fields if has_result else []


def _name(pair: re.Match[str]) -> str:
    return pair["before"].replace(" ", "_") + pair["name"].rstrip(".-")
