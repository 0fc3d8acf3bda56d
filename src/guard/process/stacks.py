"""Getting the Python stacks of a run's trainers, which their agents write at a signal."""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from guard.agent import protocol
from guard.command import launchers
from guard.core import procfs
from guard.process.roles import program_name, subtree
from guard.process.tree import Tree, send
from guard.runs.agent_reports import ReportReader
from guard.runs.records import Frame, Stack
from guard.watch.open_files import being_written

_ANSWER_TIMEOUT_S = 1.0
_POLL_S = 0.02  # a stack is whole once it has not grown for this long
_HEADING = "most recent call first"
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_AGENT_FOLDER = os.path.dirname(protocol.__file__) + "/"


def read_stacks(reports: ReportReader, tree: Tree) -> list[Stack]:
    """Each trainer's, lowest rank first. Before any trains, each Python's that may go on to.

    It blocks for up to a second for each, and the tree must be running. Raises OSError.
    """
    members = tree.members()
    ranks = _ranks(reports, members)
    with open(reports.folder / protocol.STACKS, "r+b", buffering=0) as file:
        with suppress(OSError):  # some filesystems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        stacks = []
        for pid in sorted(ranks, key=lambda pid: ranks[pid] or 0):
            file.truncate(0)
            send(protocol.STACK_SIGNAL, [(pid, members[pid])])
            frames = _frames(_written(reports.folder / protocol.STACKS))
            stacks.append(Stack(pid=pid, rank=ranks[pid], frames=frames))
    return stacks


def _ranks(reports: ReportReader, members: dict[int, procfs.Stat]) -> dict[int, int | None]:
    """The processes to ask. A rank that hangs before its first step has not said that it trains."""
    reports.read()
    trainers = reports.live_trainers()
    ranks: dict[int, int | None] = {}
    below: set[int] = set()
    for pid in filter(lambda pid: _answers(pid, reports.folder), members):
        variable = procfs.environment(pid).get("RANK", "")
        if pid in trainers:
            ranks[pid] = trainers[pid].rank if trainers[pid].world_size > 1 else None
        elif pid not in below and not _is_helper(pid):
            ranks[pid] = int(variable) if variable.isdecimal() else None
        if pid in trainers or ranks.get(pid) is not None:
            below.update(subtree(pid, members))
    return {pid: rank for pid, rank in ranks.items() if pid in below} or ranks


def _answers(pid: int, folder: Path) -> bool:
    """Whether it has this attempt's agent. The signal would kill a process that has none."""
    file = os.path.realpath(folder / protocol.STACKS)
    is_caught = procfs.signal_is("Cgt", pid, protocol.STACK_SIGNAL)
    return is_caught and bool(being_written([pid], lambda path: path == file))


def _is_helper(pid: int) -> bool:
    name = program_name(pid)
    return (
        name in launchers.WAITS_FOR_TRAINERS
        or name in launchers.SIDE_PROGRAMS
        or procfs.read(f"/proc/{pid}/comm").startswith(b"pt_data_worker")
        or "multiprocessing.resource_tracker" in " ".join(procfs.command_line(pid))
    )


def _written(file: Path) -> str:
    deadline_s, data = time.monotonic() + _ANSWER_TIMEOUT_S, b""
    while time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        before, data = data, file.read_bytes()
        if data == before and data.endswith(b"\n") and b"File" in data:
            break
    return data.decode("unicode_escape", errors="replace")


def _frames(text: str) -> list[Frame]:
    """Those of the last stack, since another process may have answered late. Outermost first."""
    found = _FRAME.findall(text.rpartition(_HEADING)[2])
    frames = (Frame(file, int(line), function) for file, line, function in reversed(found))
    hidden = (_AGENT_FOLDER, "<guard>", "<frozen runpy>")  # a resumed script is run through these
    return [frame for frame in frames if not frame.file.startswith(hidden)]
