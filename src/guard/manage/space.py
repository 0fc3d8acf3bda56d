"""How much disk space deleting some files and folders frees."""

import fcntl
import os
import stat
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_STAT_BLOCK_BYTES = 512
# From linux/fiemap.h.
_FS_IOC_FIEMAP = 0xC020660B
_HEADER = struct.Struct("=QQIII4x")  # start, length, flags, extents mapped, room for extents
_EXTENT = struct.Struct("=QQQ16xI12x")  # offset in the file, offset on the disk, length, flags
_EXTENT_LAST, _EXTENT_SHARED = 0x1, 0x2000
_EXTENTS_AT_ONCE = 64


def freeable_bytes(paths: Iterable[Path]) -> int:
    """The blocks that these alone take up. Links are not followed, and a missing path takes none.

    A file with a hard link elsewhere frees nothing. Blocks that clones share count once if two of
    these files have them, and otherwise not at all: Linux does not say how many files share them.
    """
    found = {path: status for top in paths for path, status in _tree(os.fspath(top))}
    links = Counter((status.st_dev, status.st_ino) for status in found.values())
    size_bytes = 0
    changes: Counter[tuple[int, int]] = Counter()  # in the number of sharers, by disk and offset
    for path, status in found.items():
        link_count = links.pop((status.st_dev, status.st_ino), 0)
        if link_count < (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink):
            continue
        own_bytes = status.st_blocks * _STAT_BLOCK_BYTES
        for offset, length in _shared_extents(path) if stat.S_ISREG(status.st_mode) else ():
            own_bytes -= length
            changes[status.st_dev, offset] += 1
            changes[status.st_dev, offset + length] -= 1
        size_bytes += max(0, own_bytes)
    sharers = 0
    for start, end in pairwise(sorted(changes)):
        sharers += changes[start]
        size_bytes += end[1] - start[1] if sharers > 1 else 0
    return size_bytes


def _tree(path: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        yield path, (status := os.lstat(path))
        for name in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
            yield from _tree(f"{path}/{name}")


def _shared_extents(path: str) -> Iterator[tuple[int, int]]:
    """The offset on the disk and the length of each part that a clone has too, as on XFS."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        start, flags = 0, 0
        while not flags & _EXTENT_LAST:
            request = bytearray(_HEADER.pack(start, 2**63, 0, 0, _EXTENTS_AT_ONCE))
            request += bytes(_EXTENTS_AT_ONCE * _EXTENT.size)
            fcntl.ioctl(file, _FS_IOC_FIEMAP, request)
            if not (count := _HEADER.unpack_from(request)[3]):
                return
            extents = request[_HEADER.size :][: count * _EXTENT.size]
            for in_file, on_disk, length, flags in _EXTENT.iter_unpack(extents):
                start = in_file + length
                if flags & _EXTENT_SHARED:
                    yield on_disk, length
