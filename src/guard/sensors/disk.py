"""Free space on the disks that a run writes to."""

import os
from collections.abc import Iterable

from guard.policy.readings import Disk


def read_disks(folders: Iterable[str]) -> list[Disk]:
    """Read the filesystem of each folder, or of its nearest parent if the folder is gone.

    A filesystem that cannot be read is left out.
    """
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
