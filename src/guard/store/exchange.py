"""Exporting and importing encoded blocks, for push and pull. Imports numpy."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from guard.core.progress import OnProgress, no_progress
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store import blocks, codec, gc, read
from guard.store.compress import HoldCompressor
from guard.store.errors import DamagedError, NotStoredError
from guard.store.parallel import in_order
from guard.store.records import Version
from guard.store.repository import Repository, files_of, new_hold
from guard.store.transaction import Transaction, staging

_THREADS = 2  # each takes some 10 MB, on top of a pack and the network's library
_DTYPE_OF_WIDTH = {1: None, 2: "float16", 4: "float32", 8: "float64"}


class CodedBlock(NamedTuple):
    """A block in its stored form."""

    id: bytes
    base: bytes  # empty if it has none
    data: bytes | memoryview  # the block's file


@contextmanager
def pinned_versions(
    run: RunFolder, checkpoint: Checkpoint, min_free_bytes: int, on_progress: OnProgress
) -> Iterator[list[Version]]:
    """Yield the checkpoint's versions, and keep them in the store until the context exits.

    A checkpoint that is not stored is stored for that long only. Raises ChangedError and
    NoRoomError.
    """
    repository = Repository(run.runs_dir)
    hashes = dict.fromkeys(file.sha256 for file in files_of(checkpoint))
    with ExitStack() as pins:
        pins.callback(_reclaim, repository)
        try:
            for sha256 in hashes:
                pins.enter_context(read.pin(repository, sha256))
        except NotStoredError:
            # Swap the hold for pins at once: they die with the process, so a kill leaks nothing.
            holder = RunFolder(run.runs_dir / f"push-{os.urandom(8).hex()}")
            try:
                hold = new_hold(holder, checkpoint, "safety", run)
                compressor = HoldCompressor(repository, _THREADS, min_free_bytes)
                compressor.store_and_hold(hold, run.resolve(checkpoint.path), on_progress)
                compressor.replace_plain_copies(hold, on_progress)  # blocks are what is sent
                for sha256 in hashes:
                    pins.enter_context(read.pin(repository, sha256))
            finally:
                repository.release_run(holder.id)
        yield [repository.read_version(sha256) for sha256 in hashes]


def _reclaim(repository: Repository) -> None:
    with suppress(DamagedError, OSError):  # the next reclaim will try again
        gc.reclaim(repository, no_progress)


def chain_depths(repository: Repository, versions: list[Version]) -> dict[bytes, int]:
    """The number of bases under each block that the versions need, in file order."""
    found: dict[bytes, int] = {}
    for id in (id for version in versions for id in version.blocks()):
        if id not in found:
            links = blocks.chain(repository.block_file, id)
            found.update((link, depth) for depth, link in enumerate(reversed(links)))
    return found


def export_block(repository: Repository, id: bytes) -> CodedBlock:
    """Read a block to send it. Raises DamagedError if its checksum is wrong."""
    block = blocks.read_block(repository.block_file, id)
    return CodedBlock(id, block.base, block.pack())


def import_blocks(
    repository: Repository, received: list[CodedBlock], min_free_bytes: int, mode: int
) -> None:
    """Add blocks whose bases are already stored. Each is decoded and checked against its id.

    They belong to no version yet, so they survive an interruption but not a gc.
    """
    with repository.write_lock(), staging(repository, min_free_bytes, [mode]) as transaction:
        new = [coded for coded in received if transaction.claim(coded.id)]
        with closing(in_order(lambda c: _stage(transaction, c), new, _THREADS)) as staged:
            list(staged)
        transaction.publish_blocks()


def _stage(transaction: Transaction, coded: CodedBlock) -> None:
    block = blocks.unpack(memoryview(coded.data), coded.id)
    bases = blocks.read_chain(transaction.repository.block_file, block.base) if block.base else []
    data = codec.decode_chain([block, *bases], coded.id)
    # Drop the base if its chain is longer in this store than in the sender's, or if this block
    # repairs a damaged one, which other blocks may use as their base.
    if len(bases) > blocks.MAX_DEPTH or (bases and transaction.repository.has_block(coded.id)):
        block = codec.encode(data, _DTYPE_OF_WIDTH[block.width], None, "fast")
    transaction.put(coded.id, block)


def import_version(
    repository: Repository, version: Version, min_free_bytes: int, advance: Callable[[int], None]
) -> None:
    """Record a version whose blocks have been received, if they add up to its SHA-256.

    The caller holds `repository.write_lock()`, until something holds the version.
    """
    digest, size_bytes = hashlib.sha256(), 0
    with (
        suppress(IndexError, ValueError, IsADirectoryError),  # a malformed record
        closing(read.chunks(repository.block_file, version, _THREADS)) as chunks,
    ):
        for chunk in chunks:
            digest.update(chunk)
            size_bytes += len(chunk)
            advance(len(chunk))
    if (digest.hexdigest(), size_bytes) != (version.sha256, version.size_bytes):
        raise DamagedError(f"the blocks of {version.sha256[:12]} do not add up to its SHA-256")
    with staging(repository, min_free_bytes, []) as transaction:
        transaction.publish([version])
