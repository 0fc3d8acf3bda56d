"""guard's own messages on stderr. A thread writes them, because their reader may have stalled."""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue

from guard.core.text import guard_message


class Console:
    def __init__(self, *, quiet: bool, stderr: int = 2) -> None:
        self._quiet, self._stderr = quiet, stderr
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._writer: threading.Thread | None = None

    def warn(self, *lines: str) -> None:
        """Print the lines as one message, even under --quiet."""
        erase_progress_bar = "\r\x1b[K" if os.isatty(self._stderr) else ""
        self._put(f"{erase_progress_bar}{guard_message(*lines)}\n".encode())

    def info(self, *lines: str) -> None:
        if not self._quiet:
            self.warn(*lines)

    def flush(self, timeout_s: float = 2.0) -> None:
        written = threading.Event()
        self._put(written)
        written.wait(timeout_s)

    def _put(self, item: bytes | threading.Event) -> None:
        if self._writer is None:
            self._writer = threading.Thread(target=self._write, daemon=True)
            self._writer.start()
        self._queue.put(item)

    def _write(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            with suppress(OSError):
                os.write(self._stderr, item)
