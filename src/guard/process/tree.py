"""A run's process tree: finding and signalling all of it.

A process group is not enough, as torchrun gives each rank its own session. The keeper is a
subreaper, so whatever forks, detaches or daemonizes stays below it, and the tree can be walked.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from guard.core import procfs

_MAX_PASSES = 50  # so that a fork bomb cannot keep one call busy forever

_COLLECTIVE_THREADS = (b"pt_nccl", b"pt_gloo", b"gloo_tcp")


class Tree:
    """The processes that `roots` returns, and all their descendants."""

    def __init__(self, roots: Callable[[], list[int]]) -> None:
        self.roots = roots

    def pids(self) -> list[int]:
        """The processes that have not exited, parents first."""
        return list(self.members())

    def members(self) -> dict[int, procfs.Stat]:
        stats = {pid: procfs.stat(pid) for pid in procfs.descendants(*self.roots())}
        return {pid: stat for pid, stat in stats.items() if stat and procfs.alive(stat)}

    def empty(self) -> bool:
        # Twice, because one walk can miss a process that is being reparented to the subreaper.
        return not self.pids() and not self.pids()

    def pause(self) -> None:
        self._signal_all(signal.SIGSTOP)

    def kill(self) -> None:
        self.pause()  # first, or a shell would see its command die and start the next
        # From the bottom up: with no subreaper above, a dead parent's children cannot be found.
        send(signal.SIGKILL, reversed(self.members().items()))
        self._signal_all(signal.SIGKILL)

    def unpause(self, except_for: Collection[int] = ()) -> None:
        members = self.members()
        send(
            signal.SIGCONT,
            [(pid, members[pid]) for pid in reversed(members) if pid not in except_for],
        )

    def _signal_all(self, signum: int) -> None:
        """Signal every process. The tree may fork meanwhile, so repeat until none is new."""
        done: set[int] = set()
        for _ in range(_MAX_PASSES):
            pending, seen, before = self.roots(), set(), len(done)
            for pid in pending:
                if pid not in done and (stat := procfs.stat(pid)):
                    send(signum, [(pid, stat)])
                    done.add(pid)
                seen.add(pid)
                pending += [child for child in procfs.children(pid) if child not in seen]
            if len(done) == before:
                return


def send(signum: int, processes: Iterable[tuple[int, procfs.Stat]]) -> None:
    """Signal each process, unless its pid has been reused since its `Stat` was read."""
    for pid, stat in processes:
        pidfd = open_pidfd(pid)
        with suppress(ProcessLookupError, PermissionError):
            if not procfs.running(pid, stat.start_ticks):
                pass
            elif pidfd is None:
                os.kill(pid, signum)
            else:
                signal.pidfd_send_signal(pidfd, signum)
        if pidfd is not None:
            os.close(pidfd)


def open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):  # it exited, or there are no pidfds (sandboxes, conda)
        return None


def has_several_ranks(pids: list[int]) -> bool:
    """Whether the tree waits in collectives, which time out during a long pause."""
    sizes = (procfs.environment(pid).get("WORLD_SIZE", "") for pid in pids)
    if any(size.isdecimal() and int(size) > 1 for size in sizes):
        return True
    return (
        sum(map(_runs_collective_threads, pids)) > 1
    )  # mp.spawn's ranks set the variable too late


def _runs_collective_threads(pid: int) -> bool:
    """Whether the process runs the threads of a torch.distributed process group."""
    names = (procfs.read(f"/proc/{pid}/task/{tid}/comm") for tid in procfs.threads(pid))
    return any(name.startswith(_COLLECTIVE_THREADS) for name in names)
