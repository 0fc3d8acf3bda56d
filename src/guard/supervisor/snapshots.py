"""When a live run is asked for a snapshot, and what guard does with the answer."""

import math
from collections.abc import Callable

from guard.core import clock
from guard.core.units import format_duration, format_size
from guard.policy.readings import Readings
from guard.policy.snapshots import is_affordable, why_no_room
from guard.process.save_wait import LONGEST_SAVE_S
from guard.process.snapshot_request import SnapshotRequest
from guard.runs.agent_reports import ReportReader
from guard.runs.good import is_good, is_guess
from guard.runs.messages import SnapshotsChecked
from guard.runs.records import Checkpoint, Reason
from guard.supervisor.messages import Post, Recheck, Reply
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.start import StartedAttempt
from guard.supervisor.workers import Workers

_STALLED_PATIENCE_S = 2.0


class Snapshots:
    """Asks for an attempt's snapshots, and has each checked. Only the loop's thread calls it."""

    def __init__(
        self,
        started: StartedAttempt,
        reports: ReportReader,
        record: LiveRecord,
        workers: Workers,
        post: Post,
    ) -> None:
        self._started, self._reports, self._record = started, reports, record
        self._workers, self._post = workers, post
        self._request: SnapshotRequest | None = None  # the newest
        self._is_settled = True  # its outcome has been dealt with
        self._needs_last_check = False  # a request was given up, and may have been met since
        self._warning_unless_completed: str | None = None
        self._waiting: list[Callable[[Reply], None]] = []  # to answer each `guard snapshot`
        self._covered_until_s = 0.0  # in active time: the last snapshot, try or resume point
        self._periodic_s = 0.0  # spent on periodic snapshots
        self._last_s = 0.0  # spent on the last snapshot of any kind
        self._paused_before_s = 0.0  # the attempt's pauses, up to the newest request
        self._last_number = record.manifest.snapshot.number if record.manifest.snapshot else 0

    @property
    def are_wanted(self) -> bool:
        """Whether they are taken unasked: not if the user has said how the script resumes."""
        is_wanted = self._started.job.wants_snapshots(self._record.manifest.command)
        return is_wanted and not self._reports.is_self_resuming

    def before_stop(self, reason: Reason) -> SnapshotRequest | None:
        """As `before_signal`. A diverged run's would replace a better one."""
        limits = self._record.manifest.limits
        patience_s = limits.grace_s
        if reason.kind == "stall":  # it has had its time to take a step
            patience_s = min(patience_s, _STALLED_PATIENCE_S)
        return (
            None
            if reason.kind == "diverged"
            else self.before_signal(limits.stop_signal, patience_s)
        )

    def before_signal(self, name: str, patience_s: float) -> SnapshotRequest | None:
        """Ask for one, if they are wanted. The trainers then wait for the signal."""
        return self._ask(patience_s, name) if self.are_wanted else None

    def on_user_request(self, answer: Callable[[Reply], None]) -> None:
        if self._started.job.attachment:
            answer(Reply("no snapshot can be taken of an attached process", ok=False))
        elif self._started.job.settings.no_agent:
            answer(Reply("no snapshot can be taken under --no-agent", ok=False))
        elif self._started.job.node_info:
            answer(Reply("no snapshot can be taken of a run on several nodes", ok=False))
        else:
            self._waiting.append(answer)
            if self._is_settled:
                self._ask(LONGEST_SAVE_S)

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A plain loop's own save is no substitute: nothing shows that the script can load it."""
        is_usable = checkpoint.role == "resume" and self._record.manifest.framework is not None
        if is_usable and is_good(checkpoint) and not is_guess(checkpoint):
            self._covered_until_s = self._record.active_s - clock.age_s(checkpoint.written_at)

    def ask_if_due(self, readings: Readings) -> None:
        """Call while the run is training."""
        every_s = self._started.job.settings.snapshot_every or math.inf
        manifest, active_s = self._record.manifest, self._record.active_s
        is_due = active_s - self._covered_until_s >= every_s
        is_cheap = is_affordable(active_s, self._periodic_s, self._last_s)
        if not (is_due and is_cheap and self._is_settled and self.are_wanted):
            return
        last_bytes = manifest.snapshot.size_bytes if manifest.snapshot else None
        if why := why_no_room(
            manifest.limits, readings, str(self._started.folder.path), last_bytes
        ):
            self._record.warn("snapshot_skipped", f"periodic snapshots are skipped while {why}.")
        else:
            self._ask(LONGEST_SAVE_S)

    def advance(self) -> None:
        """Deal with the outcome of the newest request, once it has one."""
        request, record = self._request, self._record
        if request is None or self._is_settled or not request.is_done:
            return
        self._is_settled, self._covered_until_s = True, record.active_s
        saving_s = max(0.0, request.saving_s - (record.paused_s - self._paused_before_s))
        self._last_s = saving_s or self._last_s
        if not (request.stop_signal or self._waiting):
            self._periodic_s += saving_s
        if request.number is not None:
            self._last_number = request.number
            self._workers.check_snapshots(request.number)
        if request.is_saved:
            return
        self._needs_last_check |= request.number is not None
        message = f"no snapshot was saved, because {request.problem}"
        self._answer(Reply(message, ok=False))
        if request.stop_signal and request.has_trainer_ended:  # its exit status is yet to come
            self._warning_unless_completed = f"{message}."
        elif request.number is not None and request.problem:  # or that was said at its first step
            kind = "snapshot:stop" if request.stop_signal else "snapshot"
            record.warn(kind, f"{message}.", request.traceback)

    def on_checked(self, checked: SnapshotsChecked) -> None:
        record, snapshot = self._record, checked.snapshot
        is_new = snapshot != record.manifest.snapshot
        record.update(snapshot=snapshot)
        if checked.problem:
            message = f"a new snapshot was deleted, because {checked.problem}"
            record.warn("snapshot:bad", f"{message}.")
            self._answer(Reply(message, ok=False))
        elif snapshot and is_new:
            size = format_size(snapshot.size_bytes or 0)
            message = f"saved a snapshot of {size} at step {snapshot.step}"
            took_s = self._request.saving_s if self._request else 0.0
            record.event("snapshot", f"{message}, in {format_duration(took_s)}")
            self._answer(Reply(message))

    def finish(self, *, completed: bool) -> None:
        """The tree has ended. A run that has `completed` needs no snapshot."""
        if self._request:
            self._request.withdraw()
        if self._warning_unless_completed and not completed:
            self._record.warn("snapshot:stop", self._warning_unless_completed)
        if completed and (self._request or self._record.manifest.snapshot):
            self._workers.delete_snapshots()
        elif self._needs_last_check or not self._is_settled:
            self._workers.check_snapshots(None)
        if not self._is_settled:
            self._answer(Reply("the run ended first", ok=False))
        self._is_settled = True

    def _ask(self, patience_s: float, stop_signal: str | None = None) -> SnapshotRequest:
        self._needs_last_check |= not self._is_settled
        self._is_settled, self._paused_before_s = False, self._record.paused_s
        self._request = SnapshotRequest(
            self._reports,
            self._started.keeper.tree,
            patience_s=patience_s,
            stop_signal=stop_signal,
            last_number=self._last_number,
            replaces=self._request,
            on_change=lambda: self._post(Recheck()),
        )
        return self._request

    def _answer(self, reply: Reply) -> None:
        while self._waiting:
            self._waiting.pop()(reply)
