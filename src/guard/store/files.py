"""Files outside the store: opening and hashing them, and telling whether they have changed."""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from guard.core import procfs
from guard.core.hashing import Changed, hash_file
from guard.core.paths import real_path, without_waiting
from guard.core.progress import Meter, OnProgress
from guard.store.errors import StoreError
from guard.store.records import BLOCK_BYTES

DRAFTS = ".guard-[0-9]*-*-*.tmp"  # a checkout's temporary files; the first number is its pid

_TICK_S = 0.02  # file times come from a clock that moves every 1 to 10 ms
_COARSE_TICK_S = 2.0  # on filesystems that keep whole seconds


def stale_drafts(folder: Path) -> Iterator[Path]:
    """The temporary files of killed checkouts, which are as large as checkpoints."""
    for draft in folder.glob(DRAFTS):
        pid = draft.name.split("-")[1]
        if pid.isdecimal() and not procfs.running(int(pid)):
            yield draft


def open_regular(path: Path) -> BinaryIO:
    file = open(path, "rb", opener=without_waiting)  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise StoreError(f"{path} is not a regular file")
    return file


def signature(path: Path) -> list[int]:
    """The file's size, inode, mtime and ctime, or [] if it is missing.

    Any write changes it, because ctime cannot be set back.
    """
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns]


def settled_signature(path: Path) -> list[int]:
    """The signature, after waiting out the clock tick in which a write would not change it."""
    if found := signature(path):
        tick_s = _TICK_S if found[-1] % 10**9 else _COARSE_TICK_S
        time.sleep(min(tick_s, max(0.0, found[-1] / 1e9 + tick_s - time.time())))
    return found


def read_chunks(path: Path) -> Iterator[bytes]:
    with open_regular(path) as file:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def sha256_of(path: Path, on_progress: OnProgress) -> str:
    """The file's SHA-256, or "", which matches nothing, if it changes while it is read."""
    advance = Meter(on_progress, path.stat().st_size).counter(f"reading {path.name}")
    try:
        return hash_file(path, advance)
    except (Changed, FileNotFoundError):
        return ""


def real_parent(path: Path) -> Path:
    """Resolve all symlinks but the last part, which a checkout replaces and never follows."""
    return real_path(path) if path.name == ".." else real_path(path.parent) / path.name
