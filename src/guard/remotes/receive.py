"""Fetching a checkpoint into the store: only the blocks that it lacks, and all of them checked."""

from collections.abc import Iterator
from itertools import groupby

from guard.core.progress import Meter, OnProgress
from guard.core.units import MIB
from guard.remotes.format import PACK_BYTES, CheckpointEntry, Inventory, PackLocation
from guard.remotes.remote import Remote
from guard.remotes.transport import RemoteError
from guard.store import DamagedError, Hold, exchange
from guard.store.blocks import is_intact
from guard.store.records import Version
from guard.store.repository import Repository

_LARGEST_GAP_BYTES = MIB  # skipping less does not repay another request


def receive(
    remote: Remote,
    entry: CheckpointEntry,
    disk: Repository,
    hold: Hold,
    min_free_bytes: int,
    on_progress: OnProgress,
) -> None:
    """Take the hold, once the store has all of its files."""
    name = hold.checkpoint.path.rpartition("/")[2]
    lacking = sorted({file.sha256 for file in hold.files if not disk.has_intact(file.sha256)})
    inventory, objects = Inventory(), set(entry.objects)
    for catalog in entry.objects if lacking else ():
        if catalog.endswith(".catalog"):
            inventory.add(catalog, remote.catalog(catalog), objects)
    if inventory.objects_for(lacking) is None:
        raise RemoteError(f"its copy of {name} is incomplete")
    versions = [inventory.versions[sha256][0] for sha256 in lacking]
    try:
        spans = list(_spans(_places(disk, inventory, versions)))
        meter = Meter(on_progress, sum(place.size_bytes for span in spans for place in span))
        for span in spans:
            _take(remote, span, disk, min_free_bytes)
            remote.moved.add(span[0])
            meter.counter(f"fetching {name}")(sum(place.size_bytes for place in span))
        advance = Meter(on_progress, sum(v.size_bytes for v in versions)).counter(
            f"checking {name}"
        )
        with disk.write_lock(on_progress):
            for version in versions:
                exchange.import_version(disk, version, min_free_bytes, advance)
            disk.write_hold(hold)
    except DamagedError as error:
        raise RemoteError(f"its copy of {name} failed its check: {error}") from None


def _places(
    disk: Repository, inventory: Inventory, versions: list[Version]
) -> list[tuple[int, PackLocation]]:
    """What to fetch, with its depth. Bases come before what stands on them."""
    wanted: dict[bytes, tuple[int, PackLocation]] = {}
    for id in {id for version in versions for id in version.blocks()}:
        for depth, place in reversed(list(enumerate(inventory.chain(id)))):
            if place.id in wanted or is_intact(disk.block_file, place.id):
                break
            wanted[place.id] = depth, place
    return sorted(wanted.values())


def _spans(places: list[tuple[int, PackLocation]]) -> Iterator[list[PackLocation]]:
    """Runs of blocks that one request can fetch."""
    for _, in_pack in groupby(places, key=lambda item: (item[0], item[1].pack)):
        span: list[PackLocation] = []
        for _, place in in_pack:
            if span and (
                place.offset - _end(span) > _LARGEST_GAP_BYTES
                or place.offset - span[0].offset > PACK_BYTES
            ):
                yield span
                span = []
            span.append(place)
        yield span


def _end(span: list[PackLocation]) -> int:
    return span[-1].offset + span[-1].size_bytes


def _take(remote: Remote, span: list[PackLocation], disk: Repository, min_free_bytes: int) -> None:
    start = span[0].offset
    data = memoryview(remote.read(span[0].pack, start, _end(span)))
    coded = [
        exchange.CodedBlock(p.id, p.base, data[p.offset - start :][: p.size_bytes]) for p in span
    ]
    try:
        exchange.import_blocks(disk, coded, min_free_bytes)
    except DamagedError as error:
        raise DamagedError(
            f"{error}. Delete {span[0].pack} there, and push the run again"
        ) from None
