"""The JSON sources of metrics: $GUARD_METRICS_FILE, the agent, and Hugging Face's saved state."""

import heapq
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from typing import Any

from guard.core import jsonio
from guard.core.units import MIB
from guard.metrics.history import Point, make_point
from guard.metrics.tail import Bookmark, Source, lines, modified_s, size_bytes

TRAINER_STATE_FILE = "trainer_state.json"
_MAX_BYTES = 64 * MIB
_OLD_STATES_READ_EARLY = 2


class JsonLines(Source):
    """The JSON lines that the script appends to $GUARD_METRICS_FILE."""

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if not self.bookmark.is_valid_for(file):
            self.bookmark.offset = 0
        written_s = modified_s(file)
        for line in lines(file, self.bookmark, final=final):
            if isinstance(fields := jsonio.decode_leniently(line), dict):
                yield logged_point(fields, written_s)
            elif line.strip():
                self.problem = (
                    f"the line that ends at byte {self.bookmark.offset} is not a JSON object like "
                    '{"step": 1, "loss": 0.5}. Such lines are skipped'
                )


class AgentReports(Source):
    """What a framework logs, among the reports of one process's agent."""

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        written_s = modified_s(file)
        for line in lines(file, self.bookmark, final=final):
            if line.startswith('{"kind": "metrics"'):
                with suppress(ValueError):  # cut short by a full disk
                    report = json.loads(line)
                    point = make_point(report["values"].items(), "agent", written_s)
                    point.step = report["step"]
                    yield point


def logged_point(fields: dict[str, object], written_s: float) -> Point:
    """The point for one line. Its `_time`, if any, places it exactly before or after a save."""
    time_s = fields.pop("_time", None)
    if isinstance(time_s, float) and 0 < time_s <= time.time():
        written_s = time_s
    return make_point(fields.items(), "logged", written_s)


class OldStates:
    """The trainer_state.json files from before an attempt, which a script may resume from itself.

    The newest are read at once, since the Trainer may delete them when it next saves.
    """

    def __init__(self, since_s: float) -> None:
        self._since_s = since_s
        self._histories: dict[str, tuple[int, int] | None] = {}  # by path: length and checksum

    def note(self, old: dict[str, float]) -> None:
        """Take the states among these old files, which are given with their times."""
        paths = [path for path in old if path.endswith(TRAINER_STATE_FILE)]
        self._histories = dict.fromkeys(paths) | self._histories
        for path in heapq.nlargest(_OLD_STATES_READ_EARLY, paths, key=old.__getitem__):
            self._history(path)

    def count_inherited(self, path: str, entries: list[dict[str, Any]]) -> int:
        """How many of the entries in `path` came from an old state in the same output folder."""
        counts = [0]
        for other in self._histories:
            if _output_folder(other) == _output_folder(path) and not self._is_rewritten(other):
                length, checksum = self._history(other)
                if length < len(entries) and checksum == _checksum(entries[:length]):
                    counts.append(length)
        return max(counts)

    def _is_rewritten(self, path: str) -> bool:
        """Whether this attempt saved it again, as a rerun does that logs the very same values."""
        with suppress(OSError):
            return os.path.getmtime(path) >= self._since_s
        return False

    def _history(self, path: str) -> tuple[int, int]:
        if self._histories[path] is None:
            with suppress(OSError), open(path, "rb") as file:
                entries = _log_history(file) if modified_s(file) < self._since_s else []
                self._histories[path] = len(entries), _checksum(entries)
        return self._histories[path] or (0, 0)


class TrainerState(Source):
    """The `log_history` in the trainer_state.json that Hugging Face's Trainer saves.

    Each save repeats the whole history, so this one source moves from file to file. What was logged
    up to `resumed_step` belongs to an earlier attempt, or to another run.
    """

    def __init__(self, path: str, bookmark: Bookmark, resumed_step: int, old: OldStates) -> None:
        super().__init__(path, bookmark)
        self._resumed_step, self._old = resumed_step, old
        self.may_begin_earlier = True

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        if size_bytes(file) > _MAX_BYTES:
            self.problem = "it is over 64 MiB, and is not read"
        if not (entries := _log_history(file)):
            return
        bookmark, written_s = self.bookmark, modified_s(file)
        first_row = _checksum(entries[:1])
        if first_row != bookmark.first_row:
            bookmark.rows = self._old.count_inherited(self.path, entries)
            bookmark.first_row = first_row
        for entry in entries[bookmark.rows :]:
            point = make_point(entry.items(), "trainer_state", written_s)
            if not self._resumed_step or (point.step or 0) > self._resumed_step:
                yield point
        bookmark.rows = max(bookmark.rows, len(entries))


def step_resumed(named: list[str], since_s: float) -> int:
    """The step of an older `checkpoint-N` folder among those that a command names, or 0."""
    steps = [0]
    for folder in named:
        with suppress(OSError):
            if os.stat(f"{folder}/{TRAINER_STATE_FILE}").st_mtime < since_s:
                steps.append(_folder_step(os.path.basename(folder)))
    return max(steps)


def _output_folder(state_path: str) -> str:
    folder = os.path.dirname(state_path)
    return os.path.dirname(folder) if _folder_step(os.path.basename(folder)) >= 0 else folder


def _checksum(entries: list[dict[str, Any]]) -> int:
    checksum = 0
    for entry in entries:
        checksum = zlib.crc32(ascii(entry).encode(), checksum)
    return checksum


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
