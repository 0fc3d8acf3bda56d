"""A live run's record: `LiveRecord` holds it in memory, and `BackgroundWriter` takes it to disk."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.text import plural
from guard.core.units import MIB
from guard.policy.readings import Heat, Holding, Readings
from guard.runs.checkpoints import artifact_hashes
from guard.runs.messages import WarningMessage
from guard.runs.pick import last_good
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
from guard.runs.writer import (
    AttemptResult,
    RunWriter,
    ended_event,
    final_manifest,
    final_status,
    new_event,
    newest_checkpoint,
    protected_checkpoint,
    without_files,
)
from guard.supervisor.console import Console
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.messages import Post
from guard.supervisor.pace import Pace

_RESERVED_BYTES = MIB  # in the lock file, so that a full disk has room for the final manifest
_MANIFEST_EVERY_S = 0.5
_MAX_UNWRITTEN = 1000

_STATUS_EVERY_S = 1.0
_HISTORY_EVERY_S = 5.0
_SLACK_S = 0.05  # so that a reading that comes a little early is not kept waiting
_FILE_CLOCK_LAG_S = 0.01  # files are dated by a clock that can be a tick behind
_LISTED_CHECKPOINTS = 100
_MAX_WARNINGS = 100

_Line = TypeVar("_Line")
_Arguments = ParamSpec("_Arguments")


class BackgroundWriter:
    """Writes on a thread, so that no disk can delay a limit. It holds the run's lock.

    Only the newest manifest and status are written. What a disk refuses is retried later.
    """

    def __init__(self, run: RunFolder, lock: int, post: Post) -> None:
        self.run, self._writer, self._lock = run, RunWriter(run), lock
        self._post, self._errors = post, ErrorBoundary(post)
        self._manifest: Manifest | None = None
        self._written_manifest: Manifest | None = None
        self._manifest_at_s = 0.0
        self._status: Status | None = None
        self._history: deque[Status] = deque(maxlen=_MAX_UNWRITTEN)
        self._events: deque[Event] = deque(maxlen=_MAX_UNWRITTEN)
        self._tracebacks: deque[str] = deque()
        self._flushes: deque[threading.Event] = deque()
        self._due = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._write_until_closed, daemon=True)
        self._thread.start()

    def put_manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._due.set()

    def put_status(self, status: Status, *, to_history: bool) -> None:
        self._status = status
        if to_history:
            self._history.append(status)
        self._due.set()

    def put_event(self, event: Event) -> None:
        self._events.append(event)
        self._due.set()

    def put_traceback(self, traceback: str) -> None:
        self._tracebacks.append(traceback)
        self._due.set()

    def flush(self, timeout_s: float) -> None:
        self._flushes.append(done := threading.Event())
        self._due.set()
        done.wait(timeout_s)

    def finish(self, manifest: Manifest, status: Status) -> None:
        """Close the record, and release the lock. Raises OSError if the manifest is not written."""
        self._closed = True
        self._due.set()
        self._thread.join()
        try:
            self._restore_folder()
            with suppress(OSError):
                _append_all(self._tracebacks, self._writer.append_traceback)
            self._writer.finish(manifest, status, self._events, self._history)
        finally:
            os.close(self._lock)

    def _write_until_closed(self) -> None:
        with suppress(OSError):
            os.posix_fallocate(self._lock, 0, _RESERVED_BYTES)
        while not self._closed:
            manifest_waits = self._manifest is not self._written_manifest
            self._due.wait(_MANIFEST_EVERY_S if manifest_waits else None)
            self._due.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            try:
                self._write()
            except OSError as error:
                self._on_disk_error(error)
            for flush in flushes:
                flush.set()

    def _write(self) -> None:
        """Raises OSError. Any other error costs only the file that it arose in."""
        writer, manifest, status = self._writer, self._manifest, self._status
        self._status = None
        steps: list[Callable[[], None]] = [
            lambda: _append_all(self._tracebacks, writer.append_traceback),
            lambda: _append_all(self._events, writer.append_event),
            lambda: _append_all(self._history, writer.append_history),
        ]
        if status:
            steps.append(lambda: writer.write_status(status))
        if manifest and self._is_due(manifest):
            steps.append(lambda: self._write_manifest(manifest))
        for step in steps:
            try:
                step()
            except OSError:
                raise
            except Exception as error:
                self._errors.report("the writing of the run's record", error)

    def _is_due(self, manifest: Manifest) -> bool:
        """A change of state goes out at once; other changes, such as checkpoints, are batched."""
        written = self._written_manifest
        if written is None or written.state != manifest.state:
            return True
        waited_s = time.monotonic() - self._manifest_at_s
        return manifest is not written and waited_s >= _MANIFEST_EVERY_S

    def _write_manifest(self, manifest: Manifest) -> None:
        self._manifest_at_s = time.monotonic()
        self._writer.write_manifest(manifest)
        self._written_manifest = manifest

    def _on_disk_error(self, error: OSError) -> None:
        with suppress(OSError):
            if self._restore_folder():
                message = "the run's folder was deleted. It is made again, without its history."
                self._post(WarningMessage("folder_deleted", message))
                return
        message = f"cannot write the run's records ({error.strerror}). The run and its limits"
        self._post(WarningMessage("records", f"{message} carry on, and writing is retried."))

    def _restore_folder(self) -> bool:
        """Make the run's folder again if it was deleted, and return whether it was.

        Without its manifest, nobody could find the run to pause or stop it.
        """
        if os.path.exists(self.run.lock_file):
            return False
        make_subfolders(self.run)
        if (lock := take_lock(self.run)) is not None:
            os.dup2(lock, self._lock, inheritable=False)
            os.close(lock)
        if not os.path.exists(self.run.runs_dir / "latest"):
            mark_latest(self.run)
        self._written_manifest = None
        self._due.set()
        return True


def _append_all(lines: deque[_Line], append: Callable[[_Line], None]) -> None:
    """Append and remove each line. One that the disk refuses stays, to be tried again."""
    while lines:
        line = lines.popleft()
        try:
            append(line)
        except OSError:
            lines.appendleft(line)
            raise


def _isolated(
    method: Callable[Concatenate["LiveRecord", _Arguments], None],
) -> Callable[Concatenate["LiveRecord", _Arguments], None]:
    """Makes a method of `LiveRecord` report an exception in place of raising it."""

    @wraps(method)
    def isolated(
        self: "LiveRecord", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> None:
        with self.errors.around("the run's record"):
            method(self, *args, **kwargs)

    return isolated


class _Ranked(NamedTuple):
    checkpoints: list[Checkpoint]
    last_good: Checkpoint | None
    protected: Checkpoint | None


class LiveRecord:
    """The manifest, status and events of the attempt under way. Only the loop's thread calls it.

    It is called in the middle of pauses and stops, so recording never blocks and never raises.
    `on_event` is for the user's hooks. A manifest is replaced and never changed, because the
    writer's thread may be reading it.
    """

    def __init__(
        self,
        manifest: Manifest,
        child_pid: int,
        writer: BackgroundWriter,
        console: Console,
        errors: ErrorBoundary,
        on_event: Callable[[Event, Manifest], None],
    ) -> None:
        self.manifest, self.writer, self.console, self.errors = manifest, writer, console, errors
        self.attempt = manifest.attempts[-1].number
        self.paused_s = 0.0
        self.held_s = 0.0  # of those, in the short pauses of a hold
        self.holding: Holding | None = None
        self.pace = Pace()
        self._child_pid, self._on_event = child_pid, on_event
        self._began_s = time.monotonic()
        self._status_at_s = self._history_at_s = float("-inf")
        self._readings, self._newest_figures = Readings(), Peaks()
        self._recent_peaks = Peaks()  # since the last line of the history
        self._warned: set[str] = set()
        self._ranked: _Ranked | None = None
        writer.put_manifest(manifest)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def active_s(self) -> float:
        return self.elapsed_s - self.paused_s

    @property
    def last_good(self) -> Checkpoint | None:
        return self._ranking().last_good

    @property
    def status_due_in_s(self) -> float:
        return self._status_at_s + _STATUS_EVERY_S - time.monotonic()

    @_isolated
    def update(self, /, **fields: Any) -> None:
        """Give fields of the manifest new values."""
        self.manifest = replace(self.manifest, **fields)
        self.writer.put_manifest(self.manifest)

    @_isolated
    def update_attempt(self, /, **fields: Any) -> None:
        """Give fields of the attempt under way new values."""
        *earlier, attempt = self.manifest.attempts
        self.update(attempts=[*earlier, replace(attempt, **fields)])

    @_isolated
    def patch(self, fields: dict[str, Any]) -> None:
        """As `update`, for values that a worker sent as JSON."""
        self.manifest = jsonio.from_plain(jsonio.to_plain(self.manifest) | fields, Manifest)
        self.writer.put_manifest(self.manifest)

    @_isolated
    def change_state(self, state: State, reason: Reason | None) -> None:
        *earlier, attempt = self.manifest.attempts
        if state == "stopping" and attempt.stopping_at is None:
            attempt = replace(attempt, stopping_at=clock.stamp(time.time() - _FILE_CLOCK_LAG_S))
        self.update(state=state, reason=reason, attempts=[*earlier, attempt])
        self._status_at_s = self._history_at_s = float("-inf")
        self.publish_if_due()

    @_isolated
    def event(self, name: str, message: str, kind: str | None = None) -> None:
        """Add an event to events.jsonl, and fire its hooks."""
        self.writer.put_event(event := new_event(self.attempt, name, message, kind))
        self._on_event(event, self.manifest)

    @_isolated
    def fire_hooks(self, name: str, message: str) -> None:
        """Fire the hooks of an event that events.jsonl does not keep."""
        self._on_event(new_event(self.attempt, name, message), self.manifest)

    @_isolated
    def warn(self, kind: str, message: str, traceback: str | None = None) -> None:
        """Print and record a warning, once for each kind."""
        if kind in self._warned or len(self._warned) >= _MAX_WARNINGS:
            return
        self._warned.add(kind)
        if traceback:
            self.writer.put_traceback(traceback)
            message = f"{message} The traceback is in {self.writer.run.errors_file}."
        self.console.warn(f"warning: {message}")
        self.event("warning", message, kind.partition(":")[0])
        self.update(warnings=list(dict.fromkeys([*self.manifest.warnings, message])))

    @_isolated
    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """List a checkpoint, in place of any with its number.

        A live run lists only the newest, and its last good one however many came after that.
        """
        by_number = {c.number: c for c in self.manifest.checkpoints}
        before = by_number.get(checkpoint.number)
        stored = before is not None and before.stored and before.sha256 == checkpoint.sha256
        by_number[checkpoint.number] = replace(checkpoint, stored=stored)
        known = [by_number[number] for number in sorted(by_number)]
        older, listed = known[:-_LISTED_CHECKPOINTS], known[-_LISTED_CHECKPOINTS:]
        if older and (good := last_good(known, self.manifest.attempts)) in older:
            listed.insert(0, good)
        self.update(checkpoints=listed, artifact_hashes=artifact_hashes(listed))

    @_isolated
    def set_stored(self, numbers: list[int], skipped: list[int]) -> None:
        """Record which checkpoints the store holds, and which it passed over for a newer one."""
        held = set(numbers)
        listed = [replace(c, stored=c.number in held) for c in self.manifest.checkpoints]
        self.update(checkpoints=listed)
        if skipped:
            count = plural(len(skipped), "checkpoint")
            span = f"{skipped[0]} to {skipped[-1]}" if len(skipped) > 1 else skipped[0]
            self.event(
                "skipped", f"no copy was stored of {count}, as a newer was ready: number {span}"
            )

    def set_metrics(self, metrics: Metrics) -> None:
        """Too frequent to sync a manifest for: the status has them, as will the next manifest."""
        self.manifest = replace(self.manifest, metrics=metrics)

    def set_last_step(self, step: int) -> None:
        """As `set_metrics`."""
        *earlier, attempt = self.manifest.attempts
        self.manifest = replace(
            self.manifest, attempts=[*earlier, replace(attempt, last_step=step)]
        )

    @_isolated
    def observe(self, readings: Readings) -> None:
        """Take readings for the next status, and for the peaks."""
        self._readings, self._newest_figures = readings, _as_peaks(readings)
        self._recent_peaks = self._recent_peaks.merged(self._newest_figures)

    def publish_if_due(self) -> bool:
        """Write the status if a second has passed, and return whether one has."""
        if self.status_due_in_s > _SLACK_S:
            return False
        self._status_at_s = time.monotonic()
        self._publish()
        return True

    def finish(self, result: AttemptResult) -> Manifest:
        """Write the final manifest, status and event. Unlike the rest, this waits for the disk."""
        run, status = self.writer.run, None
        self.manifest = final_manifest(run, self._with_peaks(), result)
        with self.errors.around("the run's record"):
            status = replace(
                self._status(),
                elapsed_s=round(result.duration_s, 1),
                ram_bytes=None,
                cpu_percent=None,
                eta_s=None,
            )
        try:
            self.writer.finish(self.manifest, status or final_status(self.manifest, result))
        except OSError as error:
            self.console.warn(f"warning: cannot write {run.manifest_file}: {error.strerror}.")
        with self.errors.around("the hooks"):
            self._on_event(ended_event(self.manifest), self.manifest)
        return self.manifest

    @_isolated
    def _publish(self) -> None:
        to_history = self._status_at_s - self._history_at_s >= _HISTORY_EVERY_S - _SLACK_S
        self.writer.put_status(self._status(), to_history=to_history)
        if to_history:
            self.manifest = self._with_peaks()
            self._history_at_s, self._recent_peaks = self._status_at_s, Peaks()

    def _ranking(self) -> _Ranked:
        """Made again only if it is asked for and the checkpoints have changed."""
        manifest = self.manifest
        if self._ranked is None or self._ranked.checkpoints is not manifest.checkpoints:
            good = last_good(manifest.checkpoints, manifest.attempts)
            self._ranked = _Ranked(manifest.checkpoints, good, protected_checkpoint(manifest))
        return self._ranked

    def _with_peaks(self) -> Manifest:
        return replace(self.manifest, peaks=self.manifest.peaks.merged(self._recent_peaks))

    def _status(self) -> Status:
        manifest, readings, now = self.manifest, self._readings, self._newest_figures
        heat = readings.heat or Heat()
        return Status(
            run_id=manifest.run_id,
            attempt=self.attempt,
            state=manifest.state,
            reason=manifest.reason,
            time=clock.stamp(),
            pid=self._child_pid,
            elapsed_s=round(self.elapsed_s, 1),
            paused_s=round(self.paused_s, 1),
            duty_fraction=self.holding.duty_fraction if self.holding else None,
            ram_bytes=now.ram_bytes,
            system_ram_fraction=now.system_ram_fraction,
            cpu_percent=now.cpu_percent,
            cpu_temperature_c=heat.cpu_c,
            board_temperature_c=heat.board_c,
            disk_free_bytes=min((disk.free_bytes for disk in readings.disks), default=None),
            gpus=readings.gpus,
            checkpoint=newest_checkpoint(manifest),
            protected_checkpoint=self._ranking().protected,
            snapshot=without_files(manifest.snapshot),
            step=manifest.attempts[-1].last_step,
            steps_per_s=self.pace.steps_per_s,
            eta_s=self.pace.eta_s,
            data_wait_fraction=self.pace.data_wait_fraction,
            metrics=manifest.metrics,
            peaks=self._recent_peaks,
        )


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
