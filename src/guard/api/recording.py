"""The record of a run with no supervisor, written by the training process itself."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from guard.api.artifacts import ArtifactLedger
from guard.core import __version__, clock, jsonio
from guard.core.errors import GuardError
from guard.metrics.history import make_point
from guard.metrics.series import Series
from guard.provenance import configs
from guard.provenance.capture import capture
from guard.provenance.startup import ConfigFile, StartupFacts
from guard.runs.checkpoints import artifact_hashes
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Attempt, Manifest, Reason, Search, State, Status
from guard.runs.register import register
from guard.runs.run import create_run, mark_latest, take_lock, this_supervisor
from guard.runs.writer import AttemptResult, RunWriter, final_manifest, new_event
from guard.watch.window import AttemptWindow

_PUBLISH_EVERY_S = 1.0
_LISTED_CHECKPOINTS = 100  # in a live manifest; the final one lists all


class Recording:
    """An open run of `RunManifest`. Its methods are thread-safe.

    This process is recorded as the run's supervisor, so the run counts as lost if it dies.
    """

    def __init__(
        self,
        name: str | None,
        runs_dir: Path,
        inputs: list[str],
        warn_once: Callable[[str, str], None],
    ) -> None:
        self._warn_once = warn_once
        cwd, (command, script) = Path.cwd(), _invocation()
        startup = StartupFacts(command, cwd, configs=[], inputs=inputs)
        self._request = startup.request(sys.executable)
        self._started_s, now = time.monotonic(), clock.stamp()
        self._mutex = threading.RLock()
        self._publish_timer: threading.Timer | None = None
        with ExitStack() as undo:
            try:
                self.run = create_run(runs_dir, name or script, startup.commit, undo)
                self._writer = RunWriter(self.run)
                self._run_lock = take_lock(self.run)
                attempt = Attempt(
                    number=1, started_at=now, command=startup.command, supervisor=this_supervisor()
                )
                self.manifest = Manifest(
                    guard_version=__version__,
                    run_id=self.run.id,
                    name=name or script,
                    state="running",
                    command=startup.command,
                    cwd=str(cwd),
                    runs_dir=str(self.run.runs_dir),
                    started_at=now,
                    git_sha=startup.commit,
                    search=Search(watch_only=True),
                    attempts=[attempt],
                )
                self._writer.write_manifest(self.manifest)
            except OSError as error:
                raise GuardError(f"cannot write to {runs_dir}: {error.strerror}") from None
            self._series, self._artifacts = Series(self.run, 1), ArtifactLedger(self.run)
            with self._warn_on_failure():
                self._writer.append_event(new_event(1, "started", "started with no supervisor"))
            for fields in capture(self.run, self._request, self._on_message):
                plain = jsonio.to_plain(self.manifest) | jsonio.to_plain(fields)
                self.manifest = jsonio.from_plain(plain, Manifest)
            undo.pop_all()
        self.update()
        mark_latest(self.run)
        register(runs_dir)

    def update(self, **fields: Any) -> None:
        """Set fields of the manifest, and write it."""
        with self._mutex:
            self.manifest = replace(self.manifest, **fields)
            self._publish()

    def add_config(self, config: ConfigFile) -> None:
        request = replace(self._request, command=[sys.executable], configs=[config])
        found, old = configs.record(self.run, request, request.redactor()), self.manifest
        if problem := found.inputs[0].problem:
            self._on_message(WarningMessage("config", f"the config {config.path}: {problem}"))
        self.update(
            config=old.config | found.config,
            seed=old.seed if found.seed is None else found.seed,
            inputs=old.inputs + found.inputs,
            redactions=old.redactions + found.redactions,
        )

    def add_metrics(self, fields: dict[str, object]) -> None:
        with self._mutex, self._warn_on_failure():
            self._series.add(make_point(fields.items(), "logged", time.time()))
            self._series.save()
            if self._publish_timer is None:
                self._publish_timer = threading.Timer(_PUBLISH_EVERY_S, self._publish_on_timer)
                self._publish_timer.daemon = True
                self._publish_timer.start()

    def add_artifact(self, path: Path, step: int | None = None) -> str:
        with self._mutex:
            checkpoint = self._artifacts.add(path, step)
            self._artifacts.record_deletions()
            listed = self._artifacts.checkpoints[-_LISTED_CHECKPOINTS:]
            self.update(checkpoints=listed, artifact_hashes=artifact_hashes(listed))
        return str(checkpoint.sha256)

    def finish(self, state: State, reason: Reason | None, code: int, folders: list[Path]) -> None:
        """Record the checkpoints that the run left in its output/ and `folders`, and close it."""
        with self._mutex:
            since_ns = AttemptWindow(self.manifest.started_at, None).since_ns
            for folder in (self.run.output_dir, *folders):
                with self._warn_on_failure():
                    self._artifacts.add_checkpoints_in(folder, since_ns)
            with self._warn_on_failure():
                self._artifacts.record_deletions()
                self._series.save()
                self._series.save_latest(sync=True)
            live = replace(
                self.manifest,
                metrics=self._series.summary(),
                checkpoints=self._artifacts.checkpoints,
            )
            result = AttemptResult(state, reason, code, clock.stamp(), self._elapsed_s, 0.0)
            final = final_manifest(self.run, live, result)
            try:
                self._writer.finish(final, self._status(final))
            except OSError as error:
                raise GuardError(f"cannot finish {self.run.path}: {error.strerror}") from None
            self.manifest = final
            if self._run_lock is not None:
                os.close(self._run_lock)

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def _publish_on_timer(self) -> None:
        with self._mutex:
            self._publish_timer = None
            if self.manifest.state == "running":
                self._publish()

    def _publish(self) -> None:
        """Write the manifest, the status and the latest metrics."""
        self.manifest = replace(self.manifest, metrics=self._series.summary())
        with self._warn_on_failure():
            self._series.save_latest(sync=False)
            self._writer.write_manifest(self.manifest)
            self._writer.write_status(self._status(self.manifest))

    def _status(self, manifest: Manifest) -> Status:
        newest = replace(manifest.checkpoints[-1], files=None) if manifest.checkpoints else None
        return Status(
            run_id=manifest.run_id,
            attempt=1,
            state=manifest.state,
            reason=manifest.reason,
            time=clock.stamp(),
            pid=os.getpid(),
            elapsed_s=round(self._elapsed_s, 1),
            checkpoint=newest,
            metrics=manifest.metrics,
        )

    def _on_message(self, message: Message) -> None:
        if isinstance(message, WarningMessage) and message.message not in self.manifest.warnings:
            self._warn_once(f"{self.run.id}:{message.kind}", message.message)
            warnings = [*self.manifest.warnings, message.message]
            self.manifest = replace(self.manifest, warnings=warnings)

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        """Turn a failure to write into a warning, so that it does not end the training."""
        try:
            yield
        except (OSError, GuardError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            self._on_message(
                WarningMessage("records", f"the record of {self.run.id} has a gap: {why}")
            )


def _invocation() -> tuple[list[str], str]:
    """This process's command line, and a default name for its run.

    A notebook kernel's arguments are left out: they only say how to connect to it.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or "ipykernel" in sys.argv[0]:
        return [sys.executable], "notebook"
    return [sys.executable, *sys.orig_argv[1:]], Path(script).stem
