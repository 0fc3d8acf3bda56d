"""The pipes between a tree's processes, and keeping them usable while the tree is stopped.

A trainer that prints as it saves dies if its output's reader has exited, and blocks if that reader
is frozen, as a shell in `log=$(python train.py)` or a script that runs the trainer must be.
"""

import os
import select
import stat
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress

from guard.core import procfs

Pipe = tuple[int, int]  # its device and inode

_POLL_S = 0.05


def pipe_at(pid: int, descriptor: int | str) -> Pipe | None:
    """The pipe, named or not, that the process has open at that descriptor."""
    link = f"/proc/{pid}/fd/{descriptor}"
    with suppress(OSError):
        # A stat of some other file could wait on a hung disk, so only stdio may be a named pipe.
        if int(descriptor) <= 2 or os.readlink(link).startswith("pipe:"):
            found = os.stat(link)
            return (found.st_dev, found.st_ino) if stat.S_ISFIFO(found.st_mode) else None
    return None


def output_pipes(pids: Iterable[int]) -> dict[Pipe, str]:
    """The pipes that are these processes' stdout or stderr, each with a path that opens it."""
    return {
        pipe: f"/proc/{pid}/fd/{descriptor}"
        for pid in pids
        for descriptor in (1, 2)
        if (pipe := pipe_at(pid, descriptor))
    }


def fed_by_pipes(pids: Collection[int]) -> set[int]:
    """Those of these processes whose stdin is the output of one of them."""
    written = output_pipes(pids)
    return {pid for pid in pids if pipe_at(pid, 0) in written}


def _pipes_read_by(pid: int) -> set[Pipe]:
    pipes = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            # The link's own permissions mirror how the file was opened.
            if (pipe := pipe_at(pid, name)) and os.lstat(f"/proc/{pid}/fd/{name}").st_mode & 0o400:
                pipes.add(pipe)
    return pipes


class SpareReader:
    """Holds open each pipe from `writers` to `members`, and reads it once no member can.

    What it reads goes to the stdout of the first member, which is the run's own output.
    """

    def __init__(self, writers: Iterable[int], members: Collection[int]) -> None:
        self.frozen: Collection[int] = ()  # set by the caller: the members that will not run again
        self._closing = threading.Event()
        self._readers: dict[int, list[int]] = {}  # by the descriptor that is held here
        written = output_pipes(writers)
        read = {pid: _pipes_read_by(pid) for pid in members} if written else {}
        for pipe, path in written.items():
            if readers := [pid for pid in members if pipe in read[pid]]:
                with suppress(OSError):
                    self._readers[os.open(path, os.O_RDONLY | os.O_NONBLOCK)] = readers
        if self._readers:
            top = next(iter(members))
            is_read_inside = any(pipe_at(top, 1) in pipes for pipes in read.values())
            output = None if is_read_inside else _open_stdout(top)
            threading.Thread(target=self._relay, args=(output,), daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _relay(self, output: int | None) -> None:
        while self._readers and not self._closing.is_set():
            ready = select.poll()
            for pipe, readers in self._readers.items():
                if not any(pid not in self.frozen and procfs.running(pid) for pid in readers):
                    ready.register(pipe, select.POLLIN)
            for pipe, _ in ready.poll(_POLL_S * 1000):
                with suppress(OSError):
                    if not (data := os.read(pipe, 1 << 16)):
                        del self._readers[pipe]
                        os.close(pipe)
                    elif output is not None:
                        os.write(output, data)
        for descriptor in (*self._readers, *([] if output is None else [output])):
            os.close(descriptor)


def _open_stdout(pid: int) -> int | None:
    """The process's stdout, unless that is a file, in which a second writer could do harm."""
    path = f"/proc/{pid}/fd/1"
    with suppress(OSError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.set_blocking(descriptor, True)
            return descriptor
    return None
