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
from guard.supervisor.parking import PARKED_BY_HAND
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.state import PAUSED_BY_TERMINAL, RunState, StopCause

_RESPONSE_S = 60.0  # an exit this soon after a forwarded signal, or within the grace, is due to it


class SignalHandler:
    def __init__(self, state: RunState, record: LiveRecord) -> None:
        self._state, self._record, self._terminal = state, record, state.terminal
        self._response_s = max(_RESPONSE_S, record.manifest.limits.grace_s)
        self._forwarded: tuple[float, signal.Signals] | None = None  # when, and which

    def on_signal(self, number: signal.Signals) -> None:
        state = self._state
        if number == signal.SIGWINCH:
            self._terminal.resize()
            return
        self._record.event("signal", message := f"guard received {number.name}")
        cause = StopCause("interrupted", Reason("signal", message))
        if number == signal.SIGTERM:
            state.begin_stop(cause)
        elif state.ending:
            if number in (signal.SIGINT, signal.SIGQUIT):
                state.kill(cause, "Ctrl-C cut the grace short")
        elif number == signal.SIGTSTP:
            if state.pause.tree_paused:
                self._suspend(number)
            else:
                self._terminal.forward(number)
        elif number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            self._terminal.forward(number)
            self._forwarded = time.monotonic(), number
            state.pause.begin_brief_run()
            if number != signal.SIGHUP:
                state.paused_by_hand = False
                state.parking.requests.discard(PARKED_BY_HAND)
        elif stat := procfs.stat(state.child):
            send(number, [(state.child, stat)])

    def on_child_suspended(self, number: signal.Signals) -> None:
        """The child got Ctrl-Z, or stopped because it needs the terminal."""
        state = self._state
        if number == signal.SIGTSTP and not state.shutdown:
            self._suspend(number)
        elif number != signal.SIGTSTP and self._terminal.in_background:
            if not state.shutdown:
                state.awaiting_foreground = True
                self._suspend(number)
        elif not state.pause.tree_paused:
            self._terminal.lend()
            self._terminal.forward(signal.SIGCONT)

    def each_second(self) -> None:
        state = self._state
        if self._forwarded and state.folder_saving and self.recently_forwarded():
            self._forwarded = time.monotonic(), self._forwarded[1]  # it is saving in answer
            if state.pause.in_brief_run:
                state.pause.begin_brief_run()
        if not state.shutdown and not state.pause.tree_paused and self._terminal.needs_foreground:
            self.on_child_suspended(signal.SIGTTIN)

    def recently_forwarded(self) -> signal.Signals | None:
        """The signal, lately passed to the child, that would explain an exit now."""
        if self._forwarded and time.monotonic() - self._forwarded[0] < self._response_s:
            return self._forwarded[1]
        return None

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._state.pause.end_brief_run()
        self._state.update_pause(PAUSED_BY_TERMINAL)
        self._record.writer.flush(timeout_s=0.5)
        self._terminal.suspend(number)
