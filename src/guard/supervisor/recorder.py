"""Writing a live run's records, on a thread, so that no disk can delay a limit."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from guard.checkpoints.notices import Trouble
from guard.core import jsonio
from guard.core.units import MIB
from guard.runs.creation import furnish, mark_latest
from guard.runs.folder import RunFolder
from guard.runs.liveness import take_lock
from guard.runs.records import Event, Manifest, Status

_BALLAST_BYTES = MIB  # set aside in the lock file, so that a full disk has room for the last word
_MANIFEST_EVERY_S = 0.5
_MOST_UNWRITTEN = 1000


class Recorder:
    """Only the newest manifest and status are written. What fails is retried with the next."""

    def __init__(self, run: RunFolder, lock: int, post: Callable[[object], None]) -> None:
        self._run, self._lock, self._post = run, lock, post
        self._manifest: Manifest | None = None
        self._written_manifest: Manifest | None = None
        self._manifest_at_s = 0.0
        self._status: Status | None = None
        self._history: deque[Status] = deque(maxlen=_MOST_UNWRITTEN)
        self._events: deque[Event] = deque(maxlen=_MOST_UNWRITTEN)
        self._flushes: deque[threading.Event] = deque()
        self._due = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._due.set()

    def status(self, status: Status, *, keep: bool) -> None:
        self._status = status
        if keep:
            self._history.append(status)
        self._due.set()

    def event(self, event: Event) -> None:
        self._events.append(event)
        self._due.set()

    def flush(self, timeout_s: float) -> None:
        self._flushes.append(done := threading.Event())
        self._due.set()
        done.wait(timeout_s)

    def finish(self, manifest: Manifest, status: Status, event: Event) -> None:
        """Write the last of each, the manifest first. Raises OSError if even that fails."""
        self._closed = True
        self._due.set()
        self._thread.join()
        try:
            self._restore_folder()
            os.ftruncate(self._lock, 0)
            self._run.write_manifest(manifest)
            self._written_manifest = self._manifest
            self._events.append(event)
            self.status(status, keep=True)
            with suppress(OSError):
                self._write()
            self._run.lock_file.unlink(missing_ok=True)
        finally:
            os.close(self._lock)

    def _work(self) -> None:
        with suppress(OSError):
            os.posix_fallocate(self._lock, 0, _BALLAST_BYTES)
        while not self._closed:
            self._due.wait(_MANIFEST_EVERY_S if self._manifest_waits else None)
            self._due.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            try:
                self._write()
            except OSError as error:
                self._recover_from(error)
            except Exception as error:
                self._post(Trouble("records", f"cannot write the run's records ({error!r})."))
            for flush in flushes:
                flush.set()

    @property
    def _manifest_waits(self) -> bool:
        return self._manifest is not self._written_manifest

    def _write(self) -> None:
        run, manifest, status = self._run, self._manifest, self._status
        self._status = None
        for path, lines in ((run.events_file, self._events), (run.history_file, self._history)):
            while lines:
                jsonio.append_line(path, lines[0])
                lines.popleft()
        if status:
            run.write_status(status)
        if manifest and manifest is not self._written_manifest and self._may_write(manifest):
            self._manifest_at_s = time.monotonic()
            run.write_manifest(manifest)
            self._written_manifest = manifest

    def _may_write(self, manifest: Manifest) -> bool:
        """A change of state goes out at once; a flood of checkpoints is gathered up."""
        written = self._written_manifest
        if written is None or written.state != manifest.state:
            return True
        return time.monotonic() - self._manifest_at_s >= _MANIFEST_EVERY_S

    def _recover_from(self, error: OSError) -> None:
        with suppress(OSError):
            if self._restore_folder():
                message = "the run's folder was deleted. It is made again, without its history."
                self._post(Trouble("folder_deleted", message))
                return
        message = f"cannot write the run's records ({error.strerror}). The run and its limits"
        self._post(Trouble("records", f"{message} carry on, and writing is retried."))

    def _restore_folder(self) -> bool:
        """Without its manifest, nobody could find the run to pause or stop it."""
        if os.path.exists(self._run.lock_file):
            return False
        furnish(self._run)
        if (lock := take_lock(self._run)) is not None:
            os.dup2(lock, self._lock, inheritable=False)
            os.close(lock)
        if not os.path.exists(self._run.runs_dir / "latest"):
            mark_latest(self._run)
        self._written_manifest = None
        self._due.set()
        return True
