"""A live run's record: what the loop knows, turned into a manifest, a status and events.

Writing a live run's records, on a thread, so that no disk can delay a limit.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.units import MIB
from guard.policy.readings import Readings
from guard.runs.checkpoints import artifact_hashes
from guard.runs.messages import WarningMessage
from guard.runs.records import (
    Checkpoint,
    Event,
    Manifest,
    Metrics,
    Peaks,
    Reason,
    State,
    Status,
    highest,
)
from guard.runs.run import RunFolder, make_subfolders, mark_latest, take_lock
from guard.runs.writer import RunWriter
from guard.supervisor.inbox import Console

_BALLAST_BYTES = MIB  # set aside in the lock file, so that a full disk has room for the last word
_MANIFEST_EVERY_S = 0.5
_MAX_UNWRITTEN = 1000

STATUS_EVERY_S = 1.0
_HISTORY_EVERY_S = 5.0
_SLACK_S = 0.05  # so that a reading that comes a little early is not kept waiting
_FILE_CLOCK_LAG_S = 0.01  # files are dated by a clock that can be a tick behind
_LISTED_CHECKPOINTS = 100
_MAX_WARNINGS = 100


class RecordWriter:
    """Only the newest manifest and status are written. What fails is retried with the next."""

    def __init__(self, run: RunFolder, lock: int, post: Callable[[object], None]) -> None:
        self._run, self._lock, self._post = run, lock, post
        self._manifest: Manifest | None = None
        self._written_manifest: Manifest | None = None
        self._manifest_at_s = 0.0
        self._status: Status | None = None
        self._history: deque[Status] = deque(maxlen=_MAX_UNWRITTEN)
        self._events: deque[Event] = deque(maxlen=_MAX_UNWRITTEN)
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
            RunWriter(self._run).write_manifest(manifest)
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
                self._post(
                    WarningMessage("records", f"cannot write the run's records ({error!r}).")
                )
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
            RunWriter(run).write_status(status)
        if manifest and manifest is not self._written_manifest and self._may_write(manifest):
            self._manifest_at_s = time.monotonic()
            RunWriter(run).write_manifest(manifest)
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
                self._post(WarningMessage("folder_deleted", message))
                return
        message = f"cannot write the run's records ({error.strerror}). The run and its limits"
        self._post(WarningMessage("records", f"{message} carry on, and writing is retried."))

    def _restore_folder(self) -> bool:
        """Without its manifest, nobody could find the run to pause or stop it."""
        if os.path.exists(self._run.lock_file):
            return False
        make_subfolders(self._run)
        if (lock := take_lock(self._run)) is not None:
            os.dup2(lock, self._lock, inheritable=False)
            os.close(lock)
        if not os.path.exists(self._run.runs_dir / "latest"):
            mark_latest(self._run)
        self._written_manifest = None
        self._due.set()
        return True


class LiveRecord:
    """Never changes a record that it has handed to the recorder, but replaces it."""

    def __init__(
        self, manifest: Manifest, pid: int, recorder: RecordWriter, console: Console
    ) -> None:
        self.manifest, self.recorder, self.console = manifest, recorder, console
        self.attempt = manifest.attempts[-1].number
        self.paused_s = 0.0
        self.listeners: list[Callable[[Event, Manifest], None]] = []
        self._pid = pid
        self._began_s = time.monotonic()
        self._status_at_s = self._history_at_s = float("-inf")
        self._readings = Readings()
        self._recent_peaks = Peaks()
        self._warned: set[str] = set()
        self.update()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def active_s(self) -> float:
        return self.elapsed_s - self.paused_s

    @property
    def status_due_in_s(self) -> float:
        return self._status_at_s + STATUS_EVERY_S - time.monotonic()

    def update(self, **fields: Any) -> None:
        self.manifest = replace(self.manifest, **fields)
        self.recorder.manifest(self.manifest)

    def patch(self, fields: dict[str, Any]) -> None:
        """Take in fields that a helper sent as JSON."""
        self.manifest = jsonio.from_plain(jsonio.to_plain(self.manifest) | fields, Manifest)
        self.update()

    def change_state(self, state: State, reason: Reason | None) -> None:
        *earlier, attempt = self.manifest.attempts
        if state == "stopping" and attempt.stopping_at is None:
            attempt = replace(attempt, stopping_at=clock.stamp(time.time() - _FILE_CLOCK_LAG_S))
        self.update(state=state, reason=reason, attempts=[*earlier, attempt])
        self._status_at_s = self._history_at_s = float("-inf")
        self.publish()

    def new_event(self, event: str, message: str, kind: str | None = None) -> Event:
        now = clock.stamp()
        return Event(time=now, attempt=self.attempt, event=event, kind=kind, message=message)

    def event(self, event: str, message: str, kind: str | None = None) -> None:
        self.recorder.event(record := self.new_event(event, message, kind))
        self.tell_listeners(record)

    def tell_listeners(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event, self.manifest)

    def warn(self, kind: str, message: str) -> None:
        """Once for each kind."""
        if kind in self._warned or len(self._warned) >= _MAX_WARNINGS:
            return
        self._warned.add(kind)
        self.console.warn(f"warning: {message}")
        self.event("warning", message, kind.partition(":")[0])
        self.update(warnings=list(dict.fromkeys([*self.manifest.warnings, message])))

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        by_number = {c.number: c for c in self.manifest.checkpoints}
        before = by_number.get(checkpoint.number)
        stored = before is not None and before.stored and before.sha256 == checkpoint.sha256
        by_number[checkpoint.number] = replace(checkpoint, stored=stored)
        listed = [by_number[number] for number in sorted(by_number)[-_LISTED_CHECKPOINTS:]]
        self.update(checkpoints=listed, artifact_hashes=artifact_hashes(listed))

    def stored(self, numbers: list[int]) -> None:
        held = set(numbers)
        listed = [replace(c, stored=c.number in held) for c in self.manifest.checkpoints]
        self.update(checkpoints=listed)

    def metrics(self, metrics: Metrics) -> None:
        """Too frequent to sync a manifest for: the status has them, and so will its next write."""
        self.manifest = replace(self.manifest, metrics=metrics)

    def observe(self, readings: Readings) -> None:
        self._readings = readings
        self._recent_peaks = self._recent_peaks.merged(_as_peaks(readings))

    def publish(self) -> bool:
        """Write the status if it is due, and tell whether it was."""
        now_s = time.monotonic()
        if self.status_due_in_s > _SLACK_S:
            return False
        keep = now_s - self._history_at_s >= _HISTORY_EVERY_S - _SLACK_S
        self.recorder.status(self.status(), keep=keep)
        self._status_at_s = now_s
        if keep:
            self.manifest = replace(self.manifest, peaks=self.peaks)
            self._history_at_s, self._recent_peaks = now_s, Peaks()
        return True

    @property
    def peaks(self) -> Peaks:
        return self.manifest.peaks.merged(self._recent_peaks)

    def status(self) -> Status:
        manifest, readings, now = self.manifest, self._readings, _as_peaks(self._readings)
        stored = [c for c in manifest.checkpoints if c.stored]
        return Status(
            run_id=manifest.run_id,
            attempt=self.attempt,
            state=manifest.state,
            reason=manifest.reason,
            time=clock.stamp(),
            pid=self._pid,
            elapsed_s=round(self.elapsed_s, 1),
            paused_s=round(self.paused_s, 1),
            ram_bytes=now.ram_bytes,
            system_ram_fraction=now.system_ram_fraction,
            cpu_percent=now.cpu_percent,
            disk_free_bytes=min((disk.free_bytes for disk in readings.disks), default=None),
            gpus=readings.gpus,
            checkpoint=_newest(manifest.checkpoints),
            protected_checkpoint=_newest(stored),
            metrics=manifest.metrics,
            peaks=self._recent_peaks,
        )


def _newest(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    return replace(checkpoints[-1], files=None) if checkpoints else None


def _as_peaks(readings: Readings) -> Peaks:
    machine, gpus = readings.machine, readings.gpus
    return Peaks(
        ram_bytes=readings.ram.estimate_bytes if readings.ram else None,
        system_ram_fraction=round(machine.used_bytes / machine.total_bytes, 4) if machine else None,
        cpu_percent=readings.cpu_percent,
        temperature_c=highest(*(gpu.temperature_c for gpu in gpus)),
        vram_bytes=highest(*(gpu.vram_bytes for gpu in gpus)),
        power_w=highest(*(gpu.power_w for gpu in gpus)),
    )
