"""A run's processes, and signalling all of them.

A process group is not enough, as torchrun gives each rank its own session. The keeper is a
subreaper, so whatever forks, detaches or daemonizes stays below it, and the tree can be walked.

Which processes of a tree are the trainers, and which only started them.
"""

import os
import re
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from guard.core import procfs

_MAX_PASSES = 50  # against a fork bomb; the next call carries on

# These would go on to their next command once a trainer exits.
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"}
_SHELLS |= {"make", "just", "xargs", "parallel"}
# These would kill the other ranks once one fails, or start them again.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("accelerate.commands.accelerate_cli", "deepspeed", "deepspeed.launcher.launch"),
    *("mpirun", "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "prterun", "horovodrun"),
    *("uv", "uvx", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba"),
    *("timeout", "time", "flock", "setsid", "xvfb-run"),
}
# In `python train.py | tee log`, a trainer that lost its reader would die before it saved.
_PLUMBING = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts", "tr", "cut", "tail"}
_PLUMBING |= {"head", "gzip", "zstd", "logger", "sleep"}
_PYTHON = r"python[\d.]*t?"
_COLLECTIVE_THREADS = (b"pt_nccl", b"pt_gloo", b"gloo_tcp")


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

    def pause(self) -> None:
        self._signal_all(signal.SIGSTOP)

    def kill(self) -> None:
        self.pause()  # first, or a shell would see its command die and start the next
        # From the bottom up: with no subreaper above, a dead parent's children are lost to view.
        send(signal.SIGKILL, reversed(self.members().items()))
        self._signal_all(signal.SIGKILL)

    def unpause(self, except_for: Collection[int] = ()) -> None:
        members = self.members()
        send(
            signal.SIGCONT,
            [(pid, members[pid]) for pid in reversed(members) if pid not in except_for],
        )

    def _signal_all(self, number: int) -> None:
        """Walk until a pass finds nobody new, because the tree may fork meanwhile."""
        done: set[int] = set()
        for _ in range(_MAX_PASSES):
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


class Roles(NamedTuple):
    trainers: list[int]
    shells: list[int]
    launchers: list[int]
    custom_launchers: list[
        int
    ]  # those launchers that are someone's own script, and might do anything next


def assign_roles(members: dict[int, procfs.Stat], child: int | None, stop_signal: int) -> Roles:
    """The trainers are the topmost processes that are not merely shells or launchers.

    Daemons that have left the child's subtree are no trainers while it lives: a save may need them.
    """
    roles = Roles([], [], [], [])
    tops = (
        [child] if child in members else [p for p, s in members.items() if s.parent not in members]
    )
    for pid in tops:
        _descend(pid, members, stop_signal, roles)
    if not roles.trainers:  # a shell script can be the whole job
        return Roles(tops, [], [], [])
    return roles


def _descend(pid: int, members: dict[int, procfs.Stat], number: int, roles: Roles) -> None:
    name = program_name(pid)
    if name in _PLUMBING:
        return
    if name in _SHELLS:
        roles.shells.append(pid)
    elif name in _LAUNCHERS:
        roles.launchers.append(pid)
    elif _only_wraps(pid, members, number):
        roles.launchers.append(pid)
        roles.custom_launchers.append(pid)
    else:
        roles.trainers.append(pid)
        return
    for child in _children(pid, members):
        if pid not in roles.custom_launchers or _would_save(child, members, number):
            _descend(child, members, number, roles)


def _only_wraps(pid: int, members: dict[int, procfs.Stat], number: int) -> bool:
    """The parent in mp.spawn, or a script that runs the trainer: the signal would just kill it."""
    if procfs.signal_is("Cgt", pid, number):
        return False
    return any(_would_save(child, members, number) for child in _children(pid, members))


def _would_save(pid: int, members: dict[int, procfs.Stat], number: int) -> bool:
    """Whether it, or something below it, is a Python that handles the signal and loads no data."""
    if procfs.read(f"/proc/{pid}/comm").startswith(b"pt_data_worker"):
        return False
    is_python = re.fullmatch(_PYTHON, os.path.basename(procfs.command_line(pid)[0]))
    started_apart = members[pid].has_execed or _has_process_group(pid)
    if is_python and started_apart and procfs.signal_is("Cgt", pid, number):
        return True
    return any(_would_save(child, members, number) for child in _children(pid, members))


def _children(pid: int, members: dict[int, procfs.Stat]) -> list[int]:
    return [child for child, stat in members.items() if stat.parent == pid]


def program_name(pid: int) -> str:
    """The program's name or, for a launcher written in Python, that of its script or module."""
    command = procfs.command_line(pid)
    name = os.path.basename(command[0]).lstrip("-")
    if not re.fullmatch(_PYTHON, name):
        return name
    arguments = iter(command[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif argument == "-c":
            break
        elif not argument.startswith("-"):
            script = os.path.basename(argument)
            return script if script in _LAUNCHERS else name
    return name


def has_several_ranks(pids: list[int]) -> bool:
    """Whether the tree waits in collectives, which time out during a long pause."""
    sizes = (procfs.environment(pid).get("WORLD_SIZE", "") for pid in pids)
    if any(size.isdecimal() and int(size) > 1 for size in sizes):
        return True
    return sum(map(_has_process_group, pids)) > 1  # mp.spawn's ranks set the variable too late


def _has_process_group(pid: int) -> bool:
    names = (procfs.read(f"/proc/{pid}/task/{tid}/comm") for tid in procfs.threads(pid))
    return any(name.startswith(_COLLECTIVE_THREADS) for name in names)
