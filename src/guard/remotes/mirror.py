"""`guard exec --push`: pushing a live run, from a worker so that no outage can affect training."""

import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path

from guard.core.errors import GuardError
from guard.core.units import format_duration
from guard.remotes.history import DivergedError
from guard.remotes.push import push_run
from guard.remotes.remote import Remote
from guard.remotes.transport import UnreachableError, exit_timeout_s
from guard.runs.messages import Message, Progress, WarningMessage
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.store.files import signature
from guard.store.repository import Repository

RECORD_EVERY_S = 60.0  # when no checkpoint comes sooner
_POLL_S = 0.5
_FIRST_RETRY_S = 2.0
_EXIT_STALL_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 900.0


def follow(
    run: RunFolder,
    manifest: Manifest,
    value: str,
    *,
    ended: threading.Event,
    notify: Callable[[Message], None],
) -> None:
    """The worker's entry point: push to the remote `value` until `ended`, and then once more."""
    mirror = _Mirror(run, Path(manifest.cwd), value, ended, notify)
    # A thread, because a read from a dead network mount never returns.
    thread = threading.Thread(target=mirror.work, daemon=True)
    thread.start()
    ended.wait()
    ended_s, timeout_s = time.monotonic(), exit_timeout_s(run, _EXIT_TIMEOUT_S)
    while thread.is_alive():
        now_s = time.monotonic()
        if now_s - max(ended_s, mirror.progress_at_s) > _EXIT_STALL_TIMEOUT_S:
            mirror.problem = f"{value}: no answer for {format_duration(_EXIT_STALL_TIMEOUT_S)}"
            break
        if now_s - ended_s > timeout_s:
            mirror.problem = f"{value}: not done after {format_duration(timeout_s)}"
            break
        thread.join(_POLL_S)
    if mirror.problem:
        command = shlex.join(["guard", "push", str(run.path), value])
        message = f"the run is not all pushed ({mirror.problem}). To finish: {command}"
        notify(WarningMessage("push:exit", message))


class _Mirror:
    def __init__(
        self,
        run: RunFolder,
        cwd: Path,
        name: str,
        ended: threading.Event,
        notify: Callable[[Message], None],
    ) -> None:
        self._run, self._cwd, self._name, self._ended, self._notify = run, cwd, name, ended, notify
        self.progress_at_s = 0.0
        self.problem: str | None = "nothing was sent"

    def work(self) -> None:
        try:
            flags = {"push": self._name, "runs-dir": str(self._run.runs_dir)}
            address = Settings(flags, self._cwd).remote_address(self._name)
            with Remote(address, self._name) as remote:
                if self._push_while_live(remote):
                    self._push(remote)
        except DivergedError as error:
            self.problem = None  # `guard push` would fail too; the error has better advice
            self._notify(WarningMessage("push:diverged", f"mirroring has stopped: {error}"))
        except Exception as error:
            self.problem = str(error) if isinstance(error, GuardError | OSError) else repr(error)
            if not self._ended.is_set():
                self._notify(
                    WarningMessage("push:stopped", f"mirroring has stopped: {self.problem}")
                )

    def _push_while_live(self, remote: Remote) -> bool:
        """Push until the run ends. Returns whether a last push is worth waiting for."""
        pushed, due_s, retry_s = None, 0.0, _FIRST_RETRY_S
        while not self._ended.is_set():
            marker = self._change_marker()
            if time.monotonic() >= due_s or (marker != pushed and retry_s == _FIRST_RETRY_S):
                began_s = time.monotonic()
                try:
                    self._push(remote)
                    pushed, wait_s, retry_s = marker, RECORD_EVERY_S, _FIRST_RETRY_S
                except DivergedError:
                    raise
                except (GuardError, OSError) as error:
                    self.problem = str(error)
                    if self._ended.is_set():  # do not wait for a second timeout
                        silent_s = time.monotonic() - max(began_s, self.progress_at_s)
                        return silent_s < _FIRST_RETRY_S * 5
                    kind = "outage" if isinstance(error, UnreachableError) else "refused"
                    message = f"cannot push ({error}). The run carries on, and guard keeps trying."
                    self._notify(WarningMessage(f"push:{kind}", message))
                    wait_s, retry_s = retry_s, min(2 * retry_s, RECORD_EVERY_S)
                due_s = time.monotonic() + wait_s
            self._ended.wait(_POLL_S)
        return True

    def _change_marker(self) -> list[list[int]]:
        """A value that changes when a checkpoint is recorded or stored, or a snapshot recorded."""
        holds = Repository(self._run.runs_dir).holds_dir / self._run.id
        status = self._run.read_status()
        snapshot = [status.snapshot.number] if status and status.snapshot else []
        return [signature(self._run.checkpoints_file), signature(holds), snapshot]

    def _push(self, remote: Remote) -> None:
        pushed = push_run(self._run, remote, mirroring=True, on_progress=self._on_progress)
        self.progress_at_s = time.monotonic()
        self.problem = next(iter(pushed.problems), None)
        if self.problem and not self._ended.is_set():
            self._notify(WarningMessage("push:checkpoint", f"{self.problem}. The run carries on."))

    def _on_progress(self, label: str, done_bytes: int, total_bytes: int) -> None:
        self.progress_at_s = time.monotonic()
        if self._ended.is_set():
            self._notify(Progress(label, done_bytes, total_bytes))
