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

_ANSWER_S = 60.0


class Signals:
    def __init__(self, course: Course, journal: Journal) -> None:
        self._course, self._journal, self._terminal = course, journal, course.terminal
        self._answer_s = max(_ANSWER_S, journal.manifest.limits.grace_s)
        self._interruption: tuple[float, signal.Signals] | None = None  # the last one passed on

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
            self._interruption = time.monotonic(), number
            course.pause.reprieve()
            if number != signal.SIGHUP:
                course.paused_by_hand = False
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

    def each_second(self) -> None:
        course = self._course
        if self._interruption and course.folder_saving and self.answering():
            self._interruption = time.monotonic(), self._interruption[1]  # still saving its answer
            if course.pause.reprieved:
                course.pause.reprieve()
        if not course.stop and not course.pause.frozen and self._terminal.is_owed:
            self.on_child_suspended(signal.SIGTTIN)

    def answering(self) -> signal.Signals | None:
        """The signal, passed on lately, that an exit now would be the script's answer to."""
        if self._interruption and time.monotonic() - self._interruption[0] < self._answer_s:
            return self._interruption[1]
        return None

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._course.pause.end_reprieve()
        self._course.hold(BY_TERMINAL)
        self._journal.recorder.flush(timeout_s=0.5)
        self._terminal.suspend(number)
