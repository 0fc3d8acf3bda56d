"""Copying the child's output to guard's own stdout and stderr, and to output.log."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from guard.core.write_times import WriteTimes

_CHUNK_BYTES = 1 << 20
_BACKLOG_BYTES = 2 << 20  # past this, a slow reader slows the child, as it would without guard
_STALLED_S = 1.0
_TAIL_BYTES = 32 << 10
_HEARTBEAT_S = 0.2

Report = Callable[..., None]


def start_lasting(work: Callable[..., None], *arguments: object) -> threading.Event:
    """Do `work` in a thread that never ends, and return the event that says when it is done.

    Linux adds what an ended thread wrote to its process's count, as it does for a reaped child.
    watch/writes.py would then take the keeper's writes for the run's.
    """
    done = threading.Event()

    def run() -> None:
        try:
            work(*arguments)
        finally:
            done.set()
        threading.Event().wait()

    threading.Thread(target=run, daemon=True).start()
    return done


class Relay:
    """Copies each (source, target) pair of file descriptors in `streams`, in threads.

    Reports ("trouble", kind, message) when it cannot write, and with `heartbeat` it reports
    ("output",) at most five times a second while there is output.
    """

    def __init__(
        self,
        streams: list[tuple[int, int]],
        log_path: str,
        max_log_bytes: int | None,
        heartbeat: bool,
        report: Report,
    ) -> None:
        self._log = _Log(log_path, max_log_bytes, report)
        self._report = report
        self._heartbeat_at_s = 0.0 if heartbeat else float("inf")
        self._lock = threading.Lock()
        self._tail = b""
        self._ended, self._end = os.pipe()  # wakes the readers when the tree has ended
        self._writers = [_Writer(target, report) for _, target in streams]
        self._reads_done = [
            start_lasting(self._read, source, writer)
            for (source, _), writer in zip(streams, self._writers, strict=True)
        ]

    def hurry(self) -> None:
        """From now on, drop output that its reader has stopped taking.

        Otherwise a signal handler that prints would block, and never save.
        """
        for writer in self._writers:
            writer.configure(skip_stalled=True)

    def drain(self) -> bytes:
        """Log what the ended tree left in the pipes, and return the end of all its output."""
        for writer in self._writers:
            writer.configure(unbounded=True)
        os.write(self._end, b".")
        for done in self._reads_done:
            done.wait()
        return self._tail

    def flush(self) -> None:
        """Wait until the readers have taken all of the output."""
        for writer in self._writers:
            writer.flush()

    def _read(self, source: int, writer: "_Writer") -> None:
        os.set_blocking(source, False)
        ready = select.poll()
        ready.register(source, select.POLLIN)
        ready.register(self._ended, select.POLLIN)
        while True:
            ended = any(descriptor == self._ended for descriptor, _ in ready.poll())
            try:
                data = os.read(source, _CHUNK_BYTES)
            except BlockingIOError:
                if ended:  # no end of file comes while a process outside the tree has the pipe
                    return
                continue
            except OSError:  # how a pty says end of file
                return
            if not data:
                return
            self._record(data)
            writer.put(data)

    def _record(self, data: bytes) -> None:
        with self._lock:
            self._log.write(data)
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            if (now_s := time.monotonic()) >= self._heartbeat_at_s:
                self._heartbeat_at_s = now_s + _HEARTBEAT_S
                self._report("output")


class _Writer:
    """Writes to one of guard's own streams, whose reader may be slow, stalled or gone."""

    def __init__(self, target: int, report: Report) -> None:
        self._target, self._report = target, report
        self._chunks: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._progress_at_s = time.monotonic()
        self._skip_stalled = self._unbounded = self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, daemon=True).start()

    def configure(self, *, skip_stalled: bool = False, unbounded: bool = False) -> None:
        with self._changed:
            self._skip_stalled |= skip_stalled
            self._unbounded |= unbounded
            self._changed.notify_all()

    def put(self, data: bytes) -> None:
        with self._changed:
            if self._wait(lambda: self._unbounded or self._backlog_bytes < _BACKLOG_BYTES):
                if not self._backlog_bytes:
                    self._progress_at_s = time.monotonic()
                self._chunks.append(data)
                self._backlog_bytes += len(data)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._wait(lambda: not self._backlog_bytes)

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition`. Returns False if it gave up on a stalled reader."""
        while not condition():
            if self._skip_stalled and time.monotonic() - self._progress_at_s > _STALLED_S:
                return False
            self._changed.wait(_STALLED_S / 4 if self._skip_stalled else None)
        return True

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = b"".join(self._chunks)
                self._chunks.clear()
            if not self._closed:
                self._deliver(memoryview(data))
            with self._changed:
                self._backlog_bytes -= len(data)
                self._changed.notify_all()

    def _deliver(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._target, data[: 64 << 10]) :]
                self._progress_at_s = time.monotonic()
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError as error:
                self._closed = True
                message = f"cannot pass the script's output on ({error.strerror})"
                self._report("trouble", "reader", f"{message}. It carries on; see guard logs -f.")
                return


class _Log:
    """output.log, which is renamed to output.log.1 each time it reaches half of `max_bytes`."""

    def __init__(self, path: str, max_bytes: int | None, report: Report) -> None:
        self._path, self._report = path, report
        self._half_bytes = max_bytes // 2 if max_bytes else 1 << 62
        self._descriptor: int | None = None
        self._times = WriteTimes(path)
        self._failed = False
        self.write(b"")

    def write(self, data: bytes) -> None:
        try:
            self._append(memoryview(data))
        except OSError as error:
            self._close()  # the next write tries again
            if not self._failed:
                self._failed = True
                message = f"cannot write output.log ({error.strerror}), so it will have a gap."
                self._report("trouble", "log", f"{message} The run carries on.")

    def _append(self, data: memoryview) -> None:
        while True:
            if self._descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self._descriptor = os.open(self._path, flags, 0o666)
            if not data:
                return
            file = os.fstat(self._descriptor)
            if not file.st_nlink:
                self._close()
                self._times.clear()
            elif file.st_size >= self._half_bytes:
                self._close()
                self._times.clear()
                os.replace(self._path, f"{self._path}.1")
            else:
                written = os.write(self._descriptor, data[: self._half_bytes - file.st_size])
                self._times.note(file.st_size + written)
                data = data[written:]

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
