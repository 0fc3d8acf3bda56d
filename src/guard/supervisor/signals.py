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
from guard.process.tree import send
from guard.runs.records import Reason
from guard.supervisor.parking import BY_HAND
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.state import BY_TERMINAL, RunState, StopCause

_ANSWER_S = 60.0


class Signals:
    def __init__(self, run_state: RunState, live_record: LiveRecord) -> None:
        self._run_state, self._live_record, self._terminal = (
            run_state,
            live_record,
            run_state.terminal,
        )
        self._answer_s = max(_ANSWER_S, live_record.manifest.limits.grace_s)
        self._interruption: tuple[float, signal.Signals] | None = None  # the last one passed on

    def on_signal(self, number: signal.Signals) -> None:
        run_state = self._run_state
        if number == signal.SIGWINCH:
            self._terminal.resize()
            return
        self._live_record.event("signal", message := f"guard received {number.name}")
        cause = StopCause("interrupted", Reason("signal", message))
        if number == signal.SIGTERM:
            run_state.begin_stop(cause)
        elif run_state.ending:
            if number in (signal.SIGINT, signal.SIGQUIT):
                run_state.kill(cause, "Ctrl-C cut the grace short")
        elif number == signal.SIGTSTP:
            if run_state.pause.frozen:
                self._suspend(number)
            else:
                self._terminal.forward(number)
        elif number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            self._terminal.forward(number)
            self._interruption = time.monotonic(), number
            run_state.pause.reprieve()
            if number != signal.SIGHUP:
                run_state.paused_by_hand = False
                run_state.parking.wishes.discard(BY_HAND)
        elif stat := procfs.stat(run_state.child):
            send(number, [(run_state.child, stat)])

    def on_child_suspended(self, number: signal.Signals) -> None:
        run_state = self._run_state
        if number == signal.SIGTSTP and not run_state.stop:
            self._suspend(number)
        elif number != signal.SIGTSTP and self._terminal.in_background:
            if not run_state.stop:
                run_state.awaiting_foreground = True
                self._suspend(number)
        elif not run_state.pause.frozen:
            self._terminal.lend()
            self._terminal.forward(signal.SIGCONT)

    def each_second(self) -> None:
        run_state = self._run_state
        if self._interruption and run_state.folder_saving and self.answering():
            self._interruption = time.monotonic(), self._interruption[1]  # still saving its answer
            if run_state.pause.reprieved:
                run_state.pause.reprieve()
        if not run_state.stop and not run_state.pause.frozen and self._terminal.is_owed:
            self.on_child_suspended(signal.SIGTTIN)

    def answering(self) -> signal.Signals | None:
        """The signal, passed on lately, that an exit now would be the script's answer to."""
        if self._interruption and time.monotonic() - self._interruption[0] < self._answer_s:
            return self._interruption[1]
        return None

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._run_state.pause.end_reprieve()
        self._run_state.hold(BY_TERMINAL)
        self._live_record.recorder.flush(timeout_s=0.5)
        self._terminal.suspend(number)
