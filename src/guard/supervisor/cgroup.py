"""The kernel's backstop: a cgroup for the job, where systemd has delegated one to guard.

    the unit or scope
    ├─ supervisor    guard, the keeper and the helpers
    └─ job-N         the tree of this process's Nth attempt, under memory.max

systemd removes whatever is left of them when the unit ends.
"""

import functools
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress

from guard.core import procfs
from guard.core.units import MIB
from guard.policy.limits import reserve_bytes
from guard.policy.memory import ROOM_TO_SAVE
from guard.runs.records import Limits
from guard.supervisor.delegation import cgroup_of, delegated_cgroup

_MARGIN_BYTES = 256 * MIB  # for what the job can gain between two of guard's readings
_STEP_BYTES = 64 * MIB  # memory.max moves by no less, so that it is seldom written

_attempts = itertools.count(1)


class JobCgroup:
    def __init__(self, path: str, limits: Limits, ram_total_bytes: int) -> None:
        """Raises OSError if the cgroup cannot be made."""
        self._path, self._limits, self._ram_total_bytes = path, limits, ram_total_bytes
        self._max_bytes: int | None = None
        self._ram_counts = True
        self.procs_file = f"{path}/cgroup.procs"
        os.mkdir(path)
        self._place_backstop(uncounted_bytes=0)

    def ram_bytes(self) -> int | None:
        """What the kernel cannot drop, or None with nobody inside. Keeps memory.max in step."""
        stat, charged = self._counters("memory.stat"), procfs.read(f"{self._path}/memory.current")
        if not (stat and charged and self._counters("cgroup.events").get("populated")):
            return None
        held_bytes = stat["anon"] + stat["shmem"]
        with suppress(OSError):
            self._place_backstop(uncounted_bytes=max(0, int(charged) - held_bytes))
        return held_bytes

    def enforce_max_ram(self, enforced: bool) -> None:
        """Not while the RAM holds a parked run's VRAM."""
        if enforced != self._ram_counts:
            self._ram_counts = enforced
            self.ram_bytes()

    def holds(self, pids: Iterable[int]) -> bool:
        """Whether the counters cover them all. A snap, for one, moves to a scope of its own."""
        unlisted = set(pids).difference(map(int, procfs.read(self.procs_file).split()))
        return all(
            f"{cgroup_of(pid)}/".startswith(f"{self._path}/") or not procfs.running(pid)
            for pid in unlisted
        )

    def oom_killed(self) -> bool:
        return self._counters("memory.events").get("oom_kill", 0) > 0

    def kill(self) -> None:
        with suppress(OSError):  # Linux before 5.14 has no such file
            _write(f"{self._path}/cgroup.kill", 1)

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)

    def _counters(self, name: str) -> dict[str, int]:
        return procfs.fields(procfs.read(f"{self._path}/{name}"))

    def _place_backstop(self, uncounted_bytes: int) -> None:
        """Just behind the points at which guard itself would kill.

        memory.max also covers page cache and page tables, which --max-ram does not. If it did not
        make room for them, a dataset larger than the limit would be read from disk every epoch.
        """
        bounds = []
        if self._ram_counts and (limit_bytes := self._limits.max_ram_bytes):
            allowance_bytes = uncounted_bytes // _STEP_BYTES * _STEP_BYTES + _MARGIN_BYTES
            bounds.append(int(limit_bytes * ROOM_TO_SAVE) + allowance_bytes)
        if (reserve := reserve_bytes(self._limits, self._ram_total_bytes)) is not None:
            bounds.append(self._ram_total_bytes - reserve // 3)
        if (max_bytes := min(bounds, default=None)) != self._max_bytes:
            _write(f"{self._path}/memory.max", max_bytes or "max")
            self._max_bytes = max_bytes


def claim(limits: Limits, ram_total_bytes: int) -> JobCgroup | None:
    """A new cgroup for one attempt, or None where none is to be had."""
    with suppress(OSError):
        if home := _settle(os.getpid()):
            return JobCgroup(f"{home}/job-{next(_attempts)}", limits, ram_total_bytes)
    return None


@functools.cache
def _settle(pid: int) -> str | None:
    """Once a process, move to a leaf: only a cgroup with no members can limit its children."""
    with suppress(OSError):
        if home := delegated_cgroup():
            os.makedirs(f"{home}/supervisor", exist_ok=True)
            _write(f"{home}/supervisor/cgroup.procs", pid)
            _write(f"{home}/cgroup.subtree_control", "+memory")
            return home
    return None


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())
