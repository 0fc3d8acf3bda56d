"""The kernel's backstop: a cgroup for the job, where systemd has delegated one to guard."""

import os
from contextlib import suppress

from guard.core import procfs
from guard.core.units import MIB
from guard.policy.limits import reserve_bytes
from guard.policy.memory import ROOM_TO_SAVE
from guard.runs.records import Limits

_ROOT = "/sys/fs/cgroup"
_KERNEL_SHARE_BYTES = 256 * MIB  # page tables and working page cache are charged too


class JobCgroup:
    def __init__(self, path: str) -> None:
        self._path = path
        self.procs_file = f"{path}/cgroup.procs"

    def ram_bytes(self) -> int | None:
        counters = procfs.fields(procfs.read(f"{self._path}/memory.stat"))
        return counters["anon"] + counters["shmem"] if counters else None

    def oom_killed(self) -> bool:
        return procfs.fields(procfs.read(f"{self._path}/memory.events")).get("oom_kill", 0) > 0

    def kill(self) -> None:
        with suppress(OSError):
            _write(f"{self._path}/cgroup.kill", 1)

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)


def claim(limits: Limits, ram_total_bytes: int) -> JobCgroup | None:
    """Move guard to a leaf and make one for the job beside it, or else return None."""
    own = procfs.read("/proc/self/cgroup").decode().rstrip("\n")
    path = _ROOT + own.removeprefix("0::").removesuffix("/supervisor")
    if not own.startswith("0::") or not _delegated(path):
        return None
    if set(procfs.read(f"{path}/cgroup.procs").split()) - {b"%d" % os.getpid()}:
        return None
    try:
        for leaf in ("supervisor", "job"):
            os.makedirs(f"{path}/{leaf}", exist_ok=True)
        _write(f"{path}/supervisor/cgroup.procs", 0)
        _write(f"{path}/cgroup.subtree_control", "+memory")
        _write(f"{path}/job/memory.max", _backstop_bytes(limits, ram_total_bytes) or "max")
    except OSError:
        return None
    return JobCgroup(f"{path}/job")


def _backstop_bytes(limits: Limits, ram_total_bytes: int) -> int | None:
    """Just behind the points at which guard itself would kill."""
    bounds = []
    if limits.max_ram_bytes:
        bounds.append(int(limits.max_ram_bytes * ROOM_TO_SAVE) + _KERNEL_SHARE_BYTES)
    if (reserve := reserve_bytes(limits, ram_total_bytes)) is not None:
        bounds.append(ram_total_bytes - reserve // 3)
    return min(bounds, default=None)


def _delegated(path: str) -> bool:
    with suppress(OSError):
        return os.getxattr(path, "user.delegate") == b"1"
    return False


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())
