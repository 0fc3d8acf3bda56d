"""The RAM and CPU time that a process tree uses, read cheaply.

Only PSS (proportional set size) counts shared pages once, but reading it takes 15 ms for each GiB
mapped and stalls the target. So it is measured rarely, and in between the figure is extrapolated
from counters that cost microseconds.
"""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from guard.core import procfs
from guard.core.units import MIB
from guard.policy.readings import Ram
from guard.sensors.polled_file import PolledFile

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FULL_WALK_EVERY_S = 20.0
_MAX_DRIFT_BYTES = 32 * MIB  # two estimates further apart than this call for a measurement

# The wait between measurements, as a multiple of the CPU time that the last one took.
_WAIT_FACTOR = 3000
_WAIT_FACTOR_IN_DOUBT = 300
_WAIT_FACTOR_NEAR_LIMIT = 10


class _Counters(NamedTuple):
    cpu_ns: int
    anonymous_bytes: int
    resident_bytes: int


class TreeUsage:
    """Tracks the processes under `roots()`. `read` and `measure` may each have their own thread."""

    def __init__(self, roots: Callable[[], list[int]], machine_held_bytes: int | None) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._members: dict[int, _Counters] = {}
        self._loadavg, self._newest_pid = PolledFile(Path("/proc/loadavg")), b""
        self._walked_at_s = -_FULL_WALK_EVERY_S
        self._estimate_bytes = self._measured_bytes = 0
        self._held_bytes = self._held_when_measured = machine_held_bytes or 0
        self._measured_at_s = time.monotonic()
        self._cost_s = 0.0
        self._in_doubt = False
        self.cpu_s = 0.0

    @property
    def pids(self) -> list[int]:
        return list(self._members)

    def read(self, machine_held_bytes: int | None) -> Ram:
        """Estimate the tree's RAM from the cheap counters, with a lower and an upper bound.

        `machine_held_bytes` is the whole machine's anonymous and shared memory, the only cheap
        figure that grows when a forked page is copied on write.
        """
        with self._lock:
            before = self._members
            self._refresh()
            held = machine_held_bytes or self._held_bytes
            self._extrapolate(before, held - self._held_bytes)
            self._held_bytes = held
            return self._bounds()

    def _refresh(self) -> None:
        """Bring `pids` and `cpu_s` up to date.

        A process that has used no CPU has neither grown nor forked, and nothing has forked while
        the machine's newest pid stays the same.
        """
        newest_pid = self._loadavg.read().rpartition(b" ")[2]
        forked, self._newest_pid = newest_pid != self._newest_pid, newest_pid
        before, now_s = self._members, time.monotonic()
        if is_full_walk := now_s - self._walked_at_s >= _FULL_WALK_EVERY_S:
            self._walked_at_s = now_s
        pending = self._roots() if is_full_walk else [*before, *(self._roots() if forked else ())]
        members: dict[int, _Counters] = {}
        for pid in pending:
            if pid in members or (cpu_ns := _cpu_ns(pid)) is None:
                continue
            known = before.get(pid)
            if known and known.cpu_ns == cpu_ns and not is_full_walk:
                members[pid] = known
                continue
            members[pid] = _counters(pid, cpu_ns)
            self.cpu_s += max(0, cpu_ns - (known.cpu_ns if known else 0)) / 1e9
            if forked or is_full_walk:
                pending += procfs.children(pid)
        self._members = members

    def measurement_due(self) -> bool:
        waited_s = time.monotonic() - self._measured_at_s
        if self._in_doubt:
            return waited_s >= max(1.0, self._cost_s * _WAIT_FACTOR_IN_DOUBT)
        return waited_s >= max(30.0, self._cost_s * _WAIT_FACTOR)

    def measure(self, *, decisive: bool) -> Ram:
        """Measure by PSS the memory that the kernel cannot drop, with shared pages counted once.

        `decisive` means that a limit depends on the result, and the tree is usually paused for it.
        Only then is the result also given as the lower bound.
        """
        began_s = time.thread_time()
        pids = procfs.descendants(*self._roots())
        shares = {pid: _proportional_bytes(pid) for pid in pids if not _is_vforked(pid)}
        if pids != procfs.descendants(*self._roots()):
            # A fork or an exit shifts shares between readings, and could count a page twice.
            return self._accept_as_estimate(sum(shares.values()))
        with self._lock:
            self._refresh()
            total = self._estimate_bytes = self._measured_bytes = sum(shares.values())
            self._held_when_measured = self._held_bytes
            self._measured_at_s, self._cost_s = time.monotonic(), time.thread_time() - began_s
            self._in_doubt = False
            floor = total if decisive else min(total, self._bounds().at_least_bytes)
        return Ram(total, floor, total)

    def _accept_as_estimate(self, total_bytes: int) -> Ram:
        with self._lock:
            self._estimate_bytes, self._in_doubt = total_bytes, True
            self._measured_at_s = time.monotonic()
            return self._bounds()

    def _extrapolate(self, before: dict[int, _Counters], machine_growth_bytes: int) -> None:
        now = self._members
        growth = sum(
            c.anonymous_bytes - before[p].anonymous_bytes for p, c in now.items() if p in before
        )
        if now.keys() != before.keys():
            # A new process may share its parent's pages; the machine's growth shows which are new.
            added = sum(now[pid].anonymous_bytes for pid in now.keys() - before.keys())
            removed = sum(before[pid].anonymous_bytes for pid in before.keys() - now.keys())
            growth += min(max(machine_growth_bytes - growth, -removed), added)
            self._in_doubt = True
        self._estimate_bytes += growth

    def _bounds(self) -> Ram:
        floor = max((c.anonymous_bytes for c in self._members.values()), default=0)
        ceiling = sum(c.resident_bytes for c in self._members.values())
        estimate = self._estimate_bytes = min(max(self._estimate_bytes, floor), ceiling)
        # What the tree holds if all of the machine's growth since the measurement is its own.
        if_all_ours = self._measured_bytes + self._held_bytes - self._held_when_measured
        if_all_ours = min(max(if_all_ours, floor), ceiling)
        self._in_doubt |= abs(if_all_ours - estimate) > _MAX_DRIFT_BYTES
        # A high upper bound triggers a measurement, and another program's growth can cause one.
        # Withholding it for a while bounds the share of time that such false alarms take.
        if time.monotonic() - self._measured_at_s < self._cost_s * _WAIT_FACTOR_NEAR_LIMIT:
            return Ram(estimate, floor, estimate)
        return Ram(estimate, floor, max(estimate, if_all_ours))


def _cpu_ns(pid: int) -> int | None:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    except OSError:
        return None


def _counters(pid: int, cpu_ns: int) -> _Counters:
    pages = procfs.read(f"/proc/{pid}/statm").split()
    resident, shared = (int(pages[1]), int(pages[2])) if pages else (0, 0)
    return _Counters(cpu_ns, (resident - shared) * _PAGE_BYTES, resident * _PAGE_BYTES)


def _is_vforked(pid: int) -> bool:
    """Whether the process is between vfork and exec, when it reports all of its parent's PSS.

    `subprocess` starts children that way. A plain fork differs from its parent at once, because
    it gets no page tables for mapped files.
    """
    if (stat := procfs.stat(pid)) is None:
        return False
    order = (stat.parent, pid, stat.parent)
    before, own, after = (procfs.read(f"/proc/{p}/statm").split()[0:3:2] for p in order)
    return own in (before, after) and not stat.has_execed


def _proportional_bytes(pid: int) -> int:
    """The process's PSS without mapped files, which the kernel can drop."""
    rollup = procfs.fields(procfs.read(f"/proc/{pid}/smaps_rollup"))
    if "Pss_Anon" in rollup:
        return rollup["Pss_Anon"] + rollup["Pss_Shmem"]
    return _counters(pid, 0).anonymous_bytes  # smaps is closed to us
