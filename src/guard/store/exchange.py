"""Blocks as they are coded, on their way from one store to another."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from guard.core.atomic import sync_folder
from guard.core.progress import OnProgress, no_progress
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store import blocks, codec, gc, read
from guard.store.add import keep
from guard.store.blocks import in_order
from guard.store.errors import DamagedError, NotStoredError
from guard.store.records import Version
from guard.store.repository import Repository, files_of, new_hold, release_run
from guard.store.transaction import Transaction, staging

_THREADS = 2  # each takes some 10 MB, on top of a pack and the network's library
_DTYPE_OF_WIDTH = {1: None, 2: "float16", 4: "float32", 8: "float64"}


class CodedBlock(NamedTuple):
    id: bytes
    base: bytes  # empty if it stands alone
    data: bytes | memoryview  # the block's file


@contextmanager
def pinned_versions(
    run: RunFolder, checkpoint: Checkpoint, min_free_bytes: int, on_progress: OnProgress
) -> Iterator[list[Version]]:
    """The checkpoint's versions, which stay in the store until the block ends.

    If it is not stored, it is for that long only. Raises ChangedError and NoRoomError.
    """
    repository = Repository(run.runs_dir)
    hashes = dict.fromkeys(file.sha256 for file in files_of(checkpoint))
    with ExitStack() as pins:
        pins.callback(_reclaim, repository)
        try:
            for sha256 in hashes:
                pins.enter_context(read.pin(repository, sha256))
        except NotStoredError:
            # The hold goes at once and the pins stand in, so that a kill leaves only garbage.
            holder = RunFolder(run.runs_dir / f"push-{os.urandom(8).hex()}")
            try:
                keep(
                    repository,
                    new_hold(holder, checkpoint, "safety", run),
                    run.resolve(checkpoint.path),
                    delta=False,
                    threads=_THREADS,
                    min_free_bytes=min_free_bytes,
                    on_progress=on_progress,
                )
                for sha256 in hashes:
                    pins.enter_context(read.pin(repository, sha256))
            finally:
                release_run(repository, holder.id)
        yield [repository.read_version(sha256) for sha256 in hashes]


def _reclaim(repository: Repository) -> None:
    with suppress(DamagedError, OSError):  # the next one will try again
        gc.reclaim(repository, no_progress)


def chain_depths(repository: Repository, versions: list[Version]) -> dict[bytes, int]:
    """Every block that they need, in the files' order, and how many bases lie under it."""
    found: dict[bytes, int] = {}
    for id in (id for version in versions for id in version.blocks()):
        if id not in found:
            links = blocks.chain(repository.block_file, id)
            found.update((link, depth) for depth, link in enumerate(reversed(links)))
    return found


def export_block(repository: Repository, id: bytes) -> CodedBlock:
    """Raises DamagedError rather than pass damage on."""
    block = blocks.read_block(repository.block_file, id)
    return CodedBlock(id, block.base, block.pack())


def import_blocks(repository: Repository, arrivals: list[CodedBlock], min_free_bytes: int) -> None:
    """Take in blocks whose bases are in the store. Each is decoded and checked against its id.

    They belong to no version yet. So they outlast an interruption, but not a gc.
    """
    with repository.write_lock(), staging(repository, min_free_bytes) as stage:
        new = [coded for coded in arrivals if stage.claim(coded.id)]
        with closing(in_order(lambda c: _stage(stage, c), new, _THREADS)) as staged:
            list(staged)
        places = {coded.id: repository.block_file(coded.id) for coded in new}
        with repository.update_lock():
            for id, place in places.items():
                if not blocks.is_intact(repository.block_file, id):
                    os.makedirs(os.path.dirname(place), exist_ok=True)
                    os.replace(stage.locate(id), place)
            for folder in {str(repository.blocks_dir), *map(os.path.dirname, places.values())}:
                sync_folder(folder)


def _stage(stage: Transaction, coded: CodedBlock) -> None:
    with open(os.memfd_create("block"), "wb") as file:  # blocks are read by path
        file.write(coded.data)
        file.flush()
        block = blocks.read_block(lambda _: f"/proc/self/fd/{file.fileno()}", coded.id)
    bases = blocks.read_chain(stage.repository.block_file, block.base) if block.base else []
    data = codec.decode_chain([block, *bases], coded.id)
    # Here its base may have a longer chain than there; or it mends a block that others stand on.
    if len(bases) > blocks.MAX_DEPTH or (bases and stage.repository.has_block(coded.id)):
        block = codec.encode(data, _DTYPE_OF_WIDTH[block.width], None, "fast")
    stage.put(coded.id, block)
    with open(stage.locate(coded.id), "rb") as staged:
        os.fsync(staged.fileno())


def import_version(
    repository: Repository, version: Version, min_free_bytes: int, advance: Callable[[int], None]
) -> None:
    """Record a version whose blocks have been received, if they add up to its SHA-256.

    The caller holds `disk.write_lock()`, until something holds the version.
    """
    digest, size_bytes = hashlib.sha256(), 0
    with (
        suppress(IndexError, ValueError, IsADirectoryError),  # a record that makes no sense
        closing(read.chunks(repository.block_file, version, _THREADS)) as chunks,
    ):
        for chunk in chunks:
            digest.update(chunk)
            size_bytes += len(chunk)
            advance(len(chunk))
    if (digest.hexdigest(), size_bytes) != (version.sha256, version.size_bytes):
        raise DamagedError(f"the blocks of {version.sha256[:12]} do not add up to its SHA-256")
    with staging(repository, min_free_bytes) as stage:
        stage.publish([version])
