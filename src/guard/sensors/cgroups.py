"""Where this process's memory cgroup and its ancestors are mounted."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from guard.core import procfs


class Cgroup(NamedTuple):
    path: Path
    version: int
    topmost: bool  # of those that can be seen from here


def memory_cgroups(root: Path) -> list[Cgroup]:
    """Our own first, then each ancestor that is visible. Empty if none is mounted."""
    rows = (line.split(":", 2) for line in _lines(root / "proc/self/cgroup"))
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    # A controller belongs to one hierarchy, so on a hybrid system version 2 does not have it.
    version, own = (1, paths["memory"]) if "memory" in paths else (2, paths.get(""))
    if own is None or ".." in own.split("/"):  # outside our cgroup namespace
        return []
    for shown, mount_point in _mounts(root, version):
        if PurePosixPath(own).is_relative_to(shown):
            inside = PurePosixPath(own).relative_to(shown)
            return [
                Cgroup(root / mount_point.lstrip("/") / part, version, topmost=not part.parts)
                for part in (inside, *inside.parents)
            ]
    return []


def _mounts(root: Path, version: int) -> list[tuple[str, str]]:
    """The cgroup that each mount of that hierarchy shows, and where."""
    found = []
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind == "cgroup2" if version == 2 else kind == "cgroup" and "memory" in options:
            shown, mount_point = map(_unescaped, mount.split(" ")[3:5])
            found.append((shown, mount_point))
    return found


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in procfs.read(str(path)).splitlines()]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
