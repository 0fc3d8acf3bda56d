"""A run's processes, and signalling all of them.

A process group is not enough, as torchrun gives each rank its own session. The keeper is a
subreaper, so whatever forks, detaches or daemonizes stays below it, and the tree can be walked.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from guard.core import procfs

_MOST_PASSES = 50  # against a fork bomb; the next call carries on


class Tree:
    def __init__(self, roots: Callable[[], list[int]]) -> None:
        self.roots = roots

    def pids(self) -> list[int]:
        """Those that have not exited, parents first."""
        return list(self.members())

    def members(self) -> dict[int, procfs.Stat]:
        stats = {pid: procfs.stat(pid) for pid in procfs.descendants(*self.roots())}
        return {pid: stat for pid, stat in stats.items() if stat and procfs.alive(stat)}

    def empty(self) -> bool:
        # One walk can miss a process that is being handed to the subreaper just then.
        return not self.pids() and not self.pids()

    def freeze(self) -> None:
        self._signal_all(signal.SIGSTOP)

    def kill(self) -> None:
        self.freeze()  # first, or a shell would see its command die and start the next
        # From the bottom up: with no subreaper above, a dead parent's children are lost to view.
        send(signal.SIGKILL, reversed(self.members().items()))
        self._signal_all(signal.SIGKILL)

    def thaw(self, but: Collection[int] = ()) -> None:
        members = self.members()
        send(signal.SIGCONT, [(pid, members[pid]) for pid in reversed(members) if pid not in but])

    def _signal_all(self, number: int) -> None:
        """Walk until a pass finds nobody new, because the tree may fork meanwhile."""
        done: set[int] = set()
        for _ in range(_MOST_PASSES):
            pending, seen, before = self.roots(), set(), len(done)
            for pid in pending:
                if pid not in done and (stat := procfs.stat(pid)):
                    send(number, [(pid, stat)])
                    done.add(pid)
                seen.add(pid)
                pending += [child for child in procfs.children(pid) if child not in seen]
            if len(done) == before:
                return


def send(number: int, processes: Iterable[tuple[int, procfs.Stat]]) -> None:
    """Signal each process, unless its pid has since passed to another."""
    for pid, stat in processes:
        pidfd = open_pidfd(pid)
        with suppress(ProcessLookupError, PermissionError):
            if not procfs.running(pid, stat.start_ticks):
                pass
            elif pidfd is None:
                os.kill(pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)
        if pidfd is not None:
            os.close(pidfd)


def open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):  # gone; or a sandbox, or conda's Python, without pidfds
        return None
