"""How a file is cut into blocks: each tensor apart, and everything between them as one stream."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from guard.formats.inspect import find_tensors
from guard.store.records import BLOCK_BYTES, ID_BYTES, Extent, Version

_MIN_EXTENT_BYTES = 4096  # a smaller tensor would still take a page of the disk as a file


class Piece(NamedTuple):
    """A run of the file's bytes that lies within one block."""

    offset: int
    size_bytes: int
    extent: Extent | None  # None in the rest
    number: int  # of the block, in its extent or in the rest
    start: int  # in the block


def find_extents(file: BinaryIO) -> list[Extent]:
    """In the order of the file. Tied tensors give one, under the first of their names."""
    extents, end = [], 0
    for t in sorted(find_tensors(file), key=lambda tensor: tensor.offset):
        if (
            t.offset >= end
            and t.size_bytes >= _MIN_EXTENT_BYTES
            and t.size_bytes % t.item_bytes == 0
        ):
            extents.append(
                Extent(name=t.name, dtype=t.dtype, offset=t.offset, size_bytes=t.size_bytes)
            )
            end = t.offset + t.size_bytes
    return extents


def cut(extents: list[Extent], size_bytes: int) -> Iterator[Piece]:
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
    """Empty if there is no such block."""
    return packed[number * ID_BYTES : (number + 1) * ID_BYTES]


def block_of(version: Version, piece: Piece) -> bytes:
    return id_at(piece.extent.blocks if piece.extent else version.rest, piece.number)
