"""The tree of a process that guard did not start, and what the keeper does for it.

guard is not that process's ancestor. So it can neither reap it nor read its output, and a child
whose parent exits goes to init, where no walk finds it.
"""

import select
from collections.abc import Callable

from guard.core import procfs
from guard.process.output import Report, start_lasting
from guard.process.tree import Tree, open_pidfd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from guard.process.keeper_messages import KeeperOrder

StartTicks = dict[int, int]  # by pid; together they name a process, even if its pid is reused

_POLL_S = 0.2  # where there are no pidfds


class AttachedTree(Tree):
    """The `known` processes and their descendants. Each that it lists or pauses becomes known.

    So a process that guard has frozen, or begun to stop, is still found once its parent has died.
    `on_new` is given those that were not known before.
    """

    def __init__(
        self, known: StartTicks, on_new: Callable[[StartTicks], None] = lambda _: None
    ) -> None:
        super().__init__(self._topmost)
        self.known, self._on_new = known, on_new

    def members(self) -> dict[int, procfs.Stat]:
        members, before = super().members(), self.known
        found = members | _living(before)  # a walk can miss a process that is being reparented
        self.known = {pid: stat.start_ticks for pid, stat in found.items()}
        if new := dict(self.known.items() - before.items()):
            self._on_new(new)
        return members

    def pause(self) -> None:
        super().pause()
        self.members()

    def _topmost(self) -> list[int]:
        living = _living(self.known)
        return [pid for pid, stat in living.items() if stat.parent not in living]


def _living(processes: StartTicks) -> dict[int, procfs.Stat]:
    stats = ((pid, procfs.stat(pid)) for pid in processes)
    return {p: s for p, s in stats if s and procfs.alive(s) and s.start_ticks == processes[p]}


class ExitWatcher:
    """Takes the `Reaper`'s place for an attached process. It reports the exit, with no status."""

    def __init__(self, process: tuple[int, int], report: Report) -> None:
        pid, start_ticks = process
        self._report = report
        self.tree = AttachedTree({pid: start_ticks})
        start_lasting(self._await_exit, *process)

    def obey(self, order: "KeeperOrder") -> None:
        if isinstance(order, dict):
            self.tree.known |= order
        elif order == "drain":
            self._report("drained", b"")
            self._report("flushed")

    def _await_exit(self, pid: int, start_ticks: int) -> None:
        exits = select.poll()
        if (pidfd := open_pidfd(pid)) is not None:
            exits.register(pidfd, select.POLLIN)
        while procfs.running(pid, start_ticks):
            exits.poll(_POLL_S * 1000 if pidfd is None else None)
        self._report("exit", pid, None)
