"""The one queue that feeds the loop, and the signals that arrive through it."""

import os
import signal
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from guard.core.text import guard_message

_HANDLED = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH),
)


class Signalled(NamedTuple):
    number: signal.Signals


class Inbox:
    """Make one before any thread starts: from then on, signals reach guard only as messages."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[object] = SimpleQueue()
        self.post = self._queue.put
        # What guard's caller ignores, as nohup does, the child inherits as ignored.
        handled = [n for n in _HANDLED if signal.getsignal(n) != signal.SIG_IGN]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard exit statuses
        self.original_mask = signal.pthread_sigmask(
            signal.SIG_BLOCK, [*handled, signal.SIGTTIN, signal.SIGTTOU]
        )
        threading.Thread(target=self._listen, args=(handled,), daemon=True).start()

    def take(self, timeout_s: float) -> object:
        """The next message, or None if none comes in time."""
        try:
            return self._queue.get(timeout=max(0.0, timeout_s))
        except Empty:
            return None

    def _listen(self, handled: list[signal.Signals]) -> None:
        while True:
            self.post(Signalled(signal.Signals(signal.sigwait(handled))))


class Console:
    """guard's words on stderr, written by a thread because their reader may have stalled."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._speaker: threading.Thread | None = None

    def warn(self, *lines: str) -> None:
        over_a_progress_bar = "\r\x1b[K" if os.isatty(2) else ""
        self._put(f"{over_a_progress_bar}{guard_message(*lines)}\n".encode())

    def info(self, *lines: str) -> None:
        if not self._quiet:
            self.warn(*lines)

    def flush(self, timeout_s: float = 2.0) -> None:
        written = threading.Event()
        self._put(written)
        written.wait(timeout_s)

    def _put(self, item: bytes | threading.Event) -> None:
        if self._speaker is None:
            self._speaker = threading.Thread(target=self._speak, daemon=True)
            self._speaker.start()
        self._queue.put(item)

    def _speak(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            with suppress(OSError):
                os.write(2, item)
