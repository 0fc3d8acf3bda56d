"""The child's terminal.

The child keeps guard's stdin and controlling terminal, so guard never changes the terminal's modes
or reads what is typed. It runs in a process group of its own, so that each signal reaches it once,
through guard. When it reads the terminal, the kernel stops it, and guard lends it the foreground.
Only its output takes a detour, through a pty where guard has a terminal and else through pipes.
"""

import fcntl
import os
import signal
import termios
import threading
import time
from contextlib import suppress

from guard.core import procfs

_PIPE_BYTES = 1 << 20
# How long the child keeps the foreground. guard takes it back so that Ctrl-C and resizing reach its
# own process group. A read that has begun goes on waiting, and the next read asks again.
_FOREGROUND_S = 0.5


class Streams:
    """The ptys or pipes that the child gets for stdout and stderr. An attached one gets none."""

    def __init__(self, targets: tuple[int, ...] = (1, 2)) -> None:
        self.relayed: list[tuple[int, int]] = []  # where to read, where to write
        self._child_ends: dict[int, int] = {}
        for target in targets:
            if target == 2 and os.path.sameopenfile(1, 2):  # one channel keeps their order
                self._child_ends[2] = self._child_ends[1]
                continue
            source, self._child_ends[target] = _pty() if os.isatty(target) else _pipe()
            self.relayed.append((source, target))
        self.resize()

    def install(self) -> None:
        """In the forked child: make them its stdout and stderr."""
        for target, end in self._child_ends.items():
            os.dup2(end, target)

    def close_child_ends(self) -> None:
        for end in set(self._child_ends.values()):
            os.close(end)

    def close(self) -> None:
        for source, _ in self.relayed:
            os.close(source)

    def resize(self) -> bool:
        """Give the ptys the size of the real terminal. Returns whether any size changed."""
        changed = False
        for source, target in self.relayed:
            with suppress(OSError):
                size = fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8))
                changed |= size != fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(source, termios.TIOCSWINSZ, size)
        return changed


class Terminal:
    """Job control between the controlling terminal, if any, and the child's process group."""

    def __init__(self, streams: Streams, child: int) -> None:
        self._streams, self._group = streams, child
        self._lent_until_s: float | None = None
        self._tty: int | None = None
        if streams.relayed:  # an attached process does not get the terminal from guard
            with suppress(OSError):
                self._tty = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)

    def forward(self, number: int) -> None:
        """Signal the child's group, as the terminal would have."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, number)

    def resize(self) -> None:
        if self._streams.resize():
            self.forward(signal.SIGWINCH)

    @property
    def in_background(self) -> bool:
        return self._foreground() not in (None, os.getpgrp(), self._group)

    @property
    def lent(self) -> bool:
        return self._lent_until_s is not None

    def lend(self) -> None:
        """Make the child's group the foreground one for a moment, so that it can read."""
        self._set_foreground(self._group)
        self._lent_until_s = time.monotonic() + _FOREGROUND_S

    def reclaim(self, *, now: bool = False) -> None:
        """Take the foreground back after `lend`: once the loan has run out, or `now`."""
        if self._lent_until_s is None:
            return
        self.resize()
        due = time.monotonic() >= self._lent_until_s and not self._child_ignores_sigttin()
        foreground = self._foreground()
        if (now or due) and foreground in (self._group, os.getpgrp(), None):
            if foreground == self._group:
                self._set_foreground(os.getpgrp())
            self._lent_until_s = None

    def suspend(self, number: int) -> None:
        """Stop guard itself as the child was stopped, and return after `fg` or `bg`."""
        self.reclaim(now=True)
        signal.pthread_kill(threading.get_ident(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self.resize()

    def close(self) -> None:
        self.reclaim(now=True)
        if self._tty is not None:
            os.close(self._tty)

    @property
    def needs_foreground(self) -> bool:
        """Whether to `lend` unasked: the child's reads would fail, and not stop it."""
        return (
            not self.lent and self._foreground() == os.getpgrp() and self._child_ignores_sigttin()
        )

    def _child_ignores_sigttin(self) -> bool:
        """A child that ignores SIGTTIN, as `timeout` and shells do, is not stopped by a read."""
        return procfs.signal_is("Ign", self._group, signal.SIGTTIN)

    def _foreground(self) -> int | None:
        with suppress(OSError):
            return None if self._tty is None else os.tcgetpgrp(self._tty)
        return None

    def _set_foreground(self, group: int) -> None:
        if self._tty is not None:
            with suppress(OSError):
                os.tcsetpgrp(self._tty, group)


def fill_standard_streams() -> None:
    """Open /dev/null on any of 0, 1 and 2 that is closed, before a file of guard's lands there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _pty() -> tuple[int, int]:
    master, slave = os.openpty()
    modes = termios.tcgetattr(slave)
    modes[1] &= ~termios.OPOST  # the real terminal translates newlines; the log keeps them as is
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return master, slave


def _pipe() -> tuple[int, int]:
    source, end = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return source, end
