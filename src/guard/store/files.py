"""The user's files: opening them, telling whether they changed, and guessing their forerunners."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from guard.core.progress import Meter, OnProgress
from guard.store.errors import StoreError
from guard.store.records import BLOCK_BYTES

T = TypeVar("T")

DRAFTS = ".guard-[0-9]*-*-*.tmp"  # what a checkout writes before its rename, with its pid

_TICK_S = 0.02  # file times come from a clock that moves every 1 to 10 ms
_COARSE_TICK_S = 2.0  # on filesystems that keep whole seconds


def open_regular(path: Path) -> BinaryIO:
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise StoreError(f"{path} is not a regular file")
    return file


def signature(path: Path) -> list[int]:
    """Changes whenever the file does; empty if there is none. Nothing can set ctime back."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns]


def settled_signature(path: Path) -> list[int]:
    """The signature, once the clock has moved on enough for the next write to change it."""
    if found := signature(path):
        tick_s = _TICK_S if found[-1] % 10**9 else _COARSE_TICK_S
        time.sleep(min(tick_s, max(0.0, found[-1] / 1e9 + tick_s - time.time())))
    return found


def read_chunks(path: Path) -> Iterator[bytes]:
    with open_regular(path) as file:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def sha256_of(path: Path, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    advance = Meter(on_progress, path.stat().st_size).counter(f"reading {path.name}")
    for chunk in read_chunks(path):
        digest.update(chunk)
        advance(len(chunk))
    return digest.hexdigest()


class DeltaBases(Generic[T]):
    """Picks a file's base by its path. A poor pick costs time and space, and nothing else."""

    def __init__(self) -> None:
        self._newest: dict[tuple[str, ...], T] = {}

    def note(self, path: str, version: T) -> None:
        self._newest.update(dict.fromkeys(_likenesses(path), version))

    def of(self, path: str) -> T | None:
        return next((self._newest[key] for key in _likenesses(path) if key in self._newest), None)


def _likenesses(path: str) -> list[tuple[str, ...]]:
    """Closest first: checkpoint-500/model.pt precedes checkpoint-1000/model.pt."""
    folder, name = os.path.split(path)
    any_folder, any_name = (re.sub(r"\d+", "0", part) for part in (folder, name))
    return [
        ("path", path),
        ("numbered folder", any_folder, name),
        ("numbered name", any_folder, any_name),
        ("name", any_name),
        ("suffix", os.path.splitext(name)[1]),
    ]
