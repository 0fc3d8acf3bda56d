"""Free disk space."""

import os
from collections.abc import Iterable

from guard.policy.readings import Disk


def read_disks(folders: Iterable[str]) -> list[Disk]:
    """The space under each folder. One that is gone is read through its nearest parent."""
    return [disk for folder in folders if (disk := _read(folder))]


def _read(folder: str) -> Disk | None:
    path = folder
    while True:
        try:
            space = os.statvfs(path)
            break
        except FileNotFoundError:
            path = os.path.dirname(path)
        except OSError:
            return None
    if not space.f_blocks:  # FUSE mounts of object stores report no size at all
        return None
    return Disk(folder, space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize)
