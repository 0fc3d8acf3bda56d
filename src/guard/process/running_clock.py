"""A clock for a stop's time limits, which leaves out the time that the tree waited for a core.

On a busy machine a trainer or its loader workers may get little CPU. By the wall clock its save
would look abandoned, and its grace would run out before it reached the end of a step.
"""

import time

from guard.core import procfs

_MIN_CPU_SHARE = 0.1


class RunningClock:
    """Monotonic seconds, which fall behind the wall clock by at most `max_lag_s`."""

    def __init__(self, max_lag_s: float) -> None:
        self._max_lag_s, self._lag_s = max_lag_s, 0.0
        self._ticked_at_s = time.monotonic()
        self._ran_ns: dict[int, int] = {}

    @property
    def now_s(self) -> float:
        return self._ticked_at_s - self._lag_s

    def tick(self, members: dict[int, procfs.Stat], *, is_writing: bool) -> None:
        """Advance. While a process wants a core, only the CPU time that the tree gets counts.

        If the tree `is_writing`, the same goes for a wait on the disk, as in a long fsync.
        """
        wall_s, before = time.monotonic(), self._ran_ns
        self._ran_ns = {pid: times[0] for pid in members if (times := _ran_and_waited_ns(pid))}
        states = {members[pid].state for pid in self._ran_ns}
        if before and ("R" in states or (is_writing and "D" in states)):
            ran_s = sum(ns - before.get(pid, 0) for pid, ns in self._ran_ns.items()) / 1e9
            lost_s = max(0.0, wall_s - self._ticked_at_s - max(0.0, ran_s))
            self._lag_s = min(self._max_lag_s, self._lag_s + lost_s)
        self._ticked_at_s = wall_s


def cpu_share(members: dict[int, procfs.Stat]) -> float:
    """Of those that want a core now, the least share that one has got of the time it asked for."""
    runnable = (pid for pid, stat in members.items() if stat.state == "R")
    times = filter(None, map(_ran_and_waited_ns, runnable))
    shares = (ran_ns / (ran_ns + waited_ns) for ran_ns, waited_ns in times)
    return max(_MIN_CPU_SHARE, min(shares, default=1.0))


def _ran_and_waited_ns(pid: int) -> tuple[int, int] | None:
    """Of the main thread. None if it has exited, or the kernel keeps no such figures."""
    fields = [int(field) for field in procfs.read(f"/proc/{pid}/schedstat").split()]
    return (fields[0], fields[1]) if fields and fields[0] else None
