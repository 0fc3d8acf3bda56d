"""A run folder written by the process that trains, with no supervisor."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from guard.api import context
from guard.api.artifacts import ArtifactLedger
from guard.core import __version__, clock, jsonio
from guard.core.errors import GuardError
from guard.metrics.history import make_point
from guard.metrics.series import Series
from guard.provenance import configs
from guard.provenance.capture import capture
from guard.provenance.redaction import Redactor
from guard.provenance.startup import ConfigFile, StartupFacts
from guard.runs.checkpoints import artifact_hashes
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Attempt, Event, Manifest, Reason, Search, State, Status
from guard.runs.run import create_run, mark_latest, take_lock, this_supervisor
from guard.runs.writer import AttemptResult, RunWriter, final_manifest
from guard.watch.window import Window

_PUBLISH_EVERY_S = 1.0
_LISTED_CHECKPOINTS = 100


class Recording:
    """Its methods are for any thread. This process stands as the run's supervisor, so the run is
    alive for as long as it is."""

    def __init__(self, name: str | None, runs_dir: Path, inputs: list[str]) -> None:
        cwd, (command, script) = Path.cwd(), _invocation()
        opening = StartupFacts(command, cwd, configs=[], inputs=inputs)
        self._request = opening.request(sys.executable)
        self._began_s, now = time.monotonic(), clock.stamp()
        self._guarding = threading.RLock()
        self._publisher: threading.Timer | None = None
        with ExitStack() as undo:
            try:
                self.run = create_run(runs_dir, name or script, opening.commit, undo)
                self._lock = take_lock(self.run)
                attempt = Attempt(
                    number=1, started_at=now, command=opening.command, supervisor=this_supervisor()
                )
                self.manifest = Manifest(
                    guard_version=__version__,
                    run_id=self.run.id,
                    name=name or script,
                    state="running",
                    command=opening.command,
                    cwd=str(cwd),
                    started_at=now,
                    git_sha=opening.commit,
                    search=Search(watch_only=True),
                    attempts=[attempt],
                )
                RunWriter(self.run).write_manifest(self.manifest)
            except OSError as error:
                raise GuardError(f"cannot write to {runs_dir}: {error.strerror}") from None
            self._series, self._artifacts = Series(self.run, 1), ArtifactLedger(self.run)
            self._event("started", "started with no supervisor")
            for fields in capture(self.run, self._request, self._hear):
                plain = jsonio.to_plain(self.manifest) | jsonio.to_plain(fields)
                self.manifest = jsonio.from_plain(plain, Manifest)
            undo.pop_all()
        self.update()
        mark_latest(self.run)

    def update(self, **fields: Any) -> None:
        with self._guarding:
            self.manifest = replace(self.manifest, **fields)
            self._publish()

    def add_config(self, config: ConfigFile) -> None:
        request = replace(self._request, command=[sys.executable], configs=[config])
        found, old = configs.record(self.run, request, Redactor()), self.manifest
        if problem := found.inputs[0].problem:
            self._hear(WarningMessage("config", f"the config {config.path}: {problem}"))
        self.update(
            config=old.config | found.config,
            seed=old.seed if found.seed is None else found.seed,
            inputs=old.inputs + found.inputs,
            redactions=old.redactions + found.redactions,
        )

    def add_metrics(self, fields: dict[str, object]) -> None:
        with self._guarding, self._carrying_on():
            self._series.add(make_point(fields.items(), "logged", time.time()))
            self._series.save()
            if self._publisher is None:
                self._publisher = threading.Timer(_PUBLISH_EVERY_S, self._publish_late)
                self._publisher.daemon = True
                self._publisher.start()

    def add_artifact(self, path: Path, step: int | None = None) -> str:
        with self._guarding:
            checkpoint = self._artifacts.add(path, step)
            self._artifacts.record_deletions()
            listed = self._artifacts.checkpoints[-_LISTED_CHECKPOINTS:]
            self.update(checkpoints=listed, artifact_hashes=artifact_hashes(listed))
        return str(checkpoint.sha256)

    def finish(self, state: State, reason: Reason | None, code: int, folders: list[Path]) -> None:
        """Record the checkpoints that the run left in its output/ and `folders`, and close it."""
        with self._guarding:
            since_ns = Window(self.manifest.started_at, None).since_ns
            for folder in (self.run.output_dir, *folders):
                with self._carrying_on():
                    self._artifacts.add_checkpoints_in(folder, since_ns)
            with self._carrying_on():
                self._artifacts.record_deletions()
                self._series.save()
                self._series.save_latest(sync=True)
            live = replace(
                self.manifest,
                metrics=self._series.summary(),
                checkpoints=self._artifacts.checkpoints,
            )
            ending = AttemptResult(state, reason, code, clock.stamp(), self._elapsed_s, 0.0)
            final = final_manifest(self.run, live, ending)
            try:
                RunWriter(self.run).write_manifest(final)
            except OSError as error:
                raise GuardError(f"cannot finish {self.run.path}: {error.strerror}") from None
            self.manifest = final
            with self._carrying_on():
                RunWriter(self.run).write_status(status := self._status())
                RunWriter(self.run).append_history(status)
            self._event("ended", f"{state}: {reason.message}" if reason else state)
            self.run.lock_file.unlink(missing_ok=True)
            if self._lock is not None:
                os.close(self._lock)

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    def _publish_late(self) -> None:
        with self._guarding:
            self._publisher = None
            if self.manifest.state == "running":
                self._publish()

    def _publish(self) -> None:
        self.manifest = replace(self.manifest, metrics=self._series.summary())
        with self._carrying_on():
            self._series.save_latest(sync=False)
            RunWriter(self.run).write_manifest(self.manifest)
            RunWriter(self.run).write_status(self._status())

    def _status(self) -> Status:
        manifest = self.manifest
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

    def _event(self, event: str, message: str) -> None:
        line = Event(time=clock.stamp(), attempt=1, event=event, message=message)
        with self._carrying_on():
            RunWriter(self.run).append_event(line)

    def _hear(self, notice: Message) -> None:
        if isinstance(notice, WarningMessage) and notice.message not in self.manifest.warnings:
            context.warn_once(f"{self.run.id}:{notice.kind}", notice.message)
            warnings = [*self.manifest.warnings, notice.message]
            self.manifest = replace(self.manifest, warnings=warnings)

    @contextmanager
    def _carrying_on(self) -> Iterator[None]:
        try:
            yield
        except (OSError, GuardError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            self._hear(WarningMessage("records", f"the record of {self.run.id} has a gap: {why}"))


def _invocation() -> tuple[list[str], str]:
    """The command, and a name for it. A kernel's arguments are only the keys to its sockets."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or "ipykernel" in sys.argv[0]:
        return [sys.executable], "notebook"
    return [sys.executable, *sys.orig_argv[1:]], Path(script).stem
