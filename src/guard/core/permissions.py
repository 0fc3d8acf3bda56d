"""The permissions for a copy of a file, so that nobody can read it who cannot read the original."""

import os
import stat
from collections.abc import Iterable
from functools import reduce
from operator import and_
from pathlib import Path

DEFAULT = 0o666  # as for any new file; the umask applies to every mode here

_OWNER = stat.S_IRUSR | stat.S_IWUSR


def for_copy(original: Path | str, place: Path) -> int | None:
    """The mode for a copy somewhere under the folder `place`. None if there is no such file.

    A closed folder around the original counts, unless it is around `place` too or is the home.
    """
    path, *above = _and_above(original)
    shared = {*_and_above(place), *_and_above(os.path.expanduser("~"))}
    try:
        found = os.stat(path)
        folders = [os.stat(folder) for folder in above if folder not in shared]
        parent = place.stat() if place.exists() else None
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    group = parent.st_gid if parent and parent.st_mode & stat.S_ISGID else os.getegid()
    mode = found.st_mode & 0o777 | stat.S_IRUSR
    gates = [(found, stat.S_IROTH), *((folder, stat.S_IXOTH) for folder in folders)]
    for gate, others in gates:
        if not gate.st_mode & others:
            is_open_to_group = gate.st_gid == group and gate.st_mode & others << 3
            mode &= 0o770 if is_open_to_group else 0o700
    return mode


def strictest(modes: Iterable[int | None]) -> int:
    """The mode for one file that holds the contents of several. Unknown modes do not count."""
    return reduce(and_, (mode for mode in modes if mode is not None), DEFAULT) | _OWNER


def _and_above(path: Path | str) -> list[str]:
    """The real path, and then each folder up to the root."""
    paths = [os.path.realpath(path)]
    while (folder := os.path.dirname(paths[-1])) != paths[-1]:
        paths.append(folder)
    return paths
