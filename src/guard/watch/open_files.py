"""Which files processes hold open for writing. The keeper imports this, so it stays light."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator

_NOT_ON_A_DISK = ("/dev/", "/proc/", "/sys/")


def being_written(pids: Iterable[int], matches: Callable[[str], bool]) -> dict[str, int]:
    """The size of each file that these processes have open for writing, if its path `matches`."""
    return {path: found.st_size for path, found in open_for_writing(pids) if matches(path)}


def open_for_writing(pids: Iterable[int]) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of each regular file that these processes have open for writing."""
    for pid in pids:
        try:
            folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            continue
        try:
            yield from filter(None, (_writable_file(folder, name) for name in os.listdir(folder)))
        except OSError:
            pass  # it exited meanwhile
        finally:
            os.close(folder)


def _writable_file(folder: int, descriptor: str) -> tuple[str, os.stat_result] | None:
    """The file behind one entry of /proc/PID/fd, if it is a regular file open for writing."""
    try:
        path = os.readlink(descriptor, dir_fd=folder)
        if path[0] != "/" or (path.startswith(_NOT_ON_A_DISK) and path[:9] != "/dev/shm/"):
            return None
        # The link's own permissions mirror how the file was opened, which saves reading fdinfo.
        if not os.lstat(descriptor, dir_fd=folder).st_mode & stat.S_IWUSR:
            return None
        found = os.stat(descriptor, dir_fd=folder)
    except OSError:
        return None
    return (path, found) if stat.S_ISREG(found.st_mode) and found.st_nlink else None
