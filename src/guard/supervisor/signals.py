"""What each signal to guard does, and what guard does when the terminal stops the child.

TERM             a graceful stop
INT, QUIT, HUP   passed to the child's group; during a stop, INT and QUIT cut the grace short
TSTP             passed on; if the child stops, the whole tree and guard stop with it
WINCH            passed on, once the child's pty has the new size
USR1, USR2, ALRM passed to the child
"""

import signal
import time

from guard.core import procfs
from guard.runs.records import Reason
from guard.supervisor.course import BY_TERMINAL, Cause, Course
from guard.supervisor.journal import Journal
from guard.supervisor.parking import BY_HAND
from guard.supervisor.tree import send


class Signals:
    def __init__(self, course: Course, journal: Journal) -> None:
        self._course, self._journal, self._terminal = course, journal, course.terminal
        self.interruption: tuple[float, signal.Signals] | None = None  # the last one passed on

    def on_signal(self, number: signal.Signals) -> None:
        course = self._course
        if number == signal.SIGWINCH:
            self._terminal.resize()
            return
        self._journal.event("signal", message := f"guard received {number.name}")
        cause = Cause("interrupted", Reason("signal", message))
        if number == signal.SIGTERM:
            course.begin_stop(cause)
        elif course.ending:
            if number in (signal.SIGINT, signal.SIGQUIT):
                course.kill(cause, "Ctrl-C cut the grace short")
        elif number == signal.SIGTSTP:
            if course.pause.frozen:
                self._suspend(number)
            else:
                self._terminal.forward(number)
        elif number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            self._terminal.forward(number)
            self.interruption = time.monotonic(), number
            course.pause.reprieve()
            if number != signal.SIGHUP:
                course.parking.wishes.discard(BY_HAND)
        elif stat := procfs.stat(course.child):
            send(number, [(course.child, stat)])

    def on_child_suspended(self, number: signal.Signals) -> None:
        course = self._course
        if number == signal.SIGTSTP and not course.stop:
            self._suspend(number)
        elif number != signal.SIGTSTP and self._terminal.in_background:
            if not course.stop:
                course.awaiting_foreground = True
                self._suspend(number)
        elif not course.pause.frozen:
            self._terminal.lend()
            self._terminal.forward(signal.SIGCONT)

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._course.pause.end_reprieve()
        self._course.hold(BY_TERMINAL)
        self._journal.recorder.flush(timeout_s=0.5)
        self._terminal.suspend(number)
