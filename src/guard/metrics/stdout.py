"""Metrics in what the script prints: `loss=0.31`, `val loss 0.4`, a dict, a progress bar."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader

from guard.core.units import KIB, MIB
from guard.metrics import names
from guard.metrics.history import Point, make_point
from guard.metrics.tail import Source, blocks, modified_s, size_bytes

_MAX_BYTES_A_LOOK = 512 * KIB
_MAX_BYTES_AT_THE_END = 2 * MIB
_SAMPLE_BYTES = 32 * KIB  # of a flood, only the newest lines are read
_LONGEST_LINE = 4000

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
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
# Settings, a traceback's source, and a bar with nothing done, whose loss may start as NaN.
_NO_METRICS = re.compile(r"(?:namespace|arguments|config|args)\(|^    \S.* = |\| +0/\d")


class Stdout(Source):
    """output.log, which becomes output.log.1 when it is full, even in the middle of a line."""

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        begun = b""
        if not self._continues(file):
            with suppress(FileNotFoundError), open(f"{self.path}.1", "rb") as older:
                if not self._continues(older):
                    self.bookmark.offset = 0
                yield from self._read_on(older, b"", final=False)
                begun = os.pread(older.fileno(), _LONGEST_LINE, self.bookmark.offset)
            self.bookmark.offset = 0
        yield from self._read_on(file, begun, final=final)

    def _continues(self, file: BufferedReader) -> bool:
        return self.bookmark.inode == os.fstat(file.fileno()).st_ino and self.bookmark.holds(file)

    def _read_on(self, file: BufferedReader, begun: bytes, *, final: bool) -> Iterator[Point]:
        most_bytes = _MAX_BYTES_AT_THE_END if final else _MAX_BYTES_A_LOOK
        if flooded := size_bytes(file) - self.bookmark.offset > most_bytes:
            start = file.seek(-_SAMPLE_BYTES, os.SEEK_END)
            torn = b"".join(file.read(_LONGEST_LINE).splitlines()[:1])
            self.bookmark.offset, begun = start + len(torn), b""
        written_s = modified_s(file)
        for block in blocks(file, self.bookmark, final=final):
            for point in parse((begun + block).decode(errors="replace"), written_s):
                if flooded:
                    self.problem = (
                        "it grows too fast to read all of it, so some printed metrics are left "
                        "out. To keep each one, append it to $GUARD_METRICS_FILE"
                    )
                yield point
            begun = b""


def parse(text: str, time_s: float) -> Iterator[Point]:
    for line in _BREAKS.split(_ESCAPE.sub("", text).lower()):
        if len(line) <= _LONGEST_LINE and names.HINT.search(line) and not _NO_METRICS.search(line):
            point = make_point(_fields(line), "output", time_s)
            if point.values:
                yield point


def _fields(line: str) -> list[tuple[str, str]]:
    """A line must have a result, such as a loss. With a step or an epoch, all its numbers count."""
    pairs = [(_name(pair), pair) for pair in _PAIR.finditer(line)]
    has_epoch = any(names.is_epoch(name) for name, _ in pairs)
    counted = has_epoch or any(names.is_step(name) for name, _ in pairs)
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
            # "error: 404" and "precision=16" are none.
            if not value.lstrip("+-").isdecimal() or (
                pair["sign"] and (names.is_loss(name) or (counted and "error" not in name))
            ):
                has_result = True
                unsplit = heading and not names.is_held_out(name) and "train" not in name
                fields.append((f"{heading[1]}_{name}" if heading and unsplit else name, value))
        elif names.is_companion(name) or (counted and pair["sign"] and not names.is_setting(name)):
            fields.append((name, value))
    return fields if has_result else []


def _name(pair: re.Match[str]) -> str:
    return pair["before"].replace(" ", "_") + pair["name"].rstrip(".-")
