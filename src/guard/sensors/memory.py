"""How much RAM is left: on the machine, or in the cgroup with the least room.

In a container /proc/meminfo describes the host, so the cgroups are read as well. Near a limit this
is polled 200 times a second, so it keeps its files open and parses a few fields only. psutil does
neither, and knows no cgroups.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from guard.core import procfs
from guard.core.units import KIB
from guard.sensors.polled_file import PolledFile


class MemoryReading(NamedTuple):
    total_bytes: int
    available_bytes: int
    held_bytes: int  # the whole machine's anonymous and shared memory, which cannot be dropped


class SystemMemory:
    """Reads total and available RAM, under the tightest cgroup limit if there is one."""

    def __init__(self, root: Path = Path("/")) -> None:
        meminfo = root / "proc/meminfo"
        self._meminfo = PolledFile(meminfo)
        machine_bytes = procfs.fields(procfs.read(str(meminfo))).get("MemTotal", 0)
        limits = map(_CgroupLimit, memory_cgroups(root))
        self._limits = [limit for limit in limits if limit.is_below(machine_bytes)]
        arcstats = root / "proc/spl/kstat/zfs/arcstats"
        self._arcstats = PolledFile(arcstats) if os.path.exists(arcstats) else None

    def read(self) -> MemoryReading:
        """Raises OSError if the machine's own figures cannot be read."""
        data = self._meminfo.read()
        try:
            total = _number(data, b"MemTotal:") * KIB
            available = _number(data, b"MemAvailable:") * KIB
            held = (_number(data, b"AnonPages:") + _number(data, b"Shmem:")) * KIB
        except ValueError as error:
            raise OSError(f"{self._meminfo.path}: {error}") from None
        # Under lxcfs, meminfo is the container's and the cache is the host's, so not part of it.
        available += max(0, min(self._zfs_cache_bytes(), total - available - held))
        for limit in self._limits:
            try:
                limit_bytes, room_bytes = limit.read()
            except (OSError, ValueError):
                continue  # the cgroup was removed, or its limit lifted
            if room_bytes < available:
                total, available = limit_bytes, room_bytes
        return MemoryReading(total, available, held)

    def _zfs_cache_bytes(self) -> int:
        """What ZFS gives back when RAM is short. The kernel leaves it out of MemAvailable."""
        if self._arcstats:
            with suppress(OSError, ValueError):
                data = self._arcstats.read()
                return _number(data, b"size ") - _number(data, b"c_min ")
        return 0


class _CgroupLimit:
    """One cgroup's memory limit, and the room under it."""

    def __init__(self, cgroup: "MemoryCgroup") -> None:
        folder, v2 = cgroup.path, cgroup.version == 2
        self._limit = PolledFile(folder / ("memory.max" if v2 else "memory.limit_in_bytes"))
        self._usage = PolledFile(folder / ("memory.current" if v2 else "memory.usage_in_bytes"))
        self._stat = PolledFile(folder / "memory.stat")
        # Not `file` or `cache`: those include tmpfs and shared memory, which cannot be dropped.
        self._reclaimable = (
            (b"active_file ", b"inactive_file ", b"slab_reclaimable ")
            if v2
            else (b"total_active_file ", b"total_inactive_file ")
        )
        # Version 1 also reports the limits of ancestors that a container cannot see.
        self._has_hidden_limits = cgroup.topmost and not v2

    def is_below(self, machine_bytes: int) -> bool:
        try:
            return self.read()[0] < machine_bytes
        except (OSError, ValueError):
            return False

    def read(self) -> tuple[int, int]:
        """The limit and the room, in bytes. Raises ValueError if the limit is `max`."""
        limit = int(self._limit.read())
        used = int(self._usage.read())
        stat = self._stat.read()
        if self._has_hidden_limits:
            with suppress(ValueError):
                limit = min(limit, _number(stat, b"hierarchical_memory_limit "))
        used -= sum(_number(stat, name) for name in self._reclaimable)
        return limit, max(0, limit - max(0, used))


def _number(data: bytes, name: bytes) -> int:
    """The last number on the line that starts with `name`. Raises ValueError if there is none."""
    start = data.find(b"\n" + name)
    if start < 0:
        raise ValueError(f"no {name.decode().strip(': ')} in it")
    line = data[start + 1 + len(name) : data.index(b"\n", start + 1)]
    return int(line.removesuffix(b" kB").rpartition(b" ")[2])


class MemoryCgroup(NamedTuple):
    path: Path
    version: int
    topmost: bool  # no ancestor of it is visible to this process


def memory_cgroups(root: Path) -> list[MemoryCgroup]:
    """This process's memory cgroup, then each visible ancestor. Empty if none is mounted."""
    rows = (line.split(":", 2) for line in _lines(root / "proc/self/cgroup"))
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    # A controller belongs to one hierarchy, so on a hybrid system version 2 does not have it.
    version, own = (1, paths["memory"]) if "memory" in paths else (2, paths.get(""))
    if own is None or ".." in own.split("/"):  # outside our cgroup namespace
        return []
    for mount_root, mount_point in _mounts(root, version):
        if PurePosixPath(own).is_relative_to(mount_root):
            inside = PurePosixPath(own).relative_to(mount_root)
            return [
                MemoryCgroup(root / mount_point.lstrip("/") / part, version, topmost=not part.parts)
                for part in (inside, *inside.parents)
            ]
    return []


def _mounts(root: Path, version: int) -> list[tuple[str, str]]:
    """For each mount of the memory hierarchy: the cgroup at its root, and its mount point."""
    found = []
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        has_memory_v1 = kind == "cgroup" and "memory" in options
        if (version == 2 and kind == "cgroup2") or (version == 1 and has_memory_v1):
            mount_root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            found.append((mount_root, mount_point))
    return found


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in procfs.read(str(path)).splitlines()]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
