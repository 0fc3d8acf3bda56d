"""The one queue that feeds the supervisor's loop, and the thread that puts signals on it."""

import signal
import threading
import time
from queue import Empty, SimpleQueue

from guard.process.cgroup import SCOPE_STOP_SIGNAL
from guard.supervisor.messages import ControlRequest, LoopMessage, Signalled

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH)
_SIGNAL_EXPIRES_S = 120.0  # a script that lives on this long has dealt with a Ctrl-C or a hang-up


class Interrupted(SystemExit):
    """A signal that ends programs came while there was no child to pass it to."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(128 + number)
        self.number = number


class Inbox(SimpleQueue[LoopMessage]):
    """Make one before any thread starts: from then on, signals reach guard only as messages.

    It outlives each attempt, and so it remembers whether anyone has asked guard to end.
    """

    def __init__(self) -> None:
        self.stop_requested = False  # by `guard stop`
        self._terminated = False
        self._interrupted_until_s = float("-inf")
        # A signal that guard's caller ignores, as nohup does, stays ignored for the child.
        handled = [
            number
            for number in (*ENDING_SIGNALS, *_OTHER_SIGNALS, SCOPE_STOP_SIGNAL)
            if signal.getsignal(number) != signal.SIG_IGN
        ]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard exit statuses
        self.original_mask = signal.pthread_sigmask(
            signal.SIG_BLOCK, [*handled, signal.SIGTTIN, signal.SIGTTOU]
        )
        threading.Thread(target=self._receive_signals, args=(handled,), daemon=True).start()

    @property
    def asked_to_end_by(self) -> signal.Signals | None:
        """SIGTERM after that signal or `guard stop`; SIGINT soon after another ending signal."""
        if self._terminated or self.stop_requested:
            return signal.SIGTERM
        return signal.SIGINT if time.monotonic() < self._interrupted_until_s else None

    def put_request(self, request: ControlRequest) -> None:
        self.stop_requested |= request.asks_to_stop
        self.put(request)

    def sleep(self, seconds: float) -> None:
        """Wait while there is no child, and discard every message. Raises Interrupted."""
        deadline_s = time.monotonic() + seconds
        while True:
            try:
                message = self.get(timeout=max(0.0, deadline_s - time.monotonic()))
            except Empty:
                return
            if isinstance(message, Signalled) and message.number in ENDING_SIGNALS:
                raise Interrupted(message.number)

    def _receive_signals(self, handled: list[signal.Signals]) -> None:
        while True:
            number = signal.Signals(signal.sigwait(handled))
            if number in (signal.SIGTERM, SCOPE_STOP_SIGNAL):
                number, self._terminated = signal.SIGTERM, True
            elif number in ENDING_SIGNALS:
                self._interrupted_until_s = time.monotonic() + _SIGNAL_EXPIRES_S
            self.put(Signalled(number))
