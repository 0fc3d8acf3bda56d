"""A block's file: a checksum, a header that names its base, and the coded bytes."""

import os
import struct
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from blake3 import blake3

from guard.store.errors import DamagedError
from guard.store.records import BLOCK_BYTES, ID_BYTES

MAX_DEPTH = 4  # each link costs a checkout about as much as decoding the block alone

Locate = Callable[[bytes], str]  # a block's id → the path of its file

_CHECKSUM_BYTES = 8
_HEADER = struct.Struct("<BBBI")  # prediction, arrangement, bytes in an element, bytes in all
_BASE_AT = _CHECKSUM_BYTES + _HEADER.size


class Prediction(IntEnum):
    NONE = 0
    FLOAT = 1  # none, but the sign bit is rotated so that the exponent fills a byte
    BASE = 2
    SPECTRUM = 3


class Arrangement(IntEnum):
    PLANES = 0
    SPARSE = 1  # only the elements that differ from the prediction
    NIBBLES = 2  # two small differences to a byte, and the large ones apart
    GROUPED_PLANES = 3  # in the order of the base's exponents
    GROUPED_NIBBLES = 4


@dataclass(slots=True)
class Block:
    prediction: Prediction
    arrangement: Arrangement
    width: int
    size_bytes: int
    payload: bytes | memoryview
    base: bytes = b""

    def pack(self) -> bytes:
        header = _HEADER.pack(self.prediction, self.arrangement, self.width, self.size_bytes)
        checksum = blake3(header + self.base).update(self.payload).digest(_CHECKSUM_BYTES)
        return b"".join((checksum, header, self.base, self.payload))


def block_id(data: bytes) -> bytes:
    return blake3(data).digest(ID_BYTES)


def read_block(locate: Locate, id: bytes) -> Block:
    data = memoryview(_read(locate, id, 2 * BLOCK_BYTES))
    if (
        len(data) < _BASE_AT
        or blake3(data[_CHECKSUM_BYTES:]).digest(_CHECKSUM_BYTES) != data[:_CHECKSUM_BYTES]
    ):
        raise damaged(id)
    prediction, arrangement, width, size_bytes = _HEADER.unpack_from(data, _CHECKSUM_BYTES)
    if prediction > max(Prediction) or arrangement > max(Arrangement) or size_bytes > BLOCK_BYTES:
        raise damaged(id)
    end = _BASE_AT + ID_BYTES * (prediction == Prediction.BASE)
    base = bytes(data[_BASE_AT:end])
    return Block(
        Prediction(prediction), Arrangement(arrangement), width, size_bytes, data[end:], base
    )


def chain(locate: Locate, id: bytes) -> list[bytes]:
    """The ids of `read_chain`, from the blocks' headers alone."""
    ids = [id]
    while len(ids) <= MAX_DEPTH + 1:
        head = _read(locate, ids[-1], _BASE_AT + ID_BYTES)
        if head[_CHECKSUM_BYTES : _CHECKSUM_BYTES + 1] != bytes([Prediction.BASE]):
            return ids
        ids.append(head[_BASE_AT:].ljust(ID_BYTES))
    raise damaged(id)


def read_chain(locate: Locate, id: bytes) -> list[Block]:
    """The block, its base, that one's base and so on, each checked against its checksum."""
    links = [read_block(locate, id)]
    while links[-1].base:
        if len(links) > MAX_DEPTH:
            raise damaged(id)
        links.append(read_block(locate, links[-1].base))
    return links


def is_intact(locate: Locate, id: bytes) -> bool:
    """Whether the block and its bases are as they were written. Far cheaper than decoding."""
    try:
        return bool(read_chain(locate, id))
    except DamagedError:
        return False


def damaged(id: bytes, how: str = "damaged") -> DamagedError:
    return DamagedError(f"block {id.hex()} is {how}")


def _read(locate: Locate, id: bytes, limit_bytes: int) -> bytes:
    try:
        descriptor = os.open(locate(id), os.O_RDONLY)
    except FileNotFoundError:
        raise damaged(id, "missing") from None
    try:
        return os.read(descriptor, min(limit_bytes, os.fstat(descriptor).st_size))
    except OSError as error:  # such as a bad sector
        raise damaged(id, f"unreadable: {error.strerror}") from None
    finally:
        os.close(descriptor)


T = TypeVar("T")
R = TypeVar("R")

# A thread takes up to 18 MB, at the smallest size: six came to 145 MB in all.
_MAX_DEFAULT_THREADS = 4


def default_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """`map`, a few items ahead. Close it to be sure that no thread is still at work."""
    if threads == 1:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads + 4:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
