"""Blocks: how a file is cut into them, and how each is stored.

A block's file is a checksum, a header, the id of its base if it has one, and a payload, which
`codec` encodes and decodes.
"""

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from blake3 import blake3

from guard.store.errors import DamagedError
from guard.store.records import BLOCK_BYTES, ID_BYTES, Extent, Version

MAX_DEPTH = 4  # bases in a chain; each adds about one block's decoding time to a checkout

Locate = Callable[[bytes], str]  # a block's id → the path of its file

_CHECKSUM_BYTES = 8
_HEADER = struct.Struct("<BBBI")  # prediction, arrangement, bytes per element, decoded size
_BASE_AT = _CHECKSUM_BYTES + _HEADER.size


class Prediction(IntEnum):
    """What a block's payload is a difference from."""

    NONE = 0
    FLOAT = 1  # none, but the sign bit is rotated so that the exponent fills a byte
    BASE = 2
    SPECTRUM = 3


class Arrangement(IntEnum):
    """How the elements are laid out in a block's payload."""

    PLANES = 0
    SPARSE = 1  # only the elements that differ from the prediction
    NIBBLES = 2  # two small differences to a byte, and the large ones apart
    GROUPED_PLANES = 3  # sorted by the base's exponents
    GROUPED_NIBBLES = 4


@dataclass(slots=True)
class Block:
    """An encoded block."""

    prediction: Prediction
    arrangement: Arrangement
    width: int  # bytes per element
    size_bytes: int  # once decoded
    payload: bytes | memoryview
    base: bytes = b""

    def pack(self) -> bytes:
        """The bytes of the block's file."""
        header = _HEADER.pack(self.prediction, self.arrangement, self.width, self.size_bytes)
        checksum = blake3(header + self.base).update(self.payload).digest(_CHECKSUM_BYTES)
        return b"".join((checksum, header, self.base, self.payload))


class Piece(NamedTuple):
    """A contiguous range of a file that lies within one block."""

    offset: int
    size_bytes: int
    extent: Extent | None  # None for bytes outside every tensor
    number: int  # the block's position among those of its extent, or of the rest
    start: int  # the offset within the block


def cut(extents: list[Extent], size_bytes: int) -> Iterator[Piece]:
    """The pieces of a file with these extents, in file order."""
    position = rest_bytes = 0
    for extent in (*extents, None):
        gap_end = extent.offset if extent else size_bytes
        while position < gap_end:
            number, start = divmod(rest_bytes, BLOCK_BYTES)
            length = min(gap_end - position, BLOCK_BYTES - start)
            yield Piece(position, length, None, number, start)
            position, rest_bytes = position + length, rest_bytes + length
        if extent:
            for number, length in enumerate(block_sizes(extent.size_bytes)):
                yield Piece(position, length, extent, number, 0)
                position += length


def block_sizes(size_bytes: int) -> Iterator[int]:
    return (min(BLOCK_BYTES, size_bytes - at) for at in range(0, size_bytes, BLOCK_BYTES))


def id_at(packed: bytes, number: int) -> bytes:
    """The id at position `number` in a packed list of ids, or empty if it is too short."""
    return packed[number * ID_BYTES : (number + 1) * ID_BYTES]


def block_of(version: Version, piece: Piece) -> bytes:
    """The id of the block that holds `piece`."""
    return id_at(piece.extent.blocks if piece.extent else version.rest, piece.number)


def block_id(data: bytes) -> bytes:
    return blake3(data).digest(ID_BYTES)


def read_block(locate: Locate, id: bytes) -> Block:
    """Read a block's file and verify its checksum. Raises DamagedError."""
    return unpack(memoryview(_read(locate, id, 2 * BLOCK_BYTES)), id)


def unpack(data: memoryview, id: bytes) -> Block:
    """The reverse of `Block.pack`. Raises DamagedError."""
    if (
        len(data) < _BASE_AT
        or blake3(data[_CHECKSUM_BYTES:]).digest(_CHECKSUM_BYTES) != data[:_CHECKSUM_BYTES]
    ):
        raise damaged(id)
    prediction, arrangement, width, size_bytes = _HEADER.unpack_from(data, _CHECKSUM_BYTES)
    if prediction > max(Prediction) or arrangement > max(Arrangement) or size_bytes > BLOCK_BYTES:
        raise damaged(id)
    end = _BASE_AT + ID_BYTES if prediction == Prediction.BASE else _BASE_AT
    base = bytes(data[_BASE_AT:end])
    return Block(
        Prediction(prediction), Arrangement(arrangement), width, size_bytes, data[end:], base
    )


def chain(locate: Locate, id: bytes) -> list[bytes]:
    """The ids of the block and its bases, read from headers only and not verified."""
    ids = [id]
    while len(ids) <= MAX_DEPTH + 1:
        head = _read(locate, ids[-1], _BASE_AT + ID_BYTES)
        if head[_CHECKSUM_BYTES : _CHECKSUM_BYTES + 1] != bytes([Prediction.BASE]):
            return ids
        ids.append(head[_BASE_AT:].ljust(ID_BYTES))
    raise damaged(id)


def read_chain(locate: Locate, id: bytes) -> list[Block]:
    """The block and then each of its bases, with their checksums verified."""
    links = [read_block(locate, id)]
    while links[-1].base:
        if len(links) > MAX_DEPTH:
            raise damaged(id)
        links.append(read_block(locate, links[-1].base))
    return links


def is_intact(locate: Locate, id: bytes) -> bool:
    """Whether the block and its bases have valid checksums. Far cheaper than decoding."""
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
