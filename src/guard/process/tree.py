"""A run's process tree: signalling all of it, and telling its trainers from what started them.

A process group is not enough, as torchrun gives each rank its own session. The keeper is a
subreaper, so whatever forks, detaches or daemonizes stays below it, and the tree can be walked.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from guard.command import launchers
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


class Roles(NamedTuple):
    """The pids of a tree, by how a stop treats them."""

    trainers: list[int]
    shells: list[int]
    launchers: list[int]
    # The launchers that are the user's own scripts, which might do anything after a trainer exits.
    custom_launchers: list[int]


def assign_roles(members: dict[int, procfs.Stat], child: int | None, stop_signal: int) -> Roles:
    """Find the trainers: the topmost processes that are not shells or launchers.

    While the child lives, daemons that have left its subtree get no role: a save may need them.
    """
    roles = Roles([], [], [], [])
    topmost = (
        [child] if child in members else [p for p, s in members.items() if s.parent not in members]
    )
    for pid in topmost:
        _assign_subtree(pid, members, stop_signal, roles)
    if not roles.trainers:  # a shell script can be the whole job
        return Roles(topmost, [], [], [])
    return roles


def _assign_subtree(pid: int, members: dict[int, procfs.Stat], signum: int, roles: Roles) -> None:
    name = program_name(pid)
    if name in launchers.PIPE_TOOLS:
        return
    if name in launchers.RUNS_NEXT_COMMAND:
        roles.shells.append(pid)
    elif name in launchers.WAITS_FOR_TRAINERS:
        roles.launchers.append(pid)
    elif _is_custom_launcher(pid, members, signum):
        roles.launchers.append(pid)
        roles.custom_launchers.append(pid)
    else:
        roles.trainers.append(pid)
        return
    for child in _children(pid, members):
        if pid not in roles.custom_launchers or _has_signal_handler(child, members, signum):
            _assign_subtree(child, members, signum, roles)


def _is_custom_launcher(pid: int, members: dict[int, procfs.Stat], signum: int) -> bool:
    """Whether the process has no handler for the signal, but a trainer below it has one.

    Such are the parent in mp.spawn, and a script that runs the trainer. The signal would just kill
    them.
    """
    if procfs.signal_is("Cgt", pid, signum):
        return False
    return any(_has_signal_handler(child, members, signum) for child in _children(pid, members))


def _has_signal_handler(pid: int, members: dict[int, procfs.Stat], signum: int) -> bool:
    """Whether the process or a descendant is a Python that handles the signal.

    Data loader workers do not count, nor do forks that merely inherited the handler.
    """
    if procfs.read(f"/proc/{pid}/comm").startswith(b"pt_data_worker"):
        return False
    is_python = launchers.is_python(procfs.command_line(pid)[0])
    is_own_program = members[pid].has_execed or _runs_collective_threads(pid)
    if is_python and is_own_program and procfs.signal_is("Cgt", pid, signum):
        return True
    return any(_has_signal_handler(child, members, signum) for child in _children(pid, members))


def _children(pid: int, members: dict[int, procfs.Stat]) -> list[int]:
    return [child for child, stat in members.items() if stat.parent == pid]


def program_name(pid: int) -> str:
    """The program's name or, for a launcher written in Python, that of its script or module."""
    command = procfs.command_line(pid)
    name = os.path.basename(command[0]).lstrip("-")  # a login shell is `-bash`
    if launchers.is_python(name):
        start = 1 + launchers.count_python_options(command[1:])
        script = os.path.basename(command[start]) if start < len(command) else ""
        if script in launchers.WAITS_FOR_TRAINERS and "-c" not in command[:start]:
            return script
    return name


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
