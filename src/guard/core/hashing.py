"""SHA-256 of files that may be large, and that someone may still be writing."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from guard.core.paths import without_waiting

PathT = TypeVar("PathT", bound=str | os.PathLike[str])

_BLOCK_BYTES = 256 * 1024  # stays in a core's cache between the read and the hash
_MAX_THREADS = 8  # at 1.4 GB/s each, more than a disk delivers


class Changed(Exception):
    """The file was written to or replaced while it was read, so no hash describes it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(f"{os.fspath(path)} changed while it was read")


def hash_file(
    path: str | os.PathLike[str],
    on_bytes: Callable[[int], object] | None = None,
    on_block: Callable[[memoryview], object] | None = None,
) -> str:
    """The file's SHA-256, in hex. `on_block` gets each block that is read, and `on_bytes` its size.

    Raises Changed or OSError, and whatever `on_bytes` raises to give up.
    """
    with open(path, "rb", 0, opener=without_waiting) as file:
        before = os.fstat(file.fileno())
        if not stat.S_ISREG(before.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
        digest = hashlib.sha256()
        block = memoryview(bytearray(min(_BLOCK_BYTES, before.st_size + 1)))
        left = before.st_size
        while left >= 0 and (count := file.readinto(block)):
            digest.update(block[:count])
            left -= count
            if on_block:
                on_block(block[:count])
            if on_bytes:
                on_bytes(count)
    if left or stamp_of(os.stat(path)) != stamp_of(before):
        raise Changed(path)
    return digest.hexdigest()


def hash_files(
    paths: Iterable[PathT],
    on_bytes: Callable[[int], object] | None = None,
    hash_one: Callable[[PathT, Callable[[int], object]], str] = hash_file,
) -> dict[PathT, str | Changed | OSError]:
    """Each file's SHA-256, or why it has none, in the order given and on several cores.

    `on_bytes` is called from several threads, but never from two at once.
    """
    outcomes: dict[PathT, str | Changed | OSError] = dict.fromkeys(paths, "")
    waiting = iter(list(outcomes))
    lock = threading.Lock()
    failures: list[BaseException] = []

    def count(size_bytes: int) -> None:
        if failures:
            raise failures[0]
        if on_bytes:
            with lock:
                on_bytes(size_bytes)

    def work() -> None:
        try:
            for path in waiting:
                try:
                    outcomes[path] = hash_one(path, count)
                except (Changed, OSError) as error:
                    outcomes[path] = error.with_traceback(None)
        except BaseException as error:  # such as Ctrl-C: the other threads give up too
            failures.append(error)

    thread_count = min(len(outcomes), len(os.sched_getaffinity(0)), _MAX_THREADS)
    threads = [threading.Thread(target=work, daemon=True) for _ in range(thread_count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return outcomes


def stamp_of(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns
