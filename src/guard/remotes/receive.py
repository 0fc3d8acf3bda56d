"""Fetching a checkpoint into the store: only the blocks that it lacks, each of them verified.

This is separate from `pull` because it imports numpy.
"""

from collections.abc import Iterator
from itertools import groupby

from guard.core import permissions
from guard.core.progress import Meter, OnProgress
from guard.core.units import MIB
from guard.remotes.format import PACK_BYTES, CheckpointEntry, Inventory, PackLocation
from guard.remotes.remote import Remote
from guard.remotes.transport import RemoteError
from guard.store import DamagedError, Hold, exchange
from guard.store.blocks import is_intact
from guard.store.records import Version
from guard.store.repository import Repository

_MAX_GAP_BYTES = MIB  # skipping less is not worth another request


def receive(
    remote: Remote,
    entry: CheckpointEntry,
    repository: Repository,
    hold: Hold,
    min_free_bytes: int,
    on_progress: OnProgress,
) -> None:
    """Fetch the files of `hold` into the store, and then write the hold."""
    name = hold.checkpoint.path.rpartition("/")[2]
    lacking = sorted({file.sha256 for file in hold.files if not repository.has_intact(file.sha256)})
    inventory, objects = Inventory(), set(entry.objects)
    for catalog in entry.objects if lacking else ():
        if catalog.endswith(".catalog"):
            inventory.add(catalog, remote.catalog(catalog), objects)
    if inventory.objects_for(lacking) is None:
        raise RemoteError(f"its copy of {name} is incomplete")
    versions = [inventory.versions[sha256][0] for sha256 in lacking]
    mode = permissions.strictest(file.mode for file in hold.files)
    try:
        spans = list(_spans(_locations_to_fetch(repository, inventory, versions)))
        meter = Meter(on_progress, sum(location.size_bytes for span in spans for location in span))
        for span in spans:
            _fetch_span(remote, span, repository, min_free_bytes, mode)
            remote.transferred.add(span[0])
            meter.counter(f"fetching {name}")(sum(location.size_bytes for location in span))
        advance = Meter(on_progress, sum(v.size_bytes for v in versions)).counter(
            f"checking {name}"
        )
        with repository.write_lock(on_progress):
            for version in versions:
                exchange.import_version(repository, version, min_free_bytes, advance)
            repository.write_hold(hold)
    except DamagedError as error:
        raise RemoteError(f"its copy of {name} failed its check: {error}") from None


def _locations_to_fetch(
    repository: Repository, inventory: Inventory, versions: list[Version]
) -> list[tuple[int, PackLocation]]:
    """The blocks to fetch, each with its depth in its chain. Bases come before their deltas."""
    wanted: dict[bytes, tuple[int, PackLocation]] = {}
    for id in {id for version in versions for id in version.blocks()}:
        for depth, location in reversed(list(enumerate(inventory.chain(id)))):
            if location.id in wanted or is_intact(repository.block_file, location.id):
                break
            wanted[location.id] = depth, location
    return sorted(wanted.values())


def _spans(locations: list[tuple[int, PackLocation]]) -> Iterator[list[PackLocation]]:
    """Group the blocks into ranges that one request each can fetch."""
    for _, in_pack in groupby(locations, key=lambda item: (item[0], item[1].pack)):
        span: list[PackLocation] = []
        for _, location in in_pack:
            if span and (
                location.offset - _end(span) > _MAX_GAP_BYTES
                or location.offset - span[0].offset > PACK_BYTES
            ):
                yield span
                span = []
            span.append(location)
        yield span


def _end(span: list[PackLocation]) -> int:
    return span[-1].offset + span[-1].size_bytes


def _fetch_span(
    remote: Remote, span: list[PackLocation], repository: Repository, min_free_bytes: int, mode: int
) -> None:
    start = span[0].offset
    data = memoryview(remote.read(span[0].pack, start, _end(span)))
    coded = [
        exchange.CodedBlock(p.id, p.base, data[p.offset - start :][: p.size_bytes]) for p in span
    ]
    try:
        exchange.import_blocks(repository, coded, min_free_bytes, mode)
    except DamagedError as error:
        raise DamagedError(
            f"{error}. Delete {span[0].pack} there, and push the run again"
        ) from None
