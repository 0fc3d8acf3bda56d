"""Decoding a stored version: as a sequence of chunks, or as a seekable stream."""

import errno
import fcntl
import hashlib
import io
import os
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache, partial
from typing import Any, BinaryIO

from guard.store import codec
from guard.store.blocks import Locate, Piece, block_of, cut
from guard.store.errors import DamagedError, NotStoredError
from guard.store.parallel import in_order
from guard.store.records import BLOCK_BYTES, Version
from guard.store.repository import Repository


def pin(repository: Repository, sha256: str) -> BinaryIO:
    """Keep gc from deleting the version until the returned file is closed."""
    repository.exists()
    try:
        record = repository.version_file(sha256).open("rb")
        fcntl.flock(record, fcntl.LOCK_SH)
        if os.path.exists(record.name):  # gc may have had the lock first
            return record
        record.close()
    except FileNotFoundError:
        pass
    raise NotStoredError(f"the store has no file with SHA-256 {sha256}")


def chunks(locate: Locate, version: Version, threads: int) -> Generator[bytes, None, None]:
    """The version's bytes in order. Each block is checked against its id."""
    load_rest = lru_cache(maxsize=1)(partial(codec.load, locate))

    def load(piece: Piece) -> bytes | Piece:
        return (
            codec.load(locate, block_of(version, piece))
            if piece.extent or piece.size_bytes == BLOCK_BYTES
            else piece
        )

    with closing(in_order(load, cut(version.extents, version.size_bytes), threads)) as loaded:
        for item in loaded:
            if isinstance(item, Piece):  # one of the many gaps that share a block
                yield load_rest(block_of(version, item))[item.start : item.start + item.size_bytes]
            else:
                yield item


def verified_chunks(
    repository: Repository, sha256: str, threads: int
) -> Generator[bytes, None, None]:
    """A stored file's bytes in order. Raises DamagedError at the end if the SHA-256 is wrong."""
    digest = hashlib.sha256()
    with ExitStack() as stack:
        parts: Iterator[bytes]
        if plain := _open_plain(repository, sha256):
            parts = iter(partial(stack.enter_context(plain).read, BLOCK_BYTES), b"")
        else:
            stack.enter_context(pin(repository, sha256))
            version = repository.read_version(sha256)
            parts = stack.enter_context(closing(chunks(repository.block_file, version, threads)))
        for chunk in parts:
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != sha256 and plain:
        raise _damaged_copy(sha256)
    if digest.hexdigest() != sha256:
        raise DamagedError(f"the blocks of {sha256[:12]} do not add up to its SHA-256")


def open_stored(repository: Repository, sha256: str) -> BinaryIO:
    """A seekable stream. A plain copy is checked first, and a version's blocks as they are read."""
    if (plain := _open_plain(repository, sha256)) is None:
        return io.BufferedReader(VersionReader(repository, sha256))
    if hashlib.file_digest(plain, "sha256").hexdigest() != sha256:
        plain.close()
        raise _damaged_copy(sha256)
    plain.seek(0)
    return plain


def _open_plain(repository: Repository, sha256: str) -> io.BufferedReader | None:
    """The plain copy, unless it is missing or an intact version has replaced it.

    Either form may be stored because the other is damaged. Once open, it outlasts its deletion.
    """
    repository.exists()
    path = repository.plain_file(sha256)
    if path.exists() and not repository.has_intact_version(sha256):
        with suppress(FileNotFoundError):
            return path.open("rb")
    return None


def _damaged_copy(sha256: str) -> DamagedError:
    return DamagedError(f"the plain copy of {sha256[:12]} does not have its SHA-256")


class VersionReader(io.RawIOBase):
    """A stored file as a seekable stream."""

    def __init__(self, repository: Repository, sha256: str) -> None:
        self._pin: BinaryIO = io.BytesIO()  # close() runs even if the next line fails
        self._pin = pin(repository, sha256)
        self._version = repository.read_version(sha256)
        self._pieces = list(cut(self._version.extents, self._version.size_bytes))
        self._load = lru_cache(maxsize=4)(partial(codec.load, repository.block_file))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._version.size_bytes)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._version.size_bytes:
            return 0
        piece = self._pieces[bisect_right(self._pieces, self._position, key=lambda p: p.offset) - 1]
        skip = self._position - piece.offset
        length = min(len(buffer), piece.size_bytes - skip)
        block = memoryview(self._load(block_of(self._version, piece)))
        buffer[:length] = block[piece.start + skip :][:length]
        self._position += length
        return length

    def close(self) -> None:
        self._pin.close()
        super().close()
