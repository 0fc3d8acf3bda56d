"""The two JSON sources of metrics: $GUARD_METRICS_FILE, and Hugging Face's trainer_state.json."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from typing import Any

from guard.core.units import MIB
from guard.metrics.history import Point, make_point
from guard.metrics.tail import Bookmark, Source, lines, modified_s, size_bytes

TRAINER_STATE_FILE = "trainer_state.json"
_MAX_BYTES = 64 * MIB


class JsonLines(Source):
    """The JSON lines that the script appends to $GUARD_METRICS_FILE."""

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if not self.bookmark.is_valid_for(file):
            self.bookmark.offset = 0
        written_s = modified_s(file)
        for line in lines(file, self.bookmark, final=final):
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError):
                fields = None
            if isinstance(fields, dict):
                yield logged_point(fields, written_s)
            elif line.strip():
                self.problem = (
                    f"the line that ends at byte {self.bookmark.offset} is not a JSON object like "
                    '{"step": 1, "loss": 0.5}. Such lines are skipped'
                )


def logged_point(fields: dict[str, object], written_s: float) -> Point:
    """The point for one line. Its `_time`, if any, places it exactly before or after a save."""
    time_s = fields.pop("_time", None)
    if isinstance(time_s, float) and 0 < time_s <= time.time():
        written_s = time_s
    return make_point(fields.items(), "logged", written_s)


class TrainerState(Source):
    """The `log_history` in the trainer_state.json that Hugging Face's Trainer saves.

    Each save repeats the whole history, so this one source moves from file to file. What was logged
    up to `resumed_step` belongs to an earlier attempt, or to another run.
    """

    def __init__(self, path: str, bookmark: Bookmark, resumed_step: int, since_s: float) -> None:
        super().__init__(path, bookmark)
        self._resumed_step, self._since_s = resumed_step, since_s

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if size_bytes(file) > _MAX_BYTES:
            self.problem = "it is over 64 MiB, and is not read"
        if not (entries := _log_history(file)):
            return
        bookmark, written_s = self.bookmark, modified_s(file)
        first_row = zlib.crc32(ascii(entries[0]).encode())
        if first_row != bookmark.first_row:
            bookmark.rows, bookmark.first_row = self._count_inherited(entries), first_row
        for entry in entries[bookmark.rows :]:
            point = make_point(entry.items(), "trainer_state", written_s)
            if not self._resumed_step or (point.step or 0) > self._resumed_step:
                yield point
        bookmark.rows = max(bookmark.rows, len(entries))

    def _count_inherited(self, entries: list[dict[str, Any]]) -> int:
        """How many entries came from an older sibling checkpoint, which the script resumed from."""
        folder, own = os.path.split(os.path.dirname(self.path))
        older = [name for name in os.listdir(folder) if 0 <= _folder_step(name) < _folder_step(own)]
        for name in sorted(older, key=_folder_step, reverse=True):
            with suppress(OSError), open(f"{folder}/{name}/{TRAINER_STATE_FILE}", "rb") as file:
                if modified_s(file) < self._since_s:
                    theirs = _log_history(file)
                    return len(theirs) if repr(theirs) == repr(entries[: len(theirs)]) else 0
        return 0


def step_resumed(named: list[str], since_s: float) -> int:
    """The step of an older `checkpoint-N` folder among those that a command names, or 0."""
    steps = [0]
    for folder in named:
        with suppress(OSError):
            if os.stat(f"{folder}/{TRAINER_STATE_FILE}").st_mtime < since_s:
                steps.append(_folder_step(os.path.basename(folder)))
    return max(steps)


def _folder_step(folder_name: str) -> int:
    number = folder_name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() and number != folder_name else -1


def _log_history(file: BufferedReader) -> list[dict[str, Any]]:
    """The file's entries; none while it is being written."""
    try:
        entries = json.load(file)["log_history"] if size_bytes(file) <= _MAX_BYTES else []
        return [entry for entry in entries if isinstance(entry, dict)]
    except (ValueError, RecursionError, KeyError, TypeError):
        return []
