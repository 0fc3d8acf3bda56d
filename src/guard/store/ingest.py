"""Reading and hashing a file once, and staging its encoded blocks in a transaction."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from guard.formats.inspect import find_tensors
from guard.store import codec
from guard.store.blocks import MAX_DEPTH, Piece, block_id, cut, id_at, read_chain
from guard.store.codec import BaseBlock, Compression
from guard.store.errors import ChangedError, DamagedError, StoreError
from guard.store.parallel import in_order
from guard.store.records import BLOCK_BYTES, Extent, Version
from guard.store.transaction import Transaction

_MIN_EXTENT_BYTES = 4096  # as a block file, a smaller tensor would still take a whole disk page


def find_extents(file: BinaryIO) -> list[Extent]:
    """The tensors that get blocks of their own, in file order. Tied tensors count once."""
    extents, end = [], 0
    has_room_for_one = os.fstat(file.fileno()).st_size >= _MIN_EXTENT_BYTES
    for t in sorted(
        find_tensors(file) if has_room_for_one else (), key=lambda tensor: tensor.offset
    ):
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


@dataclass(slots=True)
class BlockTask:
    """One block to encode, and where to find its base."""

    extent: Extent | None
    data: bytes
    base_id: bytes  # the same block of the same tensor in the previous version, or empty
    base_offset: int | None = None  # where that block lies in the previous version's file


class _Item(NamedTuple):
    """One thread's work on one piece of the file."""

    piece: Piece
    data: bytes  # empty for a tensor's piece, which that thread reads
    task: BlockTask | None  # if it is the last piece of a block of bytes outside every tensor


@dataclass
class Ingest:
    """Turns one file into a version. With `verify`, each new block is decoded again."""

    transaction: Transaction
    threads: int
    compression: Compression = "fast"
    verify: bool = False
    base_file: BinaryIO | None = None  # the previous version, if it is still on disk

    def read(
        self,
        file: BinaryIO,
        size_bytes: int,
        extents: list[Extent],
        base: Version | None,
        advance: Callable[[int], None],
    ) -> Version:
        """Stage the file's blocks, as differences from those of `base` where that is smaller."""
        digest = hashlib.sha256()
        ids: dict[int | None, bytearray] = defaultdict(bytearray)  # by the extent's offset
        earlier = {(e.name, e.dtype): e for e in base.extents} if base else {}

        def work(item: _Item) -> tuple[Extent | None, bytes, bytes]:
            piece, data, task = item
            if extent := piece.extent:  # read here, since the caller's thread is busy hashing
                data = _read_piece(file, piece)
                task = _tensor_task(piece, data, earlier.get((extent.name, extent.dtype)))
            return extent, data, self.store(task) if task else b""

        threads = self.threads if size_bytes > BLOCK_BYTES else 1
        items = _items(file, extents, size_bytes, base.rest if base else b"")
        with closing(in_order(work, items, threads)) as done:
            for extent, data, id in done:
                digest.update(data)
                advance(len(data))
                ids[extent.offset if extent else None] += id
        for extent in extents:
            extent.blocks = bytes(ids[extent.offset])
        return Version(
            sha256=digest.hexdigest(), size_bytes=size_bytes, extents=extents, rest=bytes(ids[None])
        )

    def store(self, task: BlockTask) -> bytes:
        """Stage the block unless the store has it, and return its id."""
        id = block_id(task.data)
        if self.transaction.claim(id):
            # A damaged block's replacement gets no base, since other blocks may use it as theirs.
            is_repair = self.transaction.repository.has_block(id)
            base = None if is_repair else self.load_base(task)
            dtype = task.extent.dtype if task.extent else None
            block = codec.encode(task.data, dtype, base, self.compression)
            before = np.frombuffer(base.data, np.uint8) if base else None
            if self.verify and codec.decode(block, before).tobytes() != task.data:
                raise StoreError(
                    "a block did not decode to its own bytes; check this machine's RAM"
                )
            self.transaction.put(id, block)
        return id

    def load_base(self, task: BlockTask) -> BaseBlock | None:
        """The task's base block, if it has the same size and its chain is intact and not full."""
        if not task.base_id or self.compression == "none":
            return None
        try:
            links = read_chain(self.transaction.repository.block_file, task.base_id)
            if len(links) > MAX_DEPTH or links[0].size_bytes != len(task.data):
                return None
            data = self._from_base_file(task) or codec.decode_chain(links, task.base_id)
        except DamagedError:
            return None
        return BaseBlock(task.base_id, data)

    def _from_base_file(self, task: BlockTask) -> bytes | None:
        """Read the base from the previous file on disk, which is quicker than decoding a chain."""
        if self.base_file is None or task.base_offset is None:
            return None
        data = os.pread(self.base_file.fileno(), len(task.data), task.base_offset)
        return data if block_id(data) == task.base_id else None


def _items(
    file: BinaryIO, extents: list[Extent], size_bytes: int, earlier_rest: bytes
) -> Iterator[_Item]:
    """The file's pieces. Those outside every tensor are read, and gathered into blocks."""
    rest = bytearray()
    last = max((piece.offset for piece in cut(extents, size_bytes) if not piece.extent), default=-1)
    for piece in cut(extents, size_bytes):
        data = b"" if piece.extent else _read_piece(file, piece)
        rest += data
        task = None
        if len(rest) == BLOCK_BYTES or piece.offset == last:
            block = data if len(data) == len(rest) else bytes(rest)  # which saves a copy
            task = BlockTask(None, block, id_at(earlier_rest, piece.number))
            rest.clear()
        yield _Item(piece, data, task)


def _tensor_task(piece: Piece, data: bytes, before: Extent | None) -> BlockTask:
    """`before` is the same tensor in the previous version."""
    if before is None:
        return BlockTask(piece.extent, data, b"")
    base_offset = before.offset + piece.number * BLOCK_BYTES
    return BlockTask(piece.extent, data, id_at(before.blocks, piece.number), base_offset)


def _read_piece(file: BinaryIO, piece: Piece) -> bytes:
    data = os.pread(file.fileno(), piece.size_bytes, piece.offset)
    if len(data) < piece.size_bytes:
        raise ChangedError(f"{file.name} shrank while it was read")
    return data
