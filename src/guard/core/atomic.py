"""Replacing a file atomically: a reader, or a crash, sees all of the old file or of the new."""

import os
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

from guard.core.descriptors import opened, write_all


@contextmanager
def replacing(path: Path, *, sync: bool = True, mode: int = 0o666) -> Iterator[BufferedWriter]:
    """Yield a file that takes the place of `path` if the block ends without an exception.

    With `sync`, the bytes and the rename are on the disk by then, and so survive a power loss.
    """
    with (
        _new_version(path, sync, mode) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        yield file


def write_atomic(path: Path, data: bytes, *, sync: bool = True, mode: int = 0o666) -> None:
    """As `replacing`, without the cost of a file object."""
    with _new_version(path, sync, mode) as descriptor:
        write_all(descriptor, data)


@contextmanager
def _new_version(path: Path, sync: bool, mode: int) -> Iterator[int]:
    folder = os.path.dirname(path) or "."
    temporary = f"{folder}/.guard-{os.getpid()}-{get_ident():x}-{os.urandom(4).hex()}.tmp"
    try:
        with opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as descriptor:
            yield descriptor
            if sync:
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        sync_folder(folder)


def make_folder(folder: Path | str) -> None:
    """Create it durably, unless it exists."""
    with suppress(FileExistsError):
        os.mkdir(folder)
        sync_folder(os.path.dirname(folder))


def sync_folder(folder: Path | str) -> None:
    """Make the folder's new, renamed and removed entries durable."""
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        os.fsync(descriptor)
