"""The RAM and CPU that a process tree uses, for next to nothing.

Only PSS counts shared pages once, but it takes 15 ms for each GiB mapped and stalls the target.
So it is measured rarely, and in between carried forward with counters that cost microseconds.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from guard.core import procfs
from guard.core.units import MIB
from guard.policy.readings import Ram

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FULL_WALK_EVERY_S = 20.0
_DRIFT_BYTES = 32 * MIB

# Seconds between measurements for each second that one takes.
_RATION_IN_DOUBT, _RATION_OTHERWISE, _RATION_OF_ALARMS = 300, 3000, 10


class _Counters(NamedTuple):
    cpu_ns: int
    anonymous_bytes: int
    resident_bytes: int


class TreeUsage:
    """`read` and `measure` may be called from a thread each."""

    def __init__(self, roots: Callable[[], list[int]], machine_held_bytes: int | None) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._members: dict[int, _Counters] = {}
        self._newest_pid = b""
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
        """`machine_held_bytes` is all anonymous and shared memory. It alone shows copy-on-write."""
        with self._lock:
            before = self._members
            self._refresh()
            held = machine_held_bytes or self._held_bytes
            self._carry_forward(before, held - self._held_bytes)
            self._held_bytes = held
            return self._range()

    def _refresh(self) -> None:
        """Bring `pids` and `cpu_s` up to date.

        A process that has used no CPU has neither grown nor forked, and nothing has forked while
        the machine's newest pid stays the same.
        """
        newest_pid = procfs.read("/proc/loadavg").rpartition(b" ")[2]
        forked, self._newest_pid = newest_pid != self._newest_pid, newest_pid
        before, now_s = self._members, time.monotonic()
        if everything := now_s - self._walked_at_s >= _FULL_WALK_EVERY_S:
            self._walked_at_s = now_s
        pending = self._roots() if everything else [*before, *(self._roots() if forked else ())]
        members: dict[int, _Counters] = {}
        for pid in pending:
            if pid in members or (cpu_ns := _cpu_ns(pid)) is None:
                continue
            known = before.get(pid)
            if known and known.cpu_ns == cpu_ns and not everything:
                members[pid] = known
                continue
            members[pid] = _counters(pid, cpu_ns)
            self.cpu_s += max(0, cpu_ns - (known.cpu_ns if known else 0)) / 1e9
            if forked or everything:
                pending += procfs.children(pid)
        self._members = members

    def measurement_due(self) -> bool:
        waited_s = time.monotonic() - self._measured_at_s
        if self._in_doubt:
            return waited_s >= max(1.0, self._cost_s * _RATION_IN_DOUBT)
        return waited_s >= max(30.0, self._cost_s * _RATION_OTHERWISE)

    def measure(self, *, decisive: bool) -> Ram:
        """The memory that the kernel cannot drop, with shared pages counted once.

        Only a measurement that was asked for to decide, as a rule of a frozen tree, is certain.
        """
        began_s = time.thread_time()
        pids = procfs.descendants(*self._roots())
        shares = {pid: _proportional_bytes(pid) for pid in pids if not _borrows_memory(pid)}
        if pids != procfs.descendants(*self._roots()):
            # A fork or an exit shifts shares between readings, and could count a page twice.
            return self._unsettled(sum(shares.values()))
        with self._lock:
            self._refresh()
            total = self._estimate_bytes = self._measured_bytes = sum(shares.values())
            self._held_when_measured = self._held_bytes
            self._measured_at_s, self._cost_s = time.monotonic(), time.thread_time() - began_s
            self._in_doubt = False
            floor = total if decisive else min(total, self._range().at_least_bytes)
        return Ram(total, floor, total)

    def _unsettled(self, total_bytes: int) -> Ram:
        with self._lock:
            self._estimate_bytes, self._in_doubt = total_bytes, True
            self._measured_at_s = time.monotonic()
            return self._range()

    def _carry_forward(self, before: dict[int, _Counters], machine_growth_bytes: int) -> None:
        now = self._members
        growth = sum(
            c.anonymous_bytes - before[p].anonymous_bytes for p, c in now.items() if p in before
        )
        if now.keys() != before.keys():
            # A newcomer's pages may be its parent's. The machine's growth tells how many are new.
            came = sum(now[pid].anonymous_bytes for pid in now.keys() - before.keys())
            went = sum(before[pid].anonymous_bytes for pid in before.keys() - now.keys())
            growth += min(max(machine_growth_bytes - growth, -went), came)
            self._in_doubt = True
        self._estimate_bytes += growth

    def _range(self) -> Ram:
        floor = max((c.anonymous_bytes for c in self._members.values()), default=0)
        ceiling = sum(c.resident_bytes for c in self._members.values())
        estimate = self._estimate_bytes = min(max(self._estimate_bytes, floor), ceiling)
        if_all_ours = self._measured_bytes + self._held_bytes - self._held_when_measured
        if_all_ours = min(max(if_all_ours, floor), ceiling)
        self._in_doubt |= abs(if_all_ours - estimate) > _DRIFT_BYTES
        # Another program's growth raises false alarms, so they get a bounded share of the time.
        if time.monotonic() - self._measured_at_s < self._cost_s * _RATION_OF_ALARMS:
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


def _borrows_memory(pid: int) -> bool:
    """Between vfork and exec, as under `subprocess`, a child reports all of its parent's PSS.

    A fork differs from its parent at once, because it gets no page tables for mapped files.
    """
    if (stat := procfs.stat(pid)) is None:
        return False
    order = (stat.parent, pid, stat.parent)
    before, own, after = (procfs.read(f"/proc/{p}/statm").split()[0:3:2] for p in order)
    return own in (before, after) and not stat.has_execed


def _proportional_bytes(pid: int) -> int:
    """Mapped files are left out: PSS has them too, but the kernel can drop them."""
    rollup = procfs.fields(procfs.read(f"/proc/{pid}/smaps_rollup"))
    if "Pss_Anon" in rollup:
        return rollup["Pss_Anon"] + rollup["Pss_Shmem"]
    return _counters(pid, 0).anonymous_bytes  # one that we may not inspect
