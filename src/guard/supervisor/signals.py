"""What each signal to guard does, and what guard does when the terminal stops the child.

TERM, URG        a graceful stop
INT, QUIT        passed to the child's group; during a stop, they cut the grace short
HUP              passed to the child's group, after a snapshot
TSTP             passed on; if the child stops, the whole tree and guard stop with it
WINCH            passed on, once the child's pty has the new size
USR1, USR2, ALRM passed to the child

An attached process gets none of them. Those that would end guard make it leave the process running.
"""

import signal
import time

from guard.core import procfs
from guard.process.shutdown import HOLD_S
from guard.process.snapshot_request import SnapshotRequest
from guard.process.tree import send
from guard.runs.records import Reason
from guard.supervisor.inbox import ENDING_SIGNALS
from guard.supervisor.parking import PARKED_BY_HAND
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.state import BRIEF_RUN_S, PAUSED_BY_TERMINAL, RunState, StopCause

_RESPONSE_S = 60.0  # an exit this soon after a forwarded signal, or within the grace, is due to it


class SignalHandler:
    def __init__(self, state: RunState, record: LiveRecord) -> None:
        self._state, self._record, self._terminal = state, record, state.terminal
        self._response_s = max(_RESPONSE_S, record.manifest.limits.grace_s)
        self._forwarded: tuple[float, signal.Signals] | None = None  # when, and which
        self._hang_up: SnapshotRequest | None = None  # that a HUP waits for, or has waited for
        self._hung_up_s: float | None = None

    def on_signal(self, number: signal.Signals) -> None:
        state = self._state
        if number == signal.SIGWINCH:
            self._terminal.resize()
            return
        self._record.event("signal", message := f"guard received {number.name}")
        cause = StopCause("interrupted", Reason("signal", message))
        if state.is_attached:
            self._on_signal_while_attached(number)
        elif number == signal.SIGTERM:
            state.begin_stop(cause)
        elif state.ending:
            if number in (signal.SIGINT, signal.SIGQUIT):
                state.kill(cause, "Ctrl-C cut the grace short")
        elif number == signal.SIGTSTP:
            if state.pause.tree_paused:
                self._suspend(number)
            else:
                self._terminal.forward(number)
        elif number == signal.SIGHUP:
            self._on_hang_up()
        elif number in (signal.SIGINT, signal.SIGQUIT):
            if self._hang_up:
                self._hang_up.withdraw()
            self._forward(number)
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

    def advance(self) -> None:
        """Pass on a HUP once its snapshot is done. A script that outlives that then trains on."""
        if (request := self._hang_up) is None:
            return
        if self._state.ending:
            self._hang_up = None
        elif not request.is_done:
            self._state.pause.begin_brief_run()
        elif self._hung_up_s is None:
            self._hung_up_s = time.monotonic()
            self._forward(signal.SIGHUP)
        elif time.monotonic() - self._hung_up_s > HOLD_S:
            request.withdraw()
            self._hang_up = None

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

    def _on_signal_while_attached(self, number: signal.Signals) -> None:
        if number in ENDING_SIGNALS:
            message = f"guard received {number.name}, and left process {self._state.child} running"
            self._state.leave(StopCause("interrupted", Reason("left", message)))
        elif number == signal.SIGTSTP:
            text = "not suspended, since no limit would hold and no pause would end."
            self._record.console.warn(f"{text} Ctrl-C leaves the process running; see --detach.")

    def _on_hang_up(self) -> None:
        """A closed terminal sends two: its shell's and the kernel's."""
        state, grace_s = self._state, self._record.manifest.limits.grace_s
        if self._hang_up is None and not state.parking.active:
            patience_s = min(grace_s, BRIEF_RUN_S) if state.pause.reason else grace_s
            self._hang_up, self._hung_up_s = state.snapshots.before_signal("HUP", patience_s), None
        if self._hang_up is None or self._hung_up_s is not None:
            self._forward(signal.SIGHUP)

    def _forward(self, number: signal.Signals) -> None:
        self._terminal.forward(number)
        self._forwarded = time.monotonic(), number
        self._state.pause.begin_brief_run()

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._state.pause.end_brief_run()
        self._state.update_pause(PAUSED_BY_TERMINAL)
        self._record.writer.flush(timeout_s=0.5)
        self._terminal.suspend(number)
