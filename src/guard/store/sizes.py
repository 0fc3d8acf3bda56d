"""`size`: what each stage saves."""

import os
from contextlib import suppress
from pathlib import Path

from guard.store.disk import Disk
from guard.store.errors import NotStoredError
from guard.store.history import is_under
from guard.store.holds import place_of
from guard.store.pieces import block_sizes
from guard.store.records import Version, split_ids
from guard.store.results import Sizes


def measure(disk: Disk, path: Path | None) -> Sizes:
    files = [file for commit in disk.read_commits() for file in commit.files]
    files += [entry.file for entry in disk.read_index().files]
    copies = {(disk.project / file.path, file.sha256) for file in files}
    copies |= {
        (place_of(disk, h, file), file.sha256) for h in disk.read_holds() for file in h.files
    }
    hashes = [sha for place, sha in copies if path is None or is_under(disk, str(place), path)]
    if path is not None and not hashes:
        raise NotStoredError(f"the store has no version of {path}")
    original_bytes = 0
    whole: dict[bytes, int] = {}
    kept: dict[bytes, float] = {}
    needed: set[bytes] = set()
    for version in filter(None, map(disk.find_version, hashes)):
        original_bytes += version.size_bytes
        needed.update(version.needs())
        for id, size_bytes, fraction in _blocks(version):
            whole[id] = size_bytes
            kept[id] = max(kept.get(id, 0), size_bytes * fraction)
    if path is None:
        stored = [f"{folder}/{name}" for folder, _, names in os.walk(disk.path) for name in names]
    else:
        stored = [
            *map(disk.block_file, needed),
            *(str(disk.version_file(sha)) for sha in set(hashes)),
        ]
    return Sizes(
        versions=len(hashes),
        original_bytes=original_bytes,
        deduplicated_bytes=sum(whole.values()),
        sparsified_bytes=round(sum(kept.values())),
        compressed_bytes=sum(map(_size_bytes, stored)),
    )


def _blocks(version: Version) -> list[tuple[bytes, int, float]]:
    """Each block's id, its size, and the fraction of its values that were kept."""
    lossy = version.lossy
    fractions = {loss.name: lossy.fraction for loss in lossy.tensors} if lossy else {}
    rest_bytes = version.size_bytes - sum(extent.size_bytes for extent in version.extents)
    streams = [(e.blocks, e.size_bytes, fractions.get(e.name, 1.0)) for e in version.extents]
    return [
        (id, size_bytes, fraction)
        for packed, total_bytes, fraction in (*streams, (version.rest, rest_bytes, 1.0))
        for id, size_bytes in zip(split_ids(packed), block_sizes(total_bytes), strict=True)
    ]


def _size_bytes(path: str) -> int:
    with suppress(FileNotFoundError):  # others may be at work
        return os.stat(path).st_size
    return 0
