"""Copying the child's output to where guard's own goes, and to output.log. Runs in the keeper."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_CHUNK_BYTES = 1 << 20
_BACKLOG_BYTES = 2 << 20  # past this, a slow reader slows the child, as it would without guard
_STALLED_S = 1.0
_TAIL_BYTES = 32 << 10
_HEARTBEAT_S = 0.2

Report = Callable[..., None]


class Relay:
    """Reports ("trouble", kind, message) and, with `heartbeat`, ("output",)."""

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
        self._ended, self._end = os.pipe()
        self._outlets = [_Outlet(target, report) for _, target in streams]
        self._pumps = [
            threading.Thread(target=self._pump, args=(source, outlet), daemon=True)
            for (source, _), outlet in zip(streams, self._outlets, strict=True)
        ]
        for pump in self._pumps:
            pump.start()

    def hurry(self) -> None:
        """From now on skip a reader that has stalled, or a handler that prints would never save."""
        for outlet in self._outlets:
            outlet.configure(impatient=True)

    def drain(self) -> bytes:
        """Log what the ended tree left in the pipes, and return the end of all its output."""
        for outlet in self._outlets:
            outlet.configure(unbounded=True)
        os.write(self._end, b".")
        for pump in self._pumps:
            pump.join()
        return self._tail

    def flush(self) -> None:
        for outlet in self._outlets:
            outlet.flush()

    def _pump(self, source: int, outlet: "_Outlet") -> None:
        os.set_blocking(source, False)
        ready = select.poll()
        ready.register(source, select.POLLIN)
        ready.register(self._ended, select.POLLIN)
        while True:
            ended = any(descriptor == self._ended for descriptor, _ in ready.poll())
            try:
                data = os.read(source, _CHUNK_BYTES)
            except BlockingIOError:
                if ended:  # with no end of file, if a writer was passed out of the tree
                    return
                continue
            except OSError:  # how a pty says end of file
                return
            if not data:
                return
            self._record(data)
            outlet.put(data)

    def _record(self, data: bytes) -> None:
        with self._lock:
            self._log.write(data)
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            if (now_s := time.monotonic()) >= self._heartbeat_at_s:
                self._heartbeat_at_s = now_s + _HEARTBEAT_S
                self._report("output")


class _Outlet:
    """Writes to a reader that may be slow, stalled or gone."""

    def __init__(self, target: int, report: Report) -> None:
        self._target, self._report = target, report
        self._chunks: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._moved_at_s = time.monotonic()
        self._impatient = self._unbounded = self._gone = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, daemon=True).start()

    def configure(self, *, impatient: bool = False, unbounded: bool = False) -> None:
        with self._changed:
            self._impatient |= impatient
            self._unbounded |= unbounded
            self._changed.notify_all()

    def put(self, data: bytes) -> None:
        with self._changed:
            if self._wait(lambda: self._unbounded or self._backlog_bytes < _BACKLOG_BYTES):
                if not self._backlog_bytes:
                    self._moved_at_s = time.monotonic()
                self._chunks.append(data)
                self._backlog_bytes += len(data)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._wait(lambda: not self._backlog_bytes)

    def _wait(self, condition: Callable[[], bool]) -> bool:
        while not condition():
            if self._impatient and time.monotonic() - self._moved_at_s > _STALLED_S:
                return False
            self._changed.wait(_STALLED_S / 4 if self._impatient else None)
        return True

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = b"".join(self._chunks)
                self._chunks.clear()
            if not self._gone:
                self._deliver(memoryview(data))
            with self._changed:
                self._backlog_bytes -= len(data)
                self._changed.notify_all()

    def _deliver(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._target, data[: 64 << 10]) :]
                self._moved_at_s = time.monotonic()
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError as error:
                self._gone = True
                message = f"cannot pass the script's output on ({error.strerror})"
                self._report("trouble", "reader", f"{message}. It carries on; see guard logs -f.")
                return


class _Log:
    """output.log, which is renamed to output.log.1 each time that it reaches half of its bound."""

    def __init__(self, path: str, max_bytes: int | None, report: Report) -> None:
        self._path, self._report = path, report
        self._half_bytes = max_bytes // 2 if max_bytes else 1 << 62
        self._descriptor: int | None = None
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
            elif file.st_size >= self._half_bytes:
                self._close()
                os.replace(self._path, f"{self._path}.1")
            else:
                data = data[os.write(self._descriptor, data[: self._half_bytes - file.st_size]) :]

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
