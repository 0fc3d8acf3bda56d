"""`guard replay --interrupt`: ends a replay midway, and checks that it then really resumed."""

import threading
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.checkpoints.started_over import examine
from guard.core.errors import GuardError
from guard.launch.resume_point import resume_points
from guard.runs.agent_reports import ReportReader, TrainerProgress
from guard.runs.checkpoints import describe, read_checkpoints, recorded_checkpoints
from guard.runs.good import was_good
from guard.runs.markers import is_self_resuming
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.runs.snapshots import agent_saves_at_stop
from guard.supervisor.job import Job
from guard.supervisor.messages import STOPPING, Reply
from guard.supervisor.session import Session
from guard.verify.findings import ResumeCheck, VerifyReport

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_POLL_S = 0.01  # a small model can reach its end a fraction of a second after its first save
_TOO_LATE = "it reached its end before it could be interrupted; give it longer between saves"
_NONE_AFTER = "it saved no checkpoint after the resume"


def last_resume_step(original: RunFolder) -> int | None:
    """The step of the run's last resume point. Raises GuardError if there is no earlier one."""
    points = [
        c for c in recorded_checkpoints(original) if c.role == "resume" or c.state == "missed"
    ]
    steps = {c.step for c in points if c.step != 0}
    if (
        not any(c.role == "resume" for c in points)
        or (len(points) if None in steps else len(steps)) < 2
    ):
        raise GuardError(
            f"{original.id} saved no checkpoint to resume from before its last, so there is "
            "nowhere to interrupt it. Run it with more frequent saves that hold the optimizer."
        )
    return max((step for step in steps if step is not None), default=None)


def _is_midway(checkpoint: Checkpoint, last: int | None) -> bool:
    """Whether the replay could resume from `checkpoint` with training left to do."""
    c = checkpoint
    is_early = c.step is None or last is None or 0 < c.step < last
    return c.role == "resume" and was_good(c) and is_early


class Interruption:
    """Kills the replay's first attempt after a checkpoint, with no time to save."""

    def __init__(self, session: Session, last_step: int | None) -> None:
        self._session, self._last_step = session, last_step
        self._killed, self._ended = threading.Event(), threading.Event()
        self._watcher: threading.Thread | None = None
        self._is_resumed = False

    def watch(self, run: RunFolder) -> None:
        """Start waiting for a checkpoint to kill it at. Does nothing for a later attempt."""
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._kill_midway, args=(run,), daemon=True)
            self._watcher.start()

    def close(self) -> None:
        self._ended.set()
        if self._watcher:
            self._watcher.join()

    def should_resume(self, outcome: "Outcome") -> bool:
        """Whether the first attempt was killed with some training left to do."""
        self.close()
        if self._killed.is_set():
            self._is_resumed = _is_midway(resume_points(outcome.run)[0], self._last_step)
        return self._is_resumed

    def unproven(self, last: "Outcome") -> str | None:
        """Why the replay did not test resuming, or None if it did or if it simply failed."""
        is_completed = last.manifest.state == "completed"
        if not self._is_resumed:
            return _TOO_LATE if is_completed or self._killed.is_set() else None
        attempt = last.manifest.attempts[-1]
        if not is_completed and not attempt.ignored_checkpoint:
            return None
        number = attempt.resumed_from or attempt.ignored_checkpoint
        start = next(c for c in recorded_checkpoints(last.run) if c.number == number)
        return _why_unproven(last.run, last.manifest, start)

    def _kill_midway(self, run: RunFolder) -> None:
        size_bytes = 0
        while not self._ended.wait(_POLL_S):
            file = run.checkpoints_file
            has_grown = file.exists() and size_bytes != (size_bytes := file.stat().st_size)
            if has_grown and any(_is_midway(c, self._last_step) for c in read_checkpoints(run)):
                self._session.console.info("interrupting the replay, as guard stop --now would.")
                self._session.request("kill", self._on_reply)
                return

    def _on_reply(self, reply: Reply) -> None:
        if reply == STOPPING:
            self._killed.set()


def can_use_agent(original: RunFolder, job: Job) -> bool:
    """Whether the agent saw the run train, and would take a snapshot of this replay of it."""
    is_wanted = job.wants_snapshots(job.command) and not is_self_resuming(original.path)
    return is_wanted and agent_saves_at_stop(original.read_manifest())


class AgentInterruption(Interruption):
    """Stops the replay's first attempt a third of the way through its steps, for a snapshot."""

    def __init__(self, session: Session, original: RunFolder) -> None:
        super().__init__(session, original.read_manifest().attempts[-1].last_step)
        status = original.read_status()
        self._steps_per_s = status.steps_per_s if status else None

    def should_resume(self, outcome: "Outcome") -> bool:
        self.close()
        self._is_resumed = self._killed.is_set() and outcome.manifest.snapshot is not None
        return self._is_resumed

    def unproven(self, last: "Outcome") -> str | None:
        attempt = last.manifest.attempts[-1]
        if not self._is_resumed:
            is_late = last.manifest.state == "completed" or self._killed.is_set()
            return "it could not be stopped with a snapshot before its end" if is_late else None
        if attempt.reason and attempt.was_refused:
            return attempt.reason.message
        if last.manifest.state != "completed":
            return None
        if attempt.resumed_step is None:
            return "no process took its snapshot"
        saves = [c.attempt for c in recorded_checkpoints(last.run) if c.role != "artifact"]
        return _NONE_AFTER if saves and attempt.number not in saves else None

    def _kill_midway(self, run: RunFolder) -> None:
        reports = ReportReader(run, 1)
        while not self._ended.wait(_POLL_S):
            reports.read()
            progress = reports.progress_of(reports.newest_trainer or 0)
            if progress and self._is_far_enough(progress):
                self._session.console.info("interrupting the replay, as guard stop would.")
                self._session.request("stop", self._on_reply)
                return

    def _is_far_enough(self, progress: TrainerProgress) -> bool:
        """Steps are reported only once a second. A run too short to time is stopped at once."""
        if self._steps_per_s is None:
            return True
        step = progress.step + (time.monotonic() - progress.at_s) * self._steps_per_s
        return step >= (self._last_step or 0) / 3


def _why_unproven(replay: RunFolder, manifest: Manifest, start: Checkpoint) -> str | None:
    """Why agreement with the original would not show an exact resume from `start`, or None.

    A script that starts over ends with the same tensors as one that resumes well.
    """
    if manifest.attempts[-1].ignored_checkpoint or examine(replay, manifest, start, False).signs:
        return f"told to resume from {describe(replay, start)}, it seems to have started over"
    if not any(c.attempt > start.attempt for c in recorded_checkpoints(replay)):
        return f"it saved nothing after it was resumed from {describe(replay, start)}"
    return None


def add_resume_check(
    report: VerifyReport, original: RunFolder, replay: RunFolder, unproven: str | None
) -> VerifyReport:
    """The report with the result of `--interrupt`. An unproven resume makes it fail."""
    if not (report.ok or unproven) and original.read_manifest().added_arguments:
        unproven = "the original was resumed with other arguments, and the replay has its first"
    attempt = replay.read_manifest().attempts[-1]
    number = attempt.resumed_from or attempt.ignored_checkpoint
    step = next((c.step for c in recorded_checkpoints(replay) if c.number == number), None)
    resume = ResumeCheck(
        from_step=attempt.from_snapshot.step if attempt.from_snapshot else step, unproven=unproven
    )
    return replace(report, ok=report.ok and not unproven, resume=resume)
