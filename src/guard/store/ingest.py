"""Reading a file once, front to back, into staged blocks."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from guard.store import codec
from guard.store.blocks import MAX_DEPTH, block_id, in_order, read_chain
from guard.store.codec import Base, Compression
from guard.store.errors import ChangedError, DamagedError, StoreError
from guard.store.pieces import cut, id_at
from guard.store.records import BLOCK_BYTES, Extent, Version
from guard.store.transaction import Transaction


@dataclass(slots=True)
class BlockTask:
    extent: Extent | None
    data: bytes
    base_id: bytes  # the same block of the same tensor in the previous version, or empty
    base_offset: int | None = None  # where that block lies in the previous version's file


@dataclass
class Ingest:
    """Turns one file into a version. With `verify`, each new block is decoded again."""

    staging: Transaction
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
        digest = hashlib.sha256()
        ids: dict[int | None, bytearray] = defaultdict(bytearray)  # by the extent's offset

        def take(length: int) -> bytes:
            data = file.read(length)
            if len(data) < length:
                raise ChangedError(f"{file.name} shrank while it was read")
            digest.update(data)
            advance(length)
            return data

        file.seek(0)
        jobs = _jobs(take, extents, size_bytes, base)
        with closing(
            in_order(lambda job: (job.extent, self.store(job)), jobs, self.threads)
        ) as done:
            for extent, id in done:
                ids[extent.offset if extent else None] += id
        for extent in extents:
            extent.blocks = bytes(ids[extent.offset])
        return Version(
            sha256=digest.hexdigest(), size_bytes=size_bytes, extents=extents, rest=bytes(ids[None])
        )

    def store(self, job: BlockTask) -> bytes:
        """Stage the block unless the store has it, and return its id."""
        id = block_id(job.data)
        if self.staging.claim(id):
            # A damaged block is replaced by one that stands alone, as others may be chained to it.
            is_repair = self.staging.repository.has_block(id)
            base = None if is_repair else self.load_base(job)
            dtype = job.extent.dtype if job.extent else None
            block = codec.encode(job.data, dtype, base, self.compression)
            before = np.frombuffer(base.data, np.uint8) if base else None
            if self.verify and codec.decode(block, before).tobytes() != job.data:
                raise StoreError(
                    "a block did not decode to its own bytes; check this machine's RAM"
                )
            self.staging.put(id, block)
        return id

    def load_base(self, job: BlockTask) -> Base | None:
        """The job's base, if it has one of the same size whose chain is sound and has room."""
        if not job.base_id or self.compression == "none":
            return None
        try:
            links = read_chain(self.staging.repository.block_file, job.base_id)
            if len(links) > MAX_DEPTH or links[0].size_bytes != len(job.data):
                return None
            data = self._from_base_file(job) or codec.decode_chain(links, job.base_id)
        except DamagedError:
            return None
        return Base(job.base_id, data)

    def _from_base_file(self, job: BlockTask) -> bytes | None:
        """Reading a base is quicker than decoding its chain."""
        if self.base_file is None or job.base_offset is None:
            return None
        data = os.pread(self.base_file.fileno(), len(job.data), job.base_offset)
        return data if block_id(data) == job.base_id else None


def _jobs(
    take: Callable[[int], bytes], extents: list[Extent], size_bytes: int, base: Version | None
) -> Iterator[BlockTask]:
    earlier = {(e.name, e.dtype): e for e in base.extents} if base else {}
    earlier_rest = base.rest if base else b""
    rest, rest_number = bytearray(), 0
    for piece in cut(extents, size_bytes):
        data = take(piece.size_bytes)
        if extent := piece.extent:
            job = BlockTask(extent, data, b"")
            if before := earlier.get((extent.name, extent.dtype)):
                job.base_id = id_at(before.blocks, piece.number)
                job.base_offset = before.offset + piece.number * BLOCK_BYTES
            yield job
            continue
        rest += data
        if len(rest) == BLOCK_BYTES:
            yield BlockTask(None, bytes(rest), id_at(earlier_rest, rest_number))
            rest, rest_number = bytearray(), rest_number + 1
    if rest:
        yield BlockTask(None, bytes(rest), id_at(earlier_rest, rest_number))
