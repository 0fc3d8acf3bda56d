"""Which processes of a tree a stop signals, which it freezes, and which it leaves running."""

import os
from typing import NamedTuple

from guard.command import launchers
from guard.core import procfs
from guard.process.pipes import fed_by_pipes, output_pipes, pipe_at


class Roles(NamedTuple):
    """The pids of a tree, by how a stop treats them. Any other process runs on until the end."""

    trainers: list[int]
    shells: list[int]
    launchers: list[int]
    # These have no handler for the stop signal, which would only kill them, and a Python below
    # them has one. Such are the parent in mp.spawn, and a script that runs the trainer. So is a
    # trainer with a side process, which cannot be told from them: they run during a save.
    wrappers: list[int]


def assign_roles(members: dict[int, procfs.Stat], child: int | None, stop_signal: int) -> Roles:
    """Find the trainers: the topmost processes that have no other role and read no one's output.

    While the child lives, daemons that have left its subtree get no role: a save may need them.
    """
    roles = Roles([], [], [], [])
    handlers = {pid for pid in members if handles(pid, stop_signal)}
    readers = _readers(members, handlers)

    def leads_to_handler(pid: int) -> bool:
        return not handlers.isdisjoint(subtree(pid, members))

    def assign(pid: int) -> None:
        name, children = program_name(pid), _children(pid, members)
        if name in launchers.SIDE_PROGRAMS or pid in readers:
            return
        if name in launchers.RUNS_NEXT_COMMAND:
            roles.shells.append(pid)
        elif name in launchers.WAITS_FOR_TRAINERS:
            roles.launchers.append(pid)
        elif leads_to_handler(pid) and not procfs.signal_is("Cgt", pid, stop_signal):
            roles.wrappers.append(pid)
            children = list(filter(leads_to_handler, children))
        else:
            roles.trainers.append(pid)
            return
        for below in children:
            assign(below)

    topmost = (
        [child] if child in members else [p for p, s in members.items() if s.parent not in members]
    )
    for pid in topmost:
        assign(pid)
    if not roles.trainers:  # a shell script can be the whole job
        return Roles(topmost, [], [], [])
    return roles


def handles(pid: int, stop_signal: int) -> bool:
    """Whether the process is a Python that may save at the signal: it has a handler for it."""
    return (
        _is_python(pid)
        and procfs.signal_is("Cgt", pid, stop_signal)
        and not procfs.read(f"/proc/{pid}/comm").startswith(b"pt_data_worker")
        and program_name(pid) not in launchers.SIDE_PROGRAMS
    )


def _readers(members: dict[int, procfs.Stat], handlers: set[int]) -> set[int]:
    """The processes whose input is another's output, as in `python train.py | gzip`.

    One that is more like a trainer than all the rest is no reader, as in `yes | python train.py`.
    """

    def likeness(pid: int) -> tuple[bool, bool]:
        return pid in handlers, _is_python(pid)

    fed = fed_by_pipes(members)
    best_other = max(map(likeness, members.keys() - fed), default=(False, False))
    return {
        pid
        for pid in fed
        if max(map(likeness, below := subtree(pid, members))) <= best_other
        # In `while read …; done < <(python train.py)`, the shell reads from a trainer below it.
        and pipe_at(pid, 0) not in output_pipes(below)
    }


def subtree(pid: int, members: dict[int, procfs.Stat]) -> list[int]:
    """The process and those of `members` below it."""
    found = [pid]
    for parent in found:
        found += _children(parent, members)
    return found


def _children(pid: int, members: dict[int, procfs.Stat]) -> list[int]:
    return [child for child, stat in members.items() if stat.parent == pid]


def _is_python(pid: int) -> bool:
    return launchers.is_python(procfs.command_line(pid)[0])


def program_name(pid: int) -> str:
    """The program's name or, for a known one written in Python, that of its script or module."""
    command = procfs.command_line(pid)
    name = os.path.basename(command[0]).lstrip("-")  # a login shell is `-bash`
    if launchers.is_python(name):
        start = 1 + launchers.count_python_options(command[1:])
        script = os.path.basename(command[start]) if start < len(command) else ""
        is_known = script in launchers.WAITS_FOR_TRAINERS or script in launchers.SIDE_PROGRAMS
        if is_known and "-c" not in command[:start]:
            return script
    return name
