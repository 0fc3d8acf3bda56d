"""Hashes the files and folders named by `--input`, with a cache of unchanged files."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from guard.core.atomic import write_atomic
from guard.core.hashing import Changed, hash_files
from guard.core.units import GIB
from guard.runs.messages import Message, Progress
from guard.runs.records import Input

_SKIPPED_FOLDERS = ("guard-runs", ".git", "__pycache__")
_PROGRESS_EVERY_S = 0.2
_SAVE_EVERY_S = 30  # so that an interruption does not waste the hashing done so far
_BATCH_FILES, _BATCH_BYTES = 1000, 8 * GIB


class HashCache:
    """The hashes of one input's files, kept between runs so that an unchanged file is read once.

    Entries are keyed by inode, size, mtime and ctime. No program can set a ctime back.
    """

    def __init__(self, input_path: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "")
        folder = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"))
        name = hashlib.sha256(os.fsencode(os.path.realpath(input_path))).hexdigest()
        self._file = folder / "guard/input-hashes" / name
        self._unsaved = False
        try:
            self._hashes = msgspec.json.decode(self._file.read_bytes(), type=dict[str, str])
        except (OSError, ValueError, msgspec.DecodeError):
            self._hashes = {}

    @staticmethod
    def key(found: os.stat_result) -> str:
        return f"{found.st_ino:x}.{found.st_size:x}.{found.st_mtime_ns:x}.{found.st_ctime_ns:x}"

    def get(self, key: str) -> str | None:
        return self._hashes.get(key)

    def put(self, key: str, sha256: str) -> None:
        self._hashes[key] = sha256
        self._unsaved = True

    def keep_only(self, keys: set[str]) -> None:
        self._hashes = {key: sha256 for key, sha256 in self._hashes.items() if key in keys}

    def save(self) -> None:
        if self._unsaved:
            with suppress(OSError):  # without the cache, the next run is only slower
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(self._file, msgspec.json.encode(self._hashes), sync=False)
            self._unsaved = False


class _File(NamedTuple):
    path: str
    size_bytes: int
    key: str
    changed: bool


def record(path: str, runs_dir: Path, started_ns: int, notify: Callable[[Message], None]) -> Input:
    """The manifest entry of one input. A failure to read it is reported in `problem`."""
    entry = Input(kind="data", path=path)
    try:
        is_folder = os.path.isdir(path)
        skipped = {_identity(os.stat(runs_dir))}
        found = list(_walk(path, os.stat(path), skipped)) if is_folder else [(path, os.stat(path))]
        files = [
            _File(file, info.st_size, HashCache.key(info), info.st_ctime_ns > started_ns)
            for file, info in found
            if stat.S_ISREG(info.st_mode)
        ]
        entry.size_bytes = sum(file.size_bytes for file in files)
        entry.file_count = len(files) if is_folder else None
        entry.changed = any(info.st_ctime_ns > started_ns for _, info in found)
        hashes = _hashes(path, files, notify)
        entry.sha256 = _folder_hash(path, hashes) if is_folder else hashes[path]
        entry.changed |= any(HashCache.key(os.stat(file.path)) != file.key for file in files)
    except Changed as error:
        entry.changed, entry.problem = True, str(error)
    except OSError as error:
        entry.changed |= isinstance(error, FileNotFoundError)
        entry.problem = f"cannot read {error.filename or path}: {error.strerror}"
    return entry


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def _walk(
    folder: str, info: os.stat_result, skipped: set[tuple[int, int]]
) -> Iterator[tuple[str, os.stat_result]]:
    """The regular files under `folder`, following symlinks as the script would, but not in a loop.

    Folders are yielded too, because a folder's ctime shows that a file was removed. The exception
    is a folder with a skipped entry, which guard or Python may just have created.
    """
    skipped = skipped | {_identity(info)}
    has_skipped_entry = False
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry.path):
                continue
            found = os.stat(entry.path)
            if stat.S_ISREG(found.st_mode):
                yield entry.path, found
            elif entry.name in _SKIPPED_FOLDERS or _identity(found) in skipped:
                has_skipped_entry = True
            elif stat.S_ISDIR(found.st_mode):
                yield from _walk(entry.path, found, skipped)
    if not has_skipped_entry:
        yield folder, info


def _hashes(path: str, files: list[_File], notify: Callable[[Message], None]) -> dict[str, str]:
    cache = HashCache(path)
    cache.keep_only({file.key for file in files})
    hashes = {file.path: sha256 for file in files if (sha256 := cache.get(file.key))}
    unread = [file for file in files if file.path not in hashes]
    on_bytes = _progress_callback(
        os.path.basename(path), sum(file.size_bytes for file in unread), notify
    )
    saved_s = time.monotonic()
    try:
        for batch in _batches(unread):
            outcomes = hash_files([file.path for file in batch], on_bytes)
            for file in batch:
                if not isinstance(outcome := outcomes[file.path], str):
                    raise outcome
                hashes[file.path] = outcome
                if not file.changed:  # a new file could change again and keep its ctime
                    cache.put(file.key, outcome)
            if time.monotonic() - saved_s > _SAVE_EVERY_S:
                cache.save()
                saved_s = time.monotonic()
    finally:
        cache.save()
    return hashes


def _batches(files: list[_File]) -> Iterator[list[_File]]:
    start = size_bytes = 0
    for end, file in enumerate(files, 1):
        size_bytes += file.size_bytes
        if end == len(files) or end - start == _BATCH_FILES or size_bytes >= _BATCH_BYTES:
            yield files[start:end]
            start, size_bytes = end, 0


def _progress_callback(
    name: str, total_bytes: int, notify: Callable[[Message], None]
) -> Callable[[int], None]:
    done_bytes, reported_s = 0, time.monotonic()

    def on_bytes(count: int) -> None:
        nonlocal done_bytes, reported_s
        done_bytes += count
        if done_bytes == total_bytes or time.monotonic() - reported_s >= _PROGRESS_EVERY_S:
            reported_s = time.monotonic()
            notify(Progress(f"hashing {name}", done_bytes, total_bytes))

    return on_bytes


def _folder_hash(folder: str, hashes: dict[str, str]) -> str:
    """The SHA-256 of what `sha256sum --zero` prints for the folder's files, sorted by name."""
    digest = hashlib.sha256()
    prefix = os.path.join(folder, "")
    for path in sorted(hashes, key=os.fsencode):
        digest.update(os.fsencode(f"{hashes[path]}  {path.removeprefix(prefix)}\0"))
    return digest.hexdigest()
