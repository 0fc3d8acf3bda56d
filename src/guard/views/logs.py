"""Reads and follows a run's output for `guard logs`, across rotations of its log."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path

from guard.core.errors import GuardError
from guard.runs.nodes import node_folder, other_nodes
from guard.runs.records import LIVE_STATES
from guard.runs.run import RunFolder
from guard.supervisor.recovery import read_or_recover
from guard.views.run_view import POLL_S

_CHUNK_BYTES = 1 << 20


def log_folder(run: RunFolder, number: int) -> RunFolder:
    """The folder that holds the log of node `number`."""
    known = [0, *other_nodes(run)]
    if number not in known:
        raise GuardError(f"{run.id} has no node {number}, only {', '.join(map(str, known))}")
    return node_folder(run, number)


def read_output(run: RunFolder, *, follow: bool, on_gap: Callable[[], None]) -> Iterator[bytes]:
    """Yield the output on disk and, with `follow`, new output until the run ends.

    `on_gap` is called if a log was rotated away before it could be read.
    """
    files: list[FileIO] = []  # the last stays open, so that no newer file can take its inode
    try:
        while True:
            ended = not follow or read_or_recover(run).state not in LIVE_STATES
            _add_newer(files, _open_logs(run), on_gap)
            idle = True
            for file in files:
                while chunk := file.read(_CHUNK_BYTES):
                    idle = False
                    yield chunk
            if ended:
                return
            _close(files[:-1])
            del files[:-1]
            if idle:
                time.sleep(POLL_S)
    finally:
        _close(files)


def _open_logs(run: RunFolder) -> list[FileIO]:
    """Open the rotated and the current log, and retry if a rotation happened in between."""
    while True:
        older, newer, older_again = map(
            _open, (run.older_log_file, run.log_file, run.older_log_file)
        )
        steady = _inode(older) == _inode(older_again)
        _close([older_again] if steady else [older, newer, older_again])
        if steady:
            return [file for file in (older, newer) if file]


def _add_newer(files: list[FileIO], found: list[FileIO], on_gap: Callable[[], None]) -> None:
    """Append to `files` those of `found` that are newer than its last, and close the others."""
    if files and found:
        inodes, last = [_inode(file) for file in found], _inode(files[-1])
        known = inodes.index(last) + 1 if last in inodes else 0
        if not known:
            on_gap()
        _close(found[:known])
        del found[:known]
    files.extend(found)


def _open(path: Path) -> FileIO | None:
    try:
        return FileIO(path)
    except FileNotFoundError:
        return None


def _inode(file: FileIO | None) -> int | None:
    return os.fstat(file.fileno()).st_ino if file else None


def _close(files: Iterable[FileIO | None]) -> None:
    for file in filter(None, files):
        file.close()
